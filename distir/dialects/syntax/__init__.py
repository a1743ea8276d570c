"""How attributes and types are spelled and read, in pir text and in MLIR syntax."""
