"""Chooses an order of the steps, and of the terms of sums, in which less is held at once."""
