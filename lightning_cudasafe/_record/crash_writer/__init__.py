"""The small process that saves the ring buffer when training dies without raising."""
