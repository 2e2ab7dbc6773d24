"""Runs an Executable on a Dask cluster. Start at `backend.py`."""
