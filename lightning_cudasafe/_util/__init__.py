"""What training and replay share."""
