"""Everything that touches the user's loaders and datasets: indices, records, skip lists and passes over the data."""
