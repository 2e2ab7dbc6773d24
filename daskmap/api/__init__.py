"""The public functions and classes, which `daskmap`, `daskmap.linalg` and `daskmap.prepared` export."""
