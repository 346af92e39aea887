"""The refusal to scan. It has its own module, so that a command can refuse without importing torch."""


class CannotScan(Exception):
    """No check of one field would tell the bad records from the good."""
