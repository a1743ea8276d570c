"""The plain-Python view of a module that the passes and the interpreter work on."""
