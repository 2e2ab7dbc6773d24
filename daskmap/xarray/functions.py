"""Applies functions of NumPy arrays to Tensors, for `xarray.apply_ufunc(..., dask="parallelized")`.

It takes `vectorize`, `output_dtypes`, and `output_sizes` or `meta` in `dask_gufunc_kwargs`. Without a dtype, the
function is first called on a small array of ones. Its results must be numbers, and several results cannot stream. On a
GPU, the boxes are copied to the host and back.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskmap.api.inputs import asarray
from daskmap.api.tensor import Tensor, view_of
from daskmap.kernels.apply import name_of
from daskmap.kernels.checks import is_numeric
from daskmap.ops.gufunc import CoreDimensions, Signature, gufunc
from daskmap.program.op import DType

_MAX_SAMPLE_EXTENT = 64


def apply_gufunc(
    function: Callable[..., Any],
    signature: str,
    arguments: Sequence[Any],
    output_dtypes: Any,
    output_sizes: Mapping[str, int],
    vectorize: bool,
) -> Any:
    """Return the function's lazy result, or a tuple of them. The `signature` is as NumPy's, such as "(i),(i)->()"."""
    inputs, outputs = map(_parse_dimensions, signature.split("->"))
    name = name_of(function)
    dtypes = None if output_dtypes is None else _as_dtypes(output_dtypes)
    if vectorize:
        has_core_dimensions = any(inputs + outputs)
        function = np.vectorize(function, otypes=dtypes, signature=signature if has_core_dimensions else None)

    constants = {}
    tensors = []
    tensor_inputs = []
    for position, (argument, names) in enumerate(zip(arguments, inputs, strict=True)):
        if _is_constant(argument, names):
            constants[position] = argument
        else:
            tensors.append(asarray(argument))
            tensor_inputs.append(names)
    bound = _BoundFunction(name, function, constants)
    of_tensors = Signature(tuple(tensor_inputs), outputs)
    sizes = Signature(inputs, outputs).core_extents(list(map(np.shape, arguments)), output_sizes)

    dtypes = dtypes or _infer_dtypes(bound, tensors, of_tensors)
    if len(dtypes) != len(outputs):
        raise ValueError(f"{name} has {len(outputs)} results, and output_dtypes has {len(dtypes)} dtypes")
    if other := next((dtype for dtype in dtypes if not is_numeric(dtype)), None):
        raise TypeError(
            f"{name} gives {other}, and a Tensor holds only numbers. Call compute() on its arguments first."
        )
    native = [np.dtype(dtype.type) for dtype in dtypes]
    views = gufunc(bound, of_tensors, list(map(view_of, tensors)), native, sizes, loops_in_python=vectorize)
    return Tensor(views[0]) if len(views) == 1 else tuple(map(Tensor, views))


@dataclass(frozen=True, eq=False)
class _BoundFunction:
    """A function with some of its positional arguments filled in."""

    name: str
    function: Callable[..., Any]
    constants: Mapping[int, Any]

    @property
    def __name__(self) -> str:
        return self.name

    def __call__(self, *arrays: Any) -> Any:
        arguments = list(arrays)
        for position, constant in self.constants.items():
            arguments.insert(position, constant)
        return self.function(*arguments)


def _parse_dimensions(side: str) -> tuple[CoreDimensions, ...]:
    """Return the core dimensions of each array on one side of a signature."""
    return tuple(tuple(re.findall(r"\w+", names)) for names in re.findall(r"\((.*?)\)", side))


def _as_dtypes(given: Any) -> list[DType]:
    return [np.dtype(each) for each in (given if isinstance(given, list | tuple) else [given])]


def _is_constant(argument: Any, names: CoreDimensions) -> bool:
    """Return whether each call gets the argument as it is: a scalar, or dates or strings that no loop runs along."""
    if isinstance(argument, Tensor):
        return False
    if not hasattr(argument, "dtype"):
        return np.ndim(argument) == 0
    has_loops = any(extent != 1 for extent in argument.shape[: argument.ndim - len(names)])
    return not (has_loops or is_numeric(argument.dtype))


def _infer_dtypes(function: _BoundFunction, tensors: Sequence[Tensor], signature: Signature) -> list[DType]:
    """Return the dtypes that the function gives for small arrays of ones."""
    samples = []
    for tensor, names in zip(tensors, signature.inputs, strict=True):
        loop_count = tensor.ndim - len(names)
        core_shape = [min(extent, _MAX_SAMPLE_EXTENT) for extent in tensor.shape[loop_count:]]
        samples.append(np.ones([1] * loop_count + core_shape, tensor.dtype))
    try:
        with np.errstate(all="ignore"):
            returned = function(*samples)
    except Exception as error:
        raise ValueError(
            f"{function.name} fails on a small sample, so the dtype of its result is unknown. Pass output_dtypes."
        ) from error
    return [np.asarray(each).dtype for each in (returned if len(signature.outputs) > 1 else [returned])]
