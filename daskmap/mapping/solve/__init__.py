"""The search for the best mapping of every step together: bounds first, and then Z3."""
