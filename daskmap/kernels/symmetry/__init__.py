"""Kernels on the stored blocks of symmetric tensors. All of them move elements by the tables of `copies.py`."""
