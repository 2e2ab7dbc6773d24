"""Decodes values that are packed or masked by the CF conventions, with the values and the dtypes that xarray gives.

Decoding is a few elementwise steps on the stored values, so it fuses with whatever reads them.

It applies `scale_factor`, `add_offset`, `_FillValue`, `missing_value` and `_Unsigned`. Times stay numbers. In a Zarr 2
array that xarray has written, the array's own `fill_value` counts as `_FillValue`. A fill value of NaN alone is no
reason to warn of packed values.
"""

import base64
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskmap.errors import FormatError, warn_user
from daskmap.io.libraries import is_instance
from daskmap.ops.elementwise import astype, elementwise
from daskmap.program.expr import FLOAT32, FLOAT64
from daskmap.program.op import DType
from daskmap.program.values import View

SCALING_ATTRIBUTES = ("scale_factor", "add_offset")
FILL_ATTRIBUTES = ("_FillValue", "missing_value")
PACKING_ATTRIBUTES = (*SCALING_ATTRIBUTES, *FILL_ATTRIBUTES, "_Unsigned")
ZARR_2_DIMENSIONS = "_ARRAY_DIMENSIONS"
"""The attribute in which xarray keeps the dimension names of a Zarr 2 array."""


@dataclass(frozen=True, slots=True)
class Packing:
    """How the stored values of an array stand for its true ones."""

    integer_dtype: DType | None = None
    """The dtype that the stored bits really have, in a format that lacks it."""
    fill_values: tuple[Any, ...] = ()
    """The stored values that stand for NaN."""
    scale_factor: Any = None
    add_offset: Any = None

    @classmethod
    def of(cls, attributes: Mapping[str, Any], dtype: DType, place: object) -> "Packing":
        """Read the attributes of an array of this dtype. Errors call it `place`."""
        numbers = {}
        for name in (*SCALING_ATTRIBUTES, *FILL_ATTRIBUTES):
            if attributes.get(name) is not None:
                numbers[name] = _numbers_in(attributes[name], name, place)
        integer_dtype = _integer_dtype(attributes.get("_Unsigned"), dtype)
        if integer_dtype and "_FillValue" in numbers:
            numbers["_FillValue"] = list(np.array(numbers["_FillValue"]).astype(dtype).view(integer_dtype))
        fill_values = (value for name in FILL_ATTRIBUTES for value in numbers.get(name, ()))
        scale_factor, add_offset = (numbers.get(name, [None])[0] for name in SCALING_ATTRIBUTES)
        return cls(integer_dtype, tuple(value for value in fill_values if value == value), scale_factor, add_offset)

    @property
    def scales(self) -> bool:
        return self.scale_factor is not None or self.add_offset is not None

    def decode(self, stored: View) -> View:
        """Return the true values."""
        view = astype(stored, self.integer_dtype or stored.dtype)
        dtype = self._scaled_dtype(view.dtype) if self.scales else _dtype_with_nan(view.dtype)
        if self.fill_values:
            view = mask(view, self.fill_values, np.nan, dtype)
        return rescale(view, self.scale_factor, self.add_offset, dtype) if self.scales else view

    def _scaled_dtype(self, stored: DType) -> DType:
        """Return the dtype of the attributes, as CF prescribes, or float64 where that might lose digits."""
        if stored.kind == "c":
            return stored
        scale_dtype = np.asarray(self.scale_factor).dtype
        if self.add_offset is None:
            needs_nan = bool(self.fill_values) and scale_dtype.kind != "f"
            return FLOAT64 if needs_nan else scale_dtype
        is_single = scale_dtype == np.asarray(self.add_offset).dtype == FLOAT32
        is_int32 = stored.kind in "iu" and stored.itemsize == 4
        return FLOAT32 if is_single and not is_int32 else FLOAT64


def mask(view: View, fill_values: Iterable[Any], replacement: Any, dtype: DType) -> View:
    """Return the view in this dtype, with the replacement in place of each of the fill values."""
    converted = astype(view, dtype)
    masked = converted
    for value in fill_values:
        is_missing = elementwise("equal", converted, value)
        masked = elementwise("where", is_missing, dtype.type(replacement), masked)
    return masked


