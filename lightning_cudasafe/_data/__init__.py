"""One pass over a dataset, for the records that break a rule. The count and `scan` share it."""
