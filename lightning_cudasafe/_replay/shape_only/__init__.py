"""Replay without weights: what depends on the batch alone is computed, and the rest has only a shape."""
