"""`distir check`, which compares the ranks with one device."""
