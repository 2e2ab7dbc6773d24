"""Checks of the arguments that several public functions take."""

import operator
import os
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from numpy.typing import DTypeLike

from daskmap.errors import check_limit
from daskmap.kernels.checks import numeric_dtype
from daskmap.program.op import DType

Casting = Literal["no", "equiv", "safe", "same_kind", "unsafe"]
Location = str | os.PathLike[str]
"""A path or a URL."""


def densify_error(shape: tuple[int, ...]) -> TypeError:
    """Return the error for an operation that would make a sparse tensor of this shape dense."""
    return TypeError(
        f"this would densify a sparse tensor of shape {shape}. If that is meant, call todense() on it first. Sparse "
        "tensors take ttm, einsum, matmul, transposes, sums, and elementwise functions that keep zeros zero."
    )


def refuse_out(out: object, caller: str) -> None:
    """Raise if an `out` array was given. The parameter exists only because NumPy passes it on."""
    if out is not None:
        raise TypeError(f"{caller} takes no out=, because its result is lazy. Write out[...] = result.compute().")


def optional_dtype(dtype: DTypeLike | None) -> DType | None:
    """Check a `dtype=` argument, which may be None."""
    return None if dtype is None else numeric_dtype(dtype, "dtype=")


def parse_size(size: float | str, what: str) -> int:
    """Return the bytes in a number, or in text such as "500 MiB". An error calls the argument `what`."""
    from dask.utils import parse_bytes

    try:
        count = parse_bytes(size if isinstance(size, str) else float(size))
    except (ValueError, TypeError, OverflowError):
        count = 0
    if count < 1 or isinstance(size, bool):
        raise ValueError(f"{what} must be a positive number of bytes, or text such as '500 MiB', not {size!r}")
    return count


def positive_count(value: Any, what: str) -> int:
    """Return the value as an int of at least 1. An error calls the argument `what`."""
    if not hasattr(value, "__index__") or value < 1:
        raise ValueError(f"{what} must be a positive integer, not {value!r}")
    return operator.index(value)


def node_sizes_of(nodes: int, devices_per_node: int | Sequence[int]) -> tuple[int, ...]:
    """Return the number of devices in each node, given one number for all nodes or one for each."""
    check_limit("devices", positive_count(nodes, "nodes"))
    given = devices_per_node if isinstance(devices_per_node, Iterable) else [devices_per_node] * nodes
    sizes = tuple(positive_count(size, "devices_per_node") for size in given)
    if len(sizes) != nodes:
        raise ValueError(f"devices_per_node has {len(sizes)} entries, but nodes is {nodes}")
    return sizes


def unpack_varargs(given: tuple[Any, ...]) -> Any:
    """Return the one argument that `*given` stands for: NumPy's methods take `f(1, 0)` for `f((1, 0))`."""
    return given[0] if len(given) == 1 else given
