"""NumPy's indexing, for reading and for assigning.

`keys` takes a key apart. Its slices and integers go to `slices` and `patches`, its arrays of positions to `gather` and
`scatter`, and a mask that is a tensor to `masks`.
"""

from daskmap.ops.indexing.assigning import setitem
from daskmap.ops.indexing.gather import take, take_along_axis
from daskmap.ops.indexing.reading import getitem
from daskmap.ops.indexing.scatter import reduce_by_group
from daskmap.ops.indexing.slices import slice_value

__all__ = ["getitem", "reduce_by_group", "setitem", "slice_value", "take", "take_along_axis"]
