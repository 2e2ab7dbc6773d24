"""CuPy's Fourier transforms. Like its other functions, they wait on the stream."""

import numpy as np

from cupy._arrays import deferred

fftn = deferred(np.fft.fftn, "fftn")
ifftn = deferred(np.fft.ifftn, "ifftn")
rfftn = deferred(np.fft.rfftn, "rfftn")
irfftn = deferred(np.fft.irfftn, "irfftn")
