"""Computes the few numbers that a shape depends on, such as the count of a mask."""

from daskmap.api.driver import Driver, check_has_data
from daskmap.program.op import Array
from daskmap.program.values import View, sources_of


def compute_for_shape(view: View) -> Array:
    """Run a small expression now, with the default options, and return its value as a NumPy array."""
    try:
        check_has_data(sources_of([view.value]))
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"the shape of this result depends on the values of a Tensor, and {error} "
            "Where the shape must be known beforehand, use where(mask, x, y) or x[mask] = number."
        ) from None
    driver = Driver([view], "client", {})
    (value,) = driver.run(driver.compile()).results
    return value
