"""A script that `cudasafe scan` or `cudasafe bisect` has started. It runs under the guard, and nothing is recorded."""
