"""Lazy forms of the functions of `numpy.fft`, which NumPy's own functions also call on a Tensor."""

__all__: list[str] = []
