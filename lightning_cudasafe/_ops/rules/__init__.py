"""Knowledge of single ops, in tables."""
