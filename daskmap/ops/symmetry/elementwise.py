"""Functions of each element, where some operand is symmetric. The result keeps what symmetry the function does."""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from daskmap.kernels.formula import Scalar
from daskmap.ops.broadcasting import broadcast_shapes
from daskmap.ops.elementwise import elementwise
from daskmap.ops.subscripts import resolve
from daskmap.ops.symmetry.contraction import as_dense, contract_symmetric
from daskmap.ops.symmetry.identities import Identity, add_identities
from daskmap.ops.symmetry.linear import combine, convert, laws_along, store_as
from daskmap.ops.symmetry.nodes import Node, Operand, Symmetric, number_long_axes
from daskmap.ops.symmetry.regathering import agree_on_bandings, wrap_dense
from daskmap.ops.symmetry.sampling import fill_padding, is_invariant, sample
from daskmap.program.access import Axes, axes_with
from daskmap.program.box import Shape
from daskmap.program.op import DType, index_names
from daskmap.program.symmetry.banding import uncharged_banding
from daskmap.program.symmetry.groups import Group, Permutation, extend, generate, subgroup_without_contradictions
from daskmap.program.symmetry.laws import Laws, common_laws
from daskmap.program.symmetry.structure import BlockStructure
from daskmap.program.values import Value, View

Argument = Symmetric | View | Scalar

_ODD = ("negative", "positive", "conjugate", "real", "imag", "sign", "sin", "tan", "sinh", "tanh", "rint", "trunc")
_ODD_IF_REAL = ("arcsin", "arctan", "arcsinh", "arctanh", "cbrt")
_EVEN = ("absolute", "fabs", "square", "cos", "cosh", "isnan", "isinf", "isfinite")


class _Dense(NamedTuple):
    """A dense operand of several elements, with an index along each axis of its value."""

    value: Value
    indices: Axes


def symmetric_elementwise(function: str, arguments: Sequence[Argument]) -> Symmetric | View:
    """Apply the NumPy function of this name. A result that has no symmetry left may be dense."""
    with np.errstate(all="ignore"):
        dtype = getattr(np, function)(*(_filled(each, 1) for each in arguments)).dtype
    shape = broadcast_shapes(function, [_shape_of(each) for each in arguments])
    found: Symmetric | View | None = None
    if 0 not in shape:
        if parts := _linear_parts(function, _with_dense_term_wrapped(function, arguments, shape), shape, dtype):
            found = Symmetric(combine(parts, dtype, function), number_long_axes(shape))
        elif function == "multiply" and all(isinstance(each, Symmetric) for each in arguments):
            found = _multiply([each for each in arguments if isinstance(each, Symmetric)], len(shape), dtype)
        else:
            found = _apply_to_stored(function, arguments, shape)
    return found or elementwise(
        function, *(as_dense(each) if isinstance(each, Symmetric) else each for each in arguments)
    )


def _shape_of(argument: Argument) -> Shape:
    return argument.shape if isinstance(argument, Symmetric | View) else ()


def _filled(argument: Argument, number: int) -> Any:
    """Return an array of one such number in a tensor's dtype, and a scalar as it is."""
    return np.full(1, number, argument.dtype) if isinstance(argument, Symmetric | View) else argument


def _indices_of(own: Shape, shape: Shape) -> Axes:
    """Return the index along each axis of an operand that is broadcast to this shape."""
    numbers = number_long_axes(shape)[len(shape) - len(own) :]
    return tuple(None if extent == 1 else number for extent, number in zip(own, numbers, strict=True))


def _with_dense_term_wrapped(function: str, arguments: Sequence[Argument], shape: Shape) -> Sequence[Argument]:
    """Return the terms of a sum with a dense one as a symmetric tensor, if the sum may yet have a permutation."""
    symmetric = next(each for each in arguments if isinstance(each, Symmetric))
    structure = symmetric.node.structure
    has_only_laws = bool(structure.laws) and len(structure.group) == 1
    if function not in ("add", "subtract") or has_only_laws or any(_shape_of(each) != shape for each in arguments):
        return arguments
    numbers = number_long_axes(shape)
    bandings = dict(zip(symmetric.operand(numbers).indices, structure.bandings, strict=True))

    def wrapped(view: View) -> Symmetric:
        node, indices = wrap_dense(view, numbers, bandings)
        return Symmetric(node, axes_with(numbers, indices))

    return [wrapped(each) if isinstance(each, View) else each for each in arguments]


