"""The entries of `prim`, the neutral ops that expansions and passes emit."""
