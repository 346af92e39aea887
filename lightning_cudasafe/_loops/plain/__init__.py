"""Loops that the user writes, with or without Fabric or Accelerate."""