def _linear_parts(function: str, arguments: Sequence[Any], shape: Shape, dtype: DType) -> list[tuple[float, Operand]]:
    """Return the result as multiples of symmetric tensors, or nothing if it is not made of those alone."""
    tensors = [each for each in arguments if isinstance(each, Symmetric | View)]
    numbers = [each for each in arguments if not isinstance(each, Symmetric | View)]
    are_whole = all(isinstance(each, Symmetric) and math.prod(each.shape) == math.prod(shape) for each in tensors)
    if not are_whole or dtype.kind not in "iufc" or any(map(np.iscomplexobj, numbers)):
        return []
    coefficients: list[float] = []
    if function in ("add", "subtract") and not any(numbers):
        signs = zip((1, 1 if function == "add" else -1), arguments, strict=True)
        coefficients = [sign for sign, each in signs if isinstance(each, Symmetric)]
    elif function in ("positive", "negative"):
        coefficients = [1 if function == "positive" else -1]
    elif dtype.kind in "fc" and numbers and function == "multiply":
        coefficients = [float(numbers[0])]
    elif dtype.kind in "fc" and function == "divide" and arguments[0] is tensors[0] and numbers:
        mantissa, _ = math.frexp(numbers[0])
        coefficients = [1 / float(numbers[0])] if abs(mantissa) == 0.5 else []  # Other reciprocals are not exact.
    if not coefficients or not all(abs(each) <= np.finfo(np.result_type(dtype, 1.0)).max for each in coefficients):
        return []
    symmetric = [each for each in tensors if isinstance(each, Symmetric)]
    converted = [each if each.dtype.kind in "fc" else convert(each, dtype) for each in symmetric]
    operands = [each.operand(_indices_of(each.shape, shape)) for each in converted]
    return list(zip(coefficients, operands, strict=True))


def _multiply(tensors: Sequence[Symmetric], rank: int, dtype: DType) -> Symmetric | View:
    """Multiply as an einsum that sums over no index. So the laws of both hold, and equal factors may change places."""
    names = index_names(rank)
    shapes = [each.shape for each in tensors]
    return contract_symmetric(resolve([names[rank - len(shape) :] for shape in shapes], names, shapes), tensors, dtype)


def _apply_to_stored(function: str, arguments: Sequence[Argument], shape: Shape) -> Symmetric | None:
    """Apply the function to the stored elements of the result, or return None if it had better be dense."""
    operands: list[Any] = [_as_operand(each, shape) for each in arguments]
    positions = [position for position, each in enumerate(operands) if isinstance(each, Operand)]
    agreed, by_index = agree_on_bandings([operands[position] for position in positions])
    for position, operand in zip(positions, agreed, strict=True):
        operands[position] = operand
    extents = [extent for extent in shape if extent != 1]
    bandings = [by_index.get(index) or uncharged_banding(extent) for index, extent in enumerate(extents)]
    laws = _kept_laws(function, arguments, operands, tuple(map(len, bandings)))
    structure = BlockStructure.of(bandings, laws, _kept_group(function, operands, len(extents)))
    is_aligned = all(each.node.structure == structure for each in agreed) and not any(
        isinstance(each, _Dense) for each in operands
    )
    if not structure.laws and len(structure.group) == 1 and not (is_aligned or _scales(function, arguments)):
        return None

    def stored(operand: Any) -> Any:
        if isinstance(operand, Operand):
            return View.of(store_as(operand, structure, function))
        return View.of(sample(*operand, structure)) if isinstance(operand, _Dense) else operand

    computed = elementwise(function, *map(stored, operands))
    is_scaled_by_number = _scales(function, arguments) and len(agreed) == 1
    if not (is_aligned and (is_scaled_by_number or _keeps_zeros(function, arguments))):
        computed = fill_padding(computed, structure, computed.dtype.type(0))
    identity = _identity_of_quotient(*operands) if function == "divide" else None
    return Symmetric(Node(structure, computed.dtype, computed.value, identity), number_long_axes(shape))


