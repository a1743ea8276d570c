"""Conversion between xDSL modules and the plain-Python graph."""
