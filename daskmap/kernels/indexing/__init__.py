"""The kernels of indexing: gathers, scatters, assignments to slices, and masks."""
