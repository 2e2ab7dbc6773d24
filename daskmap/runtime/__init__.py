"""Runs task graphs, in this process or on a Dask cluster. `distributed` is imported only when a cluster is used."""
