"""Makes one operation of a factorisation's algorithms: LAPACK on whole matrices, and the forms that span devices.

The mapper takes the fastest that fits, and counts the time to plan it. The tests hold residuals and the loss of
orthogonality to 12 times LAPACK's, at condition numbers up to 1e15, at deficient rank and with clustered values.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np

from daskmap.api.numpy.axes import broadcast_to
from daskmap.api.numpy.joining import stack
from daskmap.api.tensor import Tensor, TensorLike, view_of
from daskmap.errors import LIMITS
from daskmap.kernels.linalg.whole import Lapack
from daskmap.ops.algorithms import by_best_algorithm
from daskmap.ops.linalg.whole import WholeMatrices, result_dtypes, result_shapes, stack_shape_of
from daskmap.program.access import Axes
from daskmap.program.box import Shape
from daskmap.program.op import DType
from daskmap.program.substitution import Substitution
from daskmap.program.values import Algorithm, Source, View

Form = Callable[..., Sequence[Tensor]]
"""Gives a function's results for single matrices, by steps that span devices. It takes a dtype, and the operands."""
Forms = Callable[..., Iterable[Form]]
"""Lists the forms for operands of some shapes, from few steps to many. It also takes the function's options."""

_MAX_PANELS = 512
_MAX_WHOLE_ELEMENTS = 64 * 64
"""Matrices and factors of up to so many elements always stay whole."""
_MAX_SPREAD_STACK = 8
"""So do those of a longer stack. Each matrix that spans devices has steps of its own."""


def view_of_matrices(caller: str, a: TensorLike, must_be_square: bool = False) -> View:
    """Return the expression of a tensor, after checking that its last two axes are matrices."""
    view = view_of(a)
    if len(view.shape) < 2 or (must_be_square and view.shape[-1] != view.shape[-2]):
        kind = "square matrices" if must_be_square else "matrices"
        raise np.linalg.LinAlgError(f"{caller} takes {kind}, in the last two axes, and this has shape {view.shape}")
    return view


def factorise(name: str, forms: Forms | None, *operands: View, **options: Any) -> list[Tensor]:
    """Return the lazy results of a function of `Lapack`, by whichever algorithm the mapper picks."""
    recipe = Factorisation(Lapack(name, tuple(options.items())), forms)
    return list(map(Tensor, by_best_algorithm(recipe, *operands)))


def block_counts(most: int) -> Iterator[int]:
    """Yield 2, 3, 4, 6, 8, 12, and so on."""
    counts = (factor << doublings for doublings in range(most.bit_length()) for factor in (2, 3))
    return (count for count in counts if count <= most)


def panel_widths(side: int) -> list[int]:
    """Return the widths of panel that are worth trying, from the widest on."""
    return list(dict.fromkeys(-(-side // count) for count in block_counts(min(side // 2, _MAX_PANELS))))


@dataclass(frozen=True)
class Factorisation(WholeMatrices):
    """The recipe of a function of `Lapack`."""

    forms: Forms | None

    def algorithms(self, *operands: View) -> list[Algorithm]:
        algorithms = super().algorithms(*operands)
        shapes = [view.shape[-2:] for view in operands]
        sizes = list(map(math.prod, [shapes[0], *result_shapes(self.function, operands)]))
        matrices = math.prod(stack_shape_of(operands))
        is_empty = not all(map(math.prod, shapes))
        if self.forms is None or is_empty or max(sizes) <= _MAX_WHOLE_ELEMENTS or not 0 < matrices <= _MAX_SPREAD_STACK:
            return algorithms
        for number, _ in enumerate(self._forms_for(operands)):
            build = partial(self._by_form, number, operands)
            algorithms.append(Algorithm(build, most_devices=LIMITS["devices"], is_estimated=True))
        return algorithms

    def advice(self, position: int, *operands: View) -> str:
        shape = result_shapes(self.function, operands)[position]
        if math.prod(shape) <= math.prod(operands[0].shape[-2:]):
            return ""
        size = " × ".join(map(str, shape))
        if self.function.option("full_matrices"):
            return f"svd makes a square factor of {size}. Pass full_matrices=False for the thin factors."
        if self.function.option("mode") == "complete":
            return f"qr makes a square factor of {size}. Pass mode='reduced' for the thin factors."
        return ""

    def _forms_for(self, operands: Sequence[View]) -> list[Form]:
        assert self.forms
        return list(self.forms(*(view.shape[-2:] for view in operands), **dict(self.function.options)))

    def _by_form(self, number: int, operands: Sequence[View]) -> list[View]:
        kinds = tuple((view.value.shape, view.dtype, view.axes) for view in operands)
        symbols, results = _template(self, number, kinds)
        given = {symbol.value: view.value for symbol, view in zip(symbols, operands, strict=True)}
        substitution = Substitution(lambda source: source, known=given)
        return [View(substitution.apply(view.value), view.axes) for view in results]


@lru_cache(maxsize=64)
def _template(
    recipe: Factorisation, number: int, kinds: tuple[tuple[Shape, DType, Axes], ...]
) -> tuple[list[View], list[View]]:
    """Return symbols of these shapes, dtypes and axes, and what one form makes of them.

    A form is built only once the mapper asks for it, when the trace that the real operands came from may be over.
    """
    symbols = [View(Source(shape, dtype, None), axes) for shape, dtype, axes in kinds]
    dtype = np.result_type(*result_dtypes(recipe.function, tuple(view.dtype for view in symbols)))
    if any(view.dtype.kind == "c" for view in symbols):
        dtype = np.result_type(dtype, np.complex64)
    form = partial(recipe._forms_for(symbols)[number], dtype)
    stack_shape = stack_shape_of(symbols)
    if not stack_shape:
        return symbols, list(map(view_of, form(*map(Tensor, symbols))))
    stacks = [broadcast_to(Tensor(view), (*stack_shape, *view.shape[-2:])) for view in symbols]
    by_matrix = [form(*(each[position] for each in stacks)) for position in np.ndindex(stack_shape)]
    stacked = map(stack, zip(*by_matrix, strict=True))
    return symbols, [view_of(each.reshape(*stack_shape, *each.shape[1:])) for each in stacked]
