"""One interpreter, and the backends that carry its collectives."""
