"""Stencils as users write them: Python functions, which are traced, and loop nests in C, which are parsed."""
