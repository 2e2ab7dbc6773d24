"""NumPy's functions that are built on gathers and scatters."""

from daskmap.api.numpy.indexing.editing import pad
from daskmap.api.numpy.indexing.gathering import nonzero, take, take_along_axis
from daskmap.api.numpy.indexing.repeating import repeat, tile
from daskmap.api.numpy.indexing.scattering import bincount

__all__ = ["bincount", "nonzero", "pad", "repeat", "take", "take_along_axis", "tile"]
