"""Tensor programs on Dask clusters, mapped onto nodes and their GPUs by an SMT solver.

Make lazy Tensors with `asarray`, `load` or `random`, and operate on them as on NumPy arrays. Then `compute`, `persist`
or `Tensor.to_zarr` runs the whole expression as one program: on the current Dask client, or else in this process.
`plan` shows how it would run.

Examples
--------
>>> import daskmap as dm
>>> a = dm.ones((4, 3))
>>> (a.T @ a).sum(axis=0).compute()
array([12., 12., 12.])
"""

# ruff: noqa: I001  Sorting would give each name of a long import its own line.
import typing as _typing

from numpy import bool as bool
from numpy import (
    complex64, complex128, e, float32, float64, inf, int8, int16, int32, int64, nan, newaxis, pi, uint8, uint16,
    uint32, uint64,
)  # fmt: skip

from daskmap import fft, linalg
from daskmap.api import autoray as _autoray  # noqa: F401
from daskmap.api import einops as _einops  # noqa: F401
from daskmap.api.batches.gemm_batch import gemm_batch
from daskmap.api.batches.ragged import Ragged
from daskmap.api.clusters import local_cluster
from daskmap.api.compute import compute, persist, wait
from daskmap.api.creation import apply, arange, empty, from_dlpack, from_function, full, ones, random, symbol, zeros
from daskmap.api.inputs import asarray, load
from daskmap.api.jit.function import jit
from daskmap.api.loops import fori_loop, while_loop
from daskmap.api.machine import Machine
from daskmap.api.namespace_info import ARRAY_API_VERSION as __array_api_version__
from daskmap.api.namespace_info import NamespaceInfo as __array_namespace_info__
from daskmap.api.numpy import attributes as _attributes  # noqa: F401
from daskmap.api.numpy import binning as _binning  # noqa: F401
from daskmap.api.numpy import in_place as _in_place  # noqa: F401
from daskmap.api.numpy import lazy_form_of as _lazy_form_of
from daskmap.api.numpy import ufunc_reductions as _ufunc_reductions  # noqa: F401
from daskmap.api.numpy import windows as _windows  # noqa: F401
from daskmap.api.numpy.arg_reductions import argmax, argmin
from daskmap.api.numpy.arranging import broadcast_arrays, broadcast_shapes, matrix_transpose, unstack
from daskmap.api.numpy.axes import broadcast_to, expand_dims, flip, moveaxis, reshape, roll, squeeze, transpose
from daskmap.api.numpy.dtypes import astype, can_cast, finfo, iinfo, isdtype, result_type
from daskmap.api.numpy.elementwise import clip
from daskmap.api.numpy.elementwise import round as round
from daskmap.api.numpy.grids import eye, linspace, meshgrid, tril, triu
from daskmap.api.numpy.indexing import bincount, nonzero, pad, repeat, take, take_along_axis, tile
from daskmap.api.numpy.joining import concatenate, stack
from daskmap.api.numpy.likes import empty_like, full_like, ones_like, zeros_like
from daskmap.api.numpy.products import diagonal, einsum, matmul, outer, tensordot, trace, vecdot
from daskmap.api.numpy.quantiles import median, quantile
from daskmap.api.numpy.reductions import all, any, max, mean, min, prod, std, sum, var
from daskmap.api.numpy.scans import cumprod, cumsum, cumulative_prod, cumulative_sum, diff
from daskmap.api.numpy.sets import isin, unique, unique_all, unique_counts, unique_inverse, unique_values
from daskmap.api.numpy.sorting import argsort, searchsorted, sort
from daskmap.api.numpy.standard_ufuncs import (
    abs, acos, acosh, add, asin, asinh, atan, atan2, atanh, bitwise_and, bitwise_invert, bitwise_left_shift, bitwise_or,
    bitwise_right_shift, bitwise_xor, ceil, copysign, cos, cosh, divide, equal, exp, expm1, floor, floor_divide,
    greater, greater_equal, hypot, isfinite, isinf, isnan, less, less_equal, log, log1p, log2, log10, logaddexp,
    logical_and, logical_not, logical_or, logical_xor, maximum, minimum, multiply, negative, nextafter, not_equal,
    positive, reciprocal, remainder, sign, signbit, sin, sinh, sqrt, square, subtract, tan, tanh, trunc,
)  # fmt: skip
from daskmap.api.numpy.standard_ufuncs import pow as pow
from daskmap.api.numpy.statistics import count_nonzero
from daskmap.api.numpy.ufuncs import conj, imag, real, where
from daskmap.api.plan import Plan, Run, plan
from daskmap.api.sparse.array import SparseArray
from daskmap.api.sparse.ttm import ttm
from daskmap.api.stencils.stencil import stencil
from daskmap.api.symmetries import Symmetry
from daskmap.api.tensor import Tensor
from daskmap.errors import DaskmapError, DoesNotFit, FormatError, LimitExceeded, WorkerLost
from daskmap.frontend.stencil import Stencil
from daskmap.release import VERSION as __version__

