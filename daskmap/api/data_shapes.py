"""Computes the few numbers that a shape depends on, such as the count of a mask."""

from daskmap.api.history import check_views_have_data, compile_run, recent_sources
from daskmap.io.placeholders import Placeholder
from daskmap.program.op import Array
from daskmap.program.values import Source, View


def has_data(view: View) -> bool:
    """Return whether an expression can run now. It cannot if it depends on a symbol, or on a traced argument."""
    return not any(isinstance(each, Placeholder) or type(each) is Source for each in recent_sources([view.value]))


def compute_for_shape(view: View) -> Array:
    """Run a small expression now, with the default options, and return its value as a NumPy array."""
    try:
        check_views_have_data([view])
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"the shape of this result depends on the values of a Tensor, and {error} "
            "Where the shape must be known beforehand, use where(mask, x, y) or x[mask] = number."
        ) from None
    driver, compiled = compile_run([view], "client", {})
    (value,) = driver.run(compiled).results
    return value
