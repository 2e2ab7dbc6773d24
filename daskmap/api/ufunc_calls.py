"""Calls of NumPy's ufuncs on Tensors: their methods, their keywords, and operands that are not numbers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from daskmap.api.arguments import refuse_out
from daskmap.api.computable import compute_all
from daskmap.api.dispatch import IMPLEMENTATIONS, call_checked, unsupported
from daskmap.api.handles import Handle

_SAME_RESULT = {"where": True, "order": "K", "subok": True}
"""The keywords that change nothing at these values."""
_AXES_OF_IN_PLACE_PRODUCTS = ([(-2, -1), (-2, -1), (-2, -1)], [(-1,), (-2, -1), (-1,)])
"""`array @= t` spells out these, which are the default axes."""
_WEAK_TYPES = (int, float, complex)


def call_ufunc(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Call a ufunc or one of its methods, for `Tensor.__array_ufunc__`. It is lazy unless it writes a NumPy array."""
    keywords = {name: value for name, value in keywords.items() if not _changes_nothing(name, value)}
    outputs = keywords.pop("out", ())
    if ufunc is np.matmul and keywords.get("axes") in _AXES_OF_IN_PLACE_PRODUCTS:
        del keywords["axes"]
    if method == "at" and isinstance(inputs[0], np.ndarray):
        return ufunc.at(*_computed(inputs))
    if not outputs:
        return _call_lazily(ufunc, method, inputs, keywords)
    is_elementwise = method == "__call__" and ufunc.signature is None
    if is_elementwise and all(isinstance(each, np.ndarray) for each in outputs):
        return _compute_into(outputs, ufunc, inputs, keywords)

    out = outputs[0]
    if len(outputs) > 1 or not isinstance(out, np.ndarray | Handle):
        refuse_out(outputs, ufunc.__name__)
    # NumPy's reductions convert to the dtype of `out` whatever that loses.
    casting: Any = keywords.pop("casting", "same_kind") if method == "__call__" else "unsafe"
    if method in ("reduce", "accumulate") and keywords.get("dtype") is None and np.can_cast(inputs[0].dtype, out.dtype):
        keywords["dtype"] = out.dtype
    mask = keywords.pop("where", None) if is_elementwise else None
    result = _call_lazily(ufunc, method, inputs, keywords)
    if not np.can_cast(result.dtype, out.dtype, casting):
        raise TypeError(f"{ufunc.__name__} gives {result.dtype}, which out= of {out.dtype} cannot take as {casting!r}")
    if (np.broadcast_shapes(result.shape, out.shape) if is_elementwise else result.shape) != out.shape:
        raise ValueError(f"{ufunc.__name__} gives shape {result.shape}, but out= has shape {out.shape}")
    if isinstance(out, np.ndarray):
        _check_writeable(out)
        (out[...],) = _computed([result])
    else:
        out[...] = result if mask is None else IMPLEMENTATIONS[np.where](mask, result.astype(out.dtype), out)
    return out


def _changes_nothing(name: str, value: Any) -> bool:
    return name in _SAME_RESULT and isinstance(value, bool | str) and value == _SAME_RESULT[name]


def _call_lazily(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    name = ufunc.__name__
    if method != "__call__":
        if (ufunc, method) in IMPLEMENTATIONS:
            return call_checked((ufunc, method), f"{name}.{method}", inputs, keywords)
        return call_checked(getattr(np.ufunc, method), f"{name}.{method}", (ufunc, *inputs), keywords)
    if ufunc not in IMPLEMENTATIONS:
        raise unsupported(name)
    if "dtype" in keywords or "casting" in keywords:
        inputs = _converted(ufunc, inputs, keywords.pop("dtype", None), keywords.pop("casting", "same_kind"))
    if keywords and ufunc.signature:
        return call_checked(ufunc, name, inputs, keywords)
    if keywords:
        raise unsupported(f"{name} with {next(iter(keywords))}=")
    if ufunc in (np.equal, np.not_equal) and any(map(_equals_no_number, inputs)):
        shape = np.broadcast_shapes(*map(np.shape, inputs))
        tensor = next(each for each in inputs if isinstance(each, Handle))
        return IMPLEMENTATIONS[np.full_like](tensor, ufunc is np.not_equal, dtype=bool, shape=shape)
    return IMPLEMENTATIONS[ufunc](*inputs)


def _converted(ufunc: np.ufunc, inputs: Sequence[Any], dtype: Any, casting: Any) -> tuple[Any, ...]:
    """Convert the operands to the dtypes of the loop that NumPy chooses for this `dtype=`."""
    inputs = [each if hasattr(each, "dtype") or type(each) in _WEAK_TYPES else np.asarray(each) for each in inputs]
    given = [type(each) if type(each) in _WEAK_TYPES else each.dtype for each in inputs]
    wanted = None if dtype is None else np.dtype(dtype)
    signature = (None,) * ufunc.nin + (wanted,) * ufunc.nout
    loop = ufunc.resolve_dtypes((*given, *[None] * ufunc.nout), signature=signature, casting=casting)
    return tuple(
        to.type(each) if type(each) in _WEAK_TYPES else each.astype(to, copy=False)
        for each, to in zip(inputs, loop, strict=False)
    )


def _equals_no_number(operand: Any) -> bool:
    """Return whether it has only things that never equal a number, such as None, text and dates."""
    if isinstance(operand, int | float | complex) or hasattr(operand, "nnz"):
        return False
    if hasattr(operand, "shape") and not isinstance(operand, np.ndarray | np.generic):
        return False
    if isinstance(operand, list | tuple):
        return bool(operand) and all(map(_equals_no_number, operand))
    array = np.asarray(operand)
    if array.dtype.kind == "O":
        kinds: list[Any] = [type(each) for each in array.flat]
        return all(kind.__eq__(each, 0) is NotImplemented for kind, each in zip(kinds, array.flat, strict=True))
    return array.dtype.kind in "SUTM"


def _compute_into(outputs: tuple[Any, ...], ufunc: np.ufunc, inputs: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """Compute the operands that are Tensors, and leave the rest to NumPy. So `array += t` never sends the array."""
    mask = keywords.pop("where", True)
    shape = np.broadcast_shapes(*map(np.shape, (*inputs, mask, *outputs)))
    for out in outputs:
        _check_writeable(out)
        if out.shape != shape:
            raise ValueError(f"{ufunc.__name__} gives shape {shape}, but out= has shape {out.shape}")
    # NumPy checks the dtypes now, on no elements, so that a refusal costs no run.
    ufunc(*map(_without_elements, inputs), out=tuple(map(_without_elements, outputs)), **keywords)
    *operands, mask = _computed([*inputs, mask])
    return ufunc(*operands, out=outputs, where=mask, **keywords)


def _without_elements(operand: Any) -> Any:
    """Return an empty array of the operand's dtype. A Python number stays as it is, to promote weakly."""
    if type(operand) in _WEAK_TYPES:
        return operand
    return np.empty(0, operand.dtype if hasattr(operand, "dtype") else np.asarray(operand).dtype)


def _check_writeable(out: np.ndarray[Any, Any]) -> None:
    if not out.flags.writeable:
        raise ValueError("the array given as out= is read-only")


def _computed(operands: Sequence[Any]) -> list[Any]:
    """Return the operands, with the Tensors among them computed as one program."""
    tensors = [each.todense() for each in operands if isinstance(each, Handle)]
    values = iter(compute_all(tensors, None, {}))
    return [next(values) if isinstance(each, Handle) else each for each in operands]
