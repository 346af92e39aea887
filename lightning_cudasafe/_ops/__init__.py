"""The rules of single ops, the tracer that checks them in a replay, and the provenance of a bad value."""
