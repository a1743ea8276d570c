"""Running ops on Paddle's own kernels."""
