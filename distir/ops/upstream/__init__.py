"""The entries of upstream MLIR's ops: `arith`, `math`, `linalg` and `tensor`."""
