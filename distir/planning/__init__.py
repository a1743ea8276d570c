"""Costs, reshard plans and the layout search. Nothing here knows xDSL or an op by name."""