def rescale(view: View, scale_factor: Any, add_offset: Any, dtype: DType) -> View:
    """Return the view in this dtype, times the factor and plus the offset. Either may be None."""
    view = astype(view, dtype)
    for function, number in (("multiply", scale_factor), ("add", add_offset)):
        if number is not None:
            view = astype(elementwise(function, view, number), dtype)
    return view


def decode_view(stored: View, array: Any, decode: bool | None) -> View:
    """Return the true values of an array if `decode` is true. If it is None, warn where they are not those stored."""
    if decode not in (True, False, None):
        raise TypeError(f"decode must be True, False or None, not {decode!r}")
    attributes = {} if decode is False else _packing_attributes(array)
    if not attributes:
        return stored
    if decode:
        return Packing.of(attributes, stored.dtype, stored.value).decode(stored)
    # xarray gives every array of floats a fill value of NaN, which changes nothing.
    if names := [name for name, value in attributes.items() if not _is_nan(value)]:
        warn_user(
            f"{stored.value} has the attributes {', '.join(names)}, so its stored values are not its true ones. "
            "Pass decode=True to apply them, or decode=False to take the stored values."
        )
    return stored


def _is_nan(value: Any) -> bool:
    numbers = np.asarray(value)
    return numbers.dtype.kind in "fc" and bool(np.isnan(numbers).all())


def _packing_attributes(array: Any) -> dict[str, Any]:
    """Return those attributes of a Zarr array or an HDF5 dataset that say how it is packed. Other arrays have none."""
    is_zarr = is_instance(array, "zarr", "Array")
    if not (is_zarr or is_instance(array, "h5py", "Dataset")):
        return {}
    attributes = {name: array.attrs[name] for name in PACKING_ATTRIBUTES if name in array.attrs}
    if is_zarr and array.metadata.zarr_format == 2 and ZARR_2_DIMENSIONS in array.attrs:
        # In a dataset of Zarr 2, the array's own fill value marks what is missing.
        if array.fill_value is not None:
            attributes["_FillValue"] = array.fill_value
    elif is_zarr and "_FillValue" in attributes:
        attributes["_FillValue"] = _from_base64(attributes["_FillValue"])
    return attributes


def _from_base64(value: Any) -> Any:
    """Return a fill value as a number. In Zarr 3, xarray writes a float as its bytes, and a complex as two floats."""
    try:
        if isinstance(value, str):
            (number,) = struct.unpack("<d", base64.standard_b64decode(value))
            return number
        if isinstance(value, list) and all(isinstance(part, str) for part in value):
            return complex(*map(_from_base64, value))
    except (ValueError, TypeError, struct.error):
        pass
    return value


def _numbers_in(value: Any, name: str, place: object) -> list[Any]:
    """Return the numbers of an attribute, each in its own dtype. A `missing_value` may be several."""
    numbers = np.ravel(value)
    is_count_right = len(numbers) == 1 or name in FILL_ATTRIBUTES
    if numbers.dtype.kind not in "biufc" or not is_count_right:
        raise FormatError(f"the {name} of {place} is {value!r}, which is not a number. Pass decode=False.")
    # A Python number takes on the dtype of the values, as it does in xarray.
    return [value] if name in SCALING_ATTRIBUTES and isinstance(value, int | float) else list(numbers)


def _integer_dtype(unsigned: Any, stored: DType) -> DType | None:
    """Return the dtype of the other signedness, if the attribute `_Unsigned` asks for it."""
    text = unsigned.decode(errors="replace") if isinstance(unsigned, bytes) else str(unsigned)
    kind = {("i", "true"): "u", ("u", "false"): "i"}.get((stored.kind, text))
    return np.dtype(f"{kind}{stored.itemsize}") if kind else None


def _dtype_with_nan(stored: DType) -> DType:
    if stored.kind in "fc":
        return stored
    return FLOAT32 if stored.itemsize <= 2 else FLOAT64
