"""PyTorch's ATen ops. Nothing here imports torch; `docs/ops.md` says how a call becomes a node."""
