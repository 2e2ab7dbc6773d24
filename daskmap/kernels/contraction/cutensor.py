"""Contracts two tiles through cuTENSOR, which reads operands of any strides where they lie."""

from collections.abc import Hashable
from functools import cache

from daskmap.kernels.arrays import namespace
from daskmap.kernels.contraction.gemm import GemmPlan, Labels
from daskmap.kernels.precision import can_use_tf32
from daskmap.program.op import Array

_refused: set[Hashable] = set()
"""The contractions that cuTENSOR refused. CuPy caches an empty descriptor for each, so none may be tried twice."""


@cache
def is_installed() -> bool:
    """Return whether cuTENSOR's libraries and CuPy's wrapper of them can be loaded."""
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        # CuPy's wrapper links against this library too, but looks in Python's packages only for the main one.
        load_nvidia_dynamic_lib("cutensorMg")
        import cupyx.cutensor  # noqa: F401
    except (ImportError, RuntimeError):
        return False
    return True


def is_preferred(gemm: GemmPlan) -> bool:
    """Return whether to use cuTENSOR, which is so where cuBLAS would need a transposed copy or more than one call.

    The choice is by rule, since timing the two against each other would let the rounding differ from run to run.
    """
    loops = gemm.stacked_shape[:-2]
    return gemm.copied_elements > 0 or len(loops) > 1


def contract(a: Array, a_labels: Labels, b: Array, b_labels: Labels, output: Labels) -> Array | None:
    """Return the contraction, with the axes of `output`. Returns None if cuTENSOR is missing or cannot do it."""
    if a.dtype.char not in "fdFD" or min(a.strides + b.strides) <= 0 or not is_installed():
        return None
    uses_tf32 = can_use_tf32(a.dtype)
    layouts = (a.shape, a.strides, a_labels), (b.shape, b.strides, b_labels)
    problem = a.dtype, uses_tf32, layouts, output
    if problem in _refused:
        return None
    from cupy_backends.cuda.libs import cutensor as library
    from cupyx.cutensor import contraction

    extents = dict(zip(a_labels + b_labels, a.shape + b.shape, strict=True))
    out = namespace(gpu=True).empty([extents[label] for label in output], a.dtype)
    # A larger workspace would be beyond what the plan has counted.
    options = {"ws_pref": library.WORKSPACE_MIN}
    if uses_tf32:
        options["compute_desc"] = library.COMPUTE_DESC_TF32
    try:
        return contraction(1, a, a_labels, b, b_labels, 0, out, output, **options)
    except library.CuTensorError as error:
        if error.status == library.STATUS_NOT_SUPPORTED:
            _refused.add(problem)
            return None
        raise
