"""The passes, and the pipeline that joins them."""
