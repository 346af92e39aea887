"""Carrying on after a crash: which records to skip, which state to resume from, and when to stop."""
