"""Batches of small matrix products of unequal sizes."""
