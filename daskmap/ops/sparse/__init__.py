"""Sparse tensors in programs. Their patterns stay on the client, and their values are dense tensors like any other."""
