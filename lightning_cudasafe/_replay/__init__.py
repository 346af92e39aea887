"""Running recorded steps again, in other processes."""
