"""The commands `distir` and `distir-opt`."""
