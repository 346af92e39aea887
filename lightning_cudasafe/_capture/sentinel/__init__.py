"""The small process that seals the spool when training dies without raising."""
