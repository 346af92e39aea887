"""Record an epoch on disk, then search its steps and samples for the fewest that fail."""
