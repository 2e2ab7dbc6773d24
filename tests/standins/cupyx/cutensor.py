"""A stand-in for cuTENSOR, which does not support more than six indices."""

import numpy as np
from cupy._streams import enqueue
from cupy.cuda import _calls, _rounded
from cupy_backends.cuda.libs import cutensor

_descriptors = set()


def contraction(alpha, A, mode_A, B, mode_B, beta, C, mode_C, *, compute_desc=0, ws_pref):
    assert (alpha, beta) == (1, 0) and A.dtype == B.dtype == C.dtype and min(A.strides + B.strides) > 0
    if len({*mode_A, *mode_B}) > 6:
        # CuPy caches a descriptor before the call that fills it in, so a second try passes an empty one.
        key = A.dtype, A.shape, A.strides, mode_A, B.shape, B.strides, mode_B, mode_C, compute_desc
        status = cutensor.STATUS_INVALID_VALUE if key in _descriptors else cutensor.STATUS_NOT_SUPPORTED
        _descriptors.add(key)
        raise cutensor.CuTensorError(status)
    _calls.append(f"cuTENSOR {A.dtype}")
    a, b, c, is_tf32 = A._host, B._host, C._host, compute_desc == cutensor.COMPUTE_DESC_TF32
    enqueue(lambda: np.copyto(c, np.einsum(_rounded(a, is_tf32), mode_A, _rounded(b, is_tf32), mode_B, mode_C)))
    return C
