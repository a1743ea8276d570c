"""What conversion needs for functions, and for the ops of upstream MLIR and of host compilers."""
