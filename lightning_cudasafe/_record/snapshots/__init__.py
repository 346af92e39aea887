"""Snapshots: copies of the model and its optimizers from just before a step, from which a replay starts."""
