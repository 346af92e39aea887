"""Tables of what each op requires of its operands, and of how its kernels differ."""
