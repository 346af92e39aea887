"""What runs the tests: the GPU that they get, a fork for each, and a Python that has done its imports."""
