"""A stand-in for the function by which CuPy draws from RMM."""


def rmm_cupy_allocator(nbytes):
    raise NotImplementedError("the stand-in for CuPy allocates with NumPy")
