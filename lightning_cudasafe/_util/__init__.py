"""Helpers that the standard library and torch lack."""
