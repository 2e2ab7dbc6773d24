"""Warns when xarray computes a Tensor in the middle of an operation that a user would take to be lazy.

`dropna` must, since its shape depends on the values. Others do so only because they know no lazy arrays but dask's.
"""

import inspect
import itertools
import traceback
import warnings
from collections.abc import Sequence
from types import FrameType

from daskmap.api.chunked import is_chunked
from daskmap.program.values import View

_GO_BETWEENS = ("daskmap", "numpy", "pandas", "scipy")
"""Packages through which a call from xarray may come."""
_ASKING_FUNCTIONS = ("compute", "load", "persist", "values", "item", "as_numpy", "save_mfdataset", "from_xarray")
_COMPARISONS = ("equals", "identical", "broadcast_equals", "__contains__")
_CONVERSIONS = ("__array__", "__bool__", "__int__", "__float__", "__complex__", "__format__", "__repr__")
_ASKING_MODULES = ("xarray.plot", "xarray.testing", "xarray.backends")


def warn_if_unasked(views: Sequence[View]) -> None:
    """Warn if this run of chunked Tensors comes from a function of xarray whose purpose is not to give values."""
    if not any(is_chunked(view.value) for view in views):
        return
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    inside = list(itertools.takewhile(lambda frame: _package_of(frame) in (*_GO_BETWEENS, "xarray"), frames))
    # The user's call is the outermost, apart from decorators.
    calls = [each for each in inside if _package_of(each) == "xarray" and "<locals>" not in each.f_code.co_qualname]
    if calls and not _asks_for_values(calls[-1]):
        warnings.warn(
            f"xarray's {calls[-1].f_code.co_name} needs the values of a Tensor, so it is computed now. "
            "Call compute() or persist() first if it takes long, or the work may be done twice.",
            stacklevel=len(inside) + 1,
        )


def _package_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def _asks_for_values(call: FrameType) -> bool:
    name = call.f_code.co_name
    is_conversion = name in _CONVERSIONS or name.startswith("to_")
    is_in_asking_module = call.f_globals["__name__"].startswith(_ASKING_MODULES)
    return name in _ASKING_FUNCTIONS or name in _COMPARISONS or is_conversion or is_in_asking_module
