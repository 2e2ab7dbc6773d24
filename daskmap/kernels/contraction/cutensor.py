"""Contractions through cuTENSOR, which reads operands of any strides where they lie."""

from collections.abc import Hashable
from functools import cache

from daskmap.kernels.arrays import namespace
from daskmap.kernels.contraction.gemm import Gemm, Labels
from daskmap.kernels.precision import takes_tf32
from daskmap.program.op import Array

_refused: set[Hashable] = set()
"""CuPy caches an empty descriptor for a contraction that cuTENSOR refuses, so it must not be asked twice."""


@cache
def is_installed() -> bool:
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        # CuPy's wrapper links against this library too, but looks in Python's packages only for the main one.
        load_nvidia_dynamic_lib("cutensorMg")
        import cupyx.cutensor  # noqa: F401
    except (ImportError, RuntimeError):
        return False
    return True


def pays(gemm: Gemm) -> bool:
    """Whether cuBLAS would need a transposed copy, or more than one call.

    A race between the two would let the rounding differ from run to run.
    """
    return bool(gemm.copied) or len(gemm.stacked_shape) > 3


def product(a: Array, a_labels: Labels, b: Array, b_labels: Labels, output: Labels) -> Array | None:
    """None if cuTENSOR cannot do it."""
    if a.dtype.char not in "fdFD" or min(a.strides + b.strides) <= 0 or not is_installed():
        return None
    problem = a.dtype, takes_tf32(a.dtype), a.shape, a.strides, a_labels, b.shape, b.strides, b_labels, output
    if problem in _refused:
        return None
    from cupy_backends.cuda.libs import cutensor as library
    from cupyx.cutensor import contraction

    extents = dict(zip(a_labels + b_labels, a.shape + b.shape, strict=True))
    out = namespace(gpu=True).empty([extents[label] for label in output], a.dtype)
    rounding = {"compute_desc": library.COMPUTE_DESC_TF32} if takes_tf32(a.dtype) else {}
    try:
        # A larger workspace would be beyond what the plan has counted.
        return contraction(1, a, a_labels, b, b_labels, 0, out, output, ws_pref=library.WORKSPACE_MIN, **rounding)
    except library.CuTensorError as error:
        if error.status == library.STATUS_NOT_SUPPORTED:
            _refused.add(problem)
            return None
        raise
