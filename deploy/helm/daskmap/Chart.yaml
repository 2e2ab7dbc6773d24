apiVersion: v2
name: daskmap
description: A Dask cluster for daskmap, run by the Dask operator
type: application
version: 0.1.0
