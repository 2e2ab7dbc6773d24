"""What the array API standard lets a library ask of a namespace."""

from typing import Any

import numpy as np

from daskmap.api.device import DEVICE, check_device
from daskmap.errors import LIMITS
from daskmap.program.op import DType

ARRAY_API_VERSION = "2025.12"


class NamespaceInfo:
    """The capabilities, devices and dtypes of daskmap, which `daskmap.__array_namespace_info__()` returns.

    Examples
    --------
    >>> dm.__array_namespace_info__().default_dtypes()["integral"]
    dtype('int64')
    """

    def capabilities(self) -> dict[str, Any]:
        """Return which optional parts of the standard there are. A shape that depends on the data takes a run."""
        most_axes = LIMITS["axes in one tensor"]
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": most_axes}

    def default_device(self) -> str:
        """Return the one device, which stands for wherever a program will run."""
        return DEVICE

    def devices(self) -> tuple[str, ...]:
        """Return all devices, which is just the default one."""
        return (DEVICE,)

    def default_dtypes(self, *, device: str | None = None) -> dict[str, DType]:
        """Return the default dtype of each kind, which is NumPy's."""
        check_device(device)
        return dict(np.__array_namespace_info__().default_dtypes())  # type: ignore[arg-type]

    def dtypes(self, *, device: str | None = None, kind: Any = None) -> dict[str, DType]:
        """Return the standard's dtypes by their names: all, or those of a kind as `isdtype` takes it."""
        check_device(device)
        return dict(np.__array_namespace_info__().dtypes(kind=kind))
