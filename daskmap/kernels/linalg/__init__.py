"""Factorisations and solves on tiles, by LAPACK on a CPU and by cuSOLVER on a GPU."""
