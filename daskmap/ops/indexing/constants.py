"""Arrays that indexing itself makes, such as the checked copy of a user's positions."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from xxhash import xxh3_128

from daskmap.program.box import Box, shape_of, slices_of
from daskmap.program.op import Array
from daskmap.program.values import ClientSource, Source, View


@dataclass(frozen=True, eq=False, repr=False)
class Constant(ClientSource):
    """An array that nothing changes. It is an input like any other, so one with other elements needs no new plan."""

    can_crop = True

    @cached_property
    def identity(self) -> Hashable:
        return self.shape, self.dtype, xxh3_128(self.array.reshape(-1).view(np.uint8)).intdigest()

    def crop(self, box: Box) -> Source:
        return replace(self, shape=shape_of(box), array=self.array[slices_of(box)].copy())


def constant(array: Array) -> View:
    """Return the expression of a NumPy array that no one else refers to."""
    array = np.asarray(array, order="C")
    return View.of(Constant(array.shape, array.dtype, None, array))
