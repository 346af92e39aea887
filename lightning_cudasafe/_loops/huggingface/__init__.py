"""The Trainer of `transformers`. It is a plain loop whose step function is one of its methods."""
