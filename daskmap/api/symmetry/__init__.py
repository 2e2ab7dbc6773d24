"""Tensors with block and permutational symmetry."""