concat = concatenate
permute_dims = transpose

if not _typing.TYPE_CHECKING:  # A type checker would accept any name at all.
    __getattr__ = _lazy_form_of

# It leaves out bool, pow and round, so that `from daskmap import *` hides no more of Python's builtins than it did.
__all__ = [
    "DaskmapError", "DoesNotFit", "FormatError", "LimitExceeded", "Machine", "Plan", "Ragged", "Run", "SparseArray",
    "Stencil", "Symmetry", "Tensor", "WorkerLost", "__array_api_version__", "__array_namespace_info__", "__version__",
    "abs",
    "acos", "acosh", "add", "all", "any", "apply", "arange", "argmax", "argmin", "argsort", "asarray", "asin", "asinh",
    "astype", "atan", "atan2", "atanh", "bincount", "bitwise_and", "bitwise_invert", "bitwise_left_shift", "bitwise_or",
    "bitwise_right_shift", "bitwise_xor", "broadcast_arrays", "broadcast_shapes", "broadcast_to", "can_cast",
    "ceil", "clip", "complex64", "complex128", "compute", "concat", "concatenate", "conj", "copysign", "cos", "cosh",
    "count_nonzero", "cumprod", "cumsum", "cumulative_prod", "cumulative_sum", "diagonal", "diff", "divide", "e",
    "einsum", "empty", "empty_like", "equal", "exp", "expand_dims", "expm1", "eye", "fft", "finfo", "flip", "float32",
    "float64", "floor", "floor_divide", "fori_loop", "from_dlpack", "from_function", "full", "full_like", "gemm_batch",
    "greater", "greater_equal", "hypot", "iinfo", "imag", "inf", "int8", "int16", "int32", "int64", "isdtype",
    "isfinite", "isin", "isinf", "isnan", "jit", "less", "less_equal", "linalg", "linspace", "load", "local_cluster",
    "log", "log1p", "log2", "log10", "logaddexp", "logical_and", "logical_not", "logical_or", "logical_xor", "matmul",
    "matrix_transpose", "max", "maximum", "mean", "median", "meshgrid", "min", "minimum", "moveaxis", "multiply", "nan",
    "negative", "newaxis", "nextafter", "nonzero", "not_equal", "ones", "ones_like", "outer", "pad", "permute_dims",
    "persist", "pi", "plan", "positive", "prod", "quantile", "random", "real", "reciprocal", "remainder",
    "repeat", "reshape", "result_type", "roll", "searchsorted", "sign", "signbit", "sin", "sinh", "sort",
    "sqrt", "square", "squeeze", "stack", "std", "stencil", "subtract", "sum", "symbol", "take", "take_along_axis",
    "tan", "tanh", "tensordot", "tile", "trace", "transpose", "tril", "triu", "trunc", "ttm", "uint8", "uint16",
    "uint32", "uint64", "unique", "unique_all", "unique_counts", "unique_inverse", "unique_values", "unstack", "var",
    "vecdot", "wait", "where", "while_loop", "zeros", "zeros_like",
]  # fmt: skip
