"""PyTorch Lightning. Each use of a private name says why it is needed."""
