"""The judge: which trials to run, what they prove, and what to advise. It knows nothing of processes."""
