"""One entry for each compute op, in a file for each family."""
