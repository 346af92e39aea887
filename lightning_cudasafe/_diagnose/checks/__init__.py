"""The checks that a record must pass to be confirmed. Each file ends with the order in which its own are made."""
