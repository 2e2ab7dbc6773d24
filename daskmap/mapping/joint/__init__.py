"""Has Z3 choose the mappings of a few steps, their order and which of their tensors stream, all in one problem.

The order and the streams are first chosen from the tensors' sizes alone. But a kept copy may fit only in another order,
and a file may be worth holding only if another streams. So `improve` solves windows of a finished plan whose memory
binds. Programs with loops, pinned layouts or steps that follow tiles get none. Within a window, the terms of a sum keep
their order.
"""