def _identity_of_quotient(dividend: Any, divisor: Any) -> Identity | None:
    """Return the identity of a symmetric tensor of floats over a real number, and None for any other quotient."""
    is_real = isinstance(divisor, int | float | np.integer | np.floating) and 0 < math.fabs(divisor) < math.inf
    if not (isinstance(dividend, Operand) and dividend.node.dtype.kind in "fc" and is_real):
        return None
    return add_identities([(1 / Fraction(float(divisor)), dividend.node.identity, dividend.indices)])


def _as_operand(argument: Argument, shape: Shape) -> Operand | _Dense | View | Scalar:
    """Return a tensor with its indices. One of a single element becomes a View without axes."""
    if isinstance(argument, Symmetric):
        return argument.operand(_indices_of(argument.shape, shape))
    if not isinstance(argument, View):
        return argument
    if math.prod(argument.shape) == 1:
        return argument.select([])
    return _Dense(argument.value, argument.value_indices(_indices_of(argument.shape, shape)))


def _scales(function: str, arguments: Sequence[Argument]) -> bool:
    """Return whether a symmetric tensor is multiplied or divided by a tensor. Its laws then hold, whatever that has."""
    are_tensors = all(isinstance(each, Symmetric | View) for each in arguments)
    return are_tensors and (function == "multiply" or (function == "divide" and isinstance(arguments[0], Symmetric)))


def _keeps_zeros(function: str, arguments: Sequence[Argument]) -> bool:
    """Return whether the result is sure to be zero where all the symmetric operands are."""
    if any(isinstance(each, View) for each in arguments):
        return False
    with np.errstate(all="ignore"):
        return not getattr(np, function)(*(_filled(each, 0) for each in arguments))[0]


def _kept_laws(function: str, arguments: Sequence[Argument], operands: Sequence[Any], counts: Shape) -> Laws:
    laws = [laws_along(each, counts) for each in operands if isinstance(each, Operand)]
    if _scales(function, arguments):
        return laws[0]
    if not _keeps_zeros(function, arguments):
        return ()
    return reduce(common_laws, laws)


def _kept_group(function: str, operands: Sequence[Any], rank: int) -> Group:
    """Return the permutations of symmetric operands that all operands have, where the function respects their signs."""
    candidates = {
        permutation.axes
        for each in operands
        if isinstance(each, Operand)
        for permutation in extend(each.node.structure.group, each.indices, rank)
    }
    kept = []
    for axes in sorted(candidates):
        signs = [_sign_under(each, Permutation(axes, 1)) for each in operands]
        if sign := _sign_of_result(_parity_of(function, operands), signs):
            kept.append(Permutation(axes, sign))
    return subgroup_without_contradictions(generate(rank, kept))


def _sign_under(operand: Any, permutation: Permutation) -> int:
    """Return the sign that an operand takes when the result's axes are permuted, or 0 if it changes otherwise."""
    if isinstance(operand, _Dense):
        return int(is_invariant(*operand, permutation))
    if not isinstance(operand, Operand):
        return 1
    node, indices = operand
    image = tuple(permutation.axes[index] for index in indices)
    sign = next((each.sign for each in node.structure.group if each.apply(indices) == image), 0)
    return sign if node.dtype.kind in "fc" else max(sign, 0)  # The negatives of integers may wrap around.


def _parity_of(function: str, operands: Sequence[Any]) -> str:
    """Return "negative" for a function that is odd in these operands, "square" if it is even, or its own name."""
    first, *others = operands
    if not isinstance(first, Operand):
        return function
    if function == "power" and isinstance(others[0], int | np.integer):
        return "negative" if others[0] % 2 else "square"
    return "negative" if function in _ODD_IF_REAL and first.node.dtype.kind == "f" else function


def _sign_of_result(function: str, signs: Sequence[int]) -> int:
    if function in ("multiply", "divide") or function in _ODD:
        return math.prod(signs)
    if function in _EVEN:
        return abs(signs[0])
    are_equal = len(set(signs)) == 1
    return signs[0] if are_equal and (signs[0] > 0 or function in ("add", "subtract")) else 0
