"""Shared memory that holds records in their final format, and outlives a process that aborts."""
