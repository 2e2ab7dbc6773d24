"""Rewrites of a Program that keep its results: fusing steps, and streaming tensors from storage."""
