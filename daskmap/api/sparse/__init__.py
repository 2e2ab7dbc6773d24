"""Sparse tensors: lazy ones, computed ones, and their products."""
