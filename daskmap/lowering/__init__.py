"""Turns a Schedule into a graph of pinned tasks, as plain data."""
