"""Sparse inputs, from other libraries' arrays and from files."""
