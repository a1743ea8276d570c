"""The grammars and the protobuf schema, as package data."""
