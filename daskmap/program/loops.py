"""The Ops that mark a loop in a Program, which stays one flat list of steps.

A loop's steps stand in this order:

1. A `state` step for each tensor of the state. It copies the first value, and so chooses the layout for all trips.
2. The head, `loop`. It reads whether there is a first trip.
3. The steps of the body, which may have loops of their own.
4. A `carry` step for each tensor of the state. It brings the next value into the layout of the first.
5. The tail, `repeat`. It reads whether there is another trip.

A loop with a fixed number of trips counts them, and its head and tail read nothing.

Work that does not depend on the state stays before the loop.
"""

from dataclasses import replace

from daskmap.program.access import Access
from daskmap.program.box import Shape
from daskmap.program.op import DType, Index, Op, Primitive, Role, copy_op, load_op, make_indices

GUESSED_TRIPS = 100
"""A plan takes a user's loop that has a test to make this many trips."""


def state_op(shape: Shape, dtype: DType) -> Op:
    """Return the Op that makes one tensor of a loop's state from its first value."""
    copy = copy_op(shape, tuple(range(len(shape))), dtype)
    return replace(copy, label="state", primitive=Primitive.STATE)


def carry_op(shape: Shape) -> Op:
    """Return the Op that hands a tensor on to the next trip. It follows the mapping of its state, and has no choice."""
    indices = make_indices(shape, [Role.WHOLE] * len(shape))
    return replace(load_op(shape, None), label="carry", indices=indices, primitive=Primitive.CARRY)


def head_op(trips: int, has_test: bool) -> Op:
    """Return the Op that begins a loop of so many trips. If it has a test, those are a guess."""
    index = Index("trip", trips, Role.WHOLE)
    return replace(_marker(has_test), label="loop", indices=(index,), primitive=Primitive.LOOP)


def tail_op(has_test: bool) -> Op:
    """Return the Op that ends a trip."""
    return replace(_marker(has_test), label="repeat", primitive=Primitive.REPEAT)


def _marker(has_test: bool) -> Op:
    reads = (Access(()),) if has_test else ()
    return replace(load_op((), None), reads=reads)
