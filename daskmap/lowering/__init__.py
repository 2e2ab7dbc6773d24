"""From a Schedule to a graph of pinned tasks, as plain data."""
