"""One file for each family of operations. Each checks its arguments as NumPy does, and builds Ops."""
