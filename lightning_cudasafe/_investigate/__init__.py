"""Choosing which replays to run, and drawing conclusions from them."""
