"""The entries of Paddle's ops, in a file for each family."""
