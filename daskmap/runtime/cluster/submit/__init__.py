"""Hands one task graph to Dask, as tasks that are pinned to their workers."""
