"""Has Z3 choose the mappings of a few steps, their order and which of their tensors stream, all in one problem."""
