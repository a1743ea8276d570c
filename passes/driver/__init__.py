"""The Python entry points that run several passes: `partition` and `check_op`."""
