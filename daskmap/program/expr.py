"""Scalar formulas: one kind of node, which NumPy, LLVM and CUDA all read."""

from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from daskmap.program.op import DType

BOOL = np.dtype(bool)
FLOAT16, FLOAT32, FLOAT64 = map(np.dtype, ("f2", "f4", "f8"))
COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
REDUCTIONS = {
    "sum": "add",
    "prod": "multiply",
    "max": "maximum",
    "min": "minimum",
    "any": "logical_or",
    "all": "logical_and",
}
"""The binary operation that each reduction repeats."""

_MAX_TERMS_IN_SINGLE = 16
"""A sum of so few terms is within a few roundings, and wider partial sums would be large beside its operand."""

_USE_DISPATCH = " Arrays go to the kernel, as in tpp.dispatch(tpp.relu, x)(x)."

Term: TypeAlias = "Expr | float"


def _operator(op: str) -> Callable[["Expr", Term], "Expr"]:
    return lambda self, other: apply(op, self, other)


def _reflected_operator(op: str) -> Callable[["Expr", Term], "Expr"]:
    return lambda self, other: apply(op, other, self)


class Expr:
    """An operation, named as in NumPy where NumPy has it. Equal formulas are one object, so `is` compares them."""

    __slots__ = ("__weakref__", "args", "dtype", "need", "op", "value", "varies")
    __array_ufunc__ = None
    _known: ClassVar[WeakValueDictionary[Hashable, "Expr"]] = WeakValueDictionary()

    op: str
    dtype: DType
    args: tuple["Expr", ...]
    value: Any
    """What else the operation takes: the number of an operand, the bytes of a constant, the axes of a reduction."""
    need: int
    """How many values are live at once while it is computed as a tree (Sethi and Ullman, 1970)."""
    varies: bool
    """Whether it reads an array."""

    def __new__(cls, op: str, dtype: DType, args: tuple["Expr", ...] = (), value: Hashable = None) -> "Expr":
        key = op, dtype, args, type(value), value
        if (node := cls._known.get(key)) is None:
            node = super().__new__(cls)
            node.op = op
            node.dtype = dtype
            node.args = args
            node.value = value
            needs = sorted((each.need for each in args), reverse=True)
            node.need = max((need + held for held, need in enumerate(needs)), default=1)
            node.varies = op == "operand" or any(each.varies for each in args)
            node = cls._known.setdefault(key, node)
        return node

    def __reduce__(self) -> tuple[Any, ...]:
        return Expr, (self.op, self.dtype, self.args, self.value)

    def __repr__(self) -> str:
        return f"<{self.op} of {self.dtype}>"

    def __bool__(self) -> bool:
        raise TypeError("a formula has no truth value, since it stands for many elements; use select")

    def with_args(self, *args: "Expr") -> "Expr":
        """Return the same operation on other arguments."""
        return Expr(self.op, self.dtype, args, self.value)

    def __neg__(self) -> "Expr":
        return apply("negative", self)

    def __abs__(self) -> "Expr":
        return apply("absolute", self)

    def __invert__(self) -> "Expr":
        return apply("invert", self)

    __add__ = _operator("add")
    __radd__ = _reflected_operator("add")
    __sub__ = _operator("subtract")
    __rsub__ = _reflected_operator("subtract")
    __mul__ = _operator("multiply")
    __rmul__ = _reflected_operator("multiply")
    __truediv__ = _operator("divide")
    __rtruediv__ = _reflected_operator("divide")
    __lt__ = _operator("less")
    __le__ = _operator("less_equal")
    __gt__ = _operator("greater")
    __ge__ = _operator("greater_equal")
    __and__ = _operator("bitwise_and")
    __or__ = _operator("bitwise_or")
    __xor__ = _operator("bitwise_xor")
    # These are the hardware's shifts. Unlike NumPy's, they take only counts below the width.
    __lshift__ = _operator("shift_left")
    __rshift__ = _operator("shift_right")


def operand(number: int, dtype: DType, *offset: Expr) -> Expr:
    """Return the node that reads an array's element at the current position, or `offset` bytes past it."""
    return Expr("operand", dtype, offset, number)


def store(number: int, value: Expr, *offset: Expr) -> Expr:
    """Return the node that writes a value to the place that `operand` would read."""
    return Expr("store", value.dtype, (value, *offset), number)


def scalar(number: int, dtype: DType = FLOAT64) -> Expr:
    """Return the node for a value of eight bytes that each call supplies, so that a new one needs no new kernel."""
    return Expr("scalar", dtype, (), number)


def constant(number: complex, dtype: DType) -> Expr:
    """Return the node for a number that is compiled into the kernel."""
    with np.errstate(over="ignore"):
        return Expr("constant", dtype, (), np.array(number, dtype).tobytes())


def constant_value(node: Expr) -> Any:
    """Return the number that a constant's node holds."""
    return np.frombuffer(node.value, node.dtype)[0]


def is_bfloat16(dtype: DType) -> bool:
    """Return whether it is bfloat16, without importing `ml_dtypes`."""
    return dtype.type.__name__ == "bfloat16"


def is_half(dtype: DType) -> bool:
    """Return whether it is float16 or bfloat16."""
    return dtype == FLOAT16 or is_bfloat16(dtype)


def is_extended(dtype: DType) -> bool:
    """Return whether it is a `longdouble`, real or complex, which only NumPy computes with."""
    return dtype.char in "gG"


def is_inexact(dtype: DType) -> bool:
    """Return whether it is a float or a complex number. NumPy's own test does not know bfloat16."""
    return dtype.kind in "fc" or is_bfloat16(dtype)


def working_dtype(dtype: DType) -> DType:
    """Return the dtype in which elements of this one are computed and added up: float32 for half precision."""
    return FLOAT32 if is_half(dtype) else dtype


def summing_dtype(dtype: DType, terms: int) -> DType:
    """Return the dtype in which so many terms are added up, for a sum of this dtype.

    Single precision loses a digit for every tenfold in the terms, so all but the shortest sums are made in double.
    """
    if terms > _MAX_TERMS_IN_SINGLE and dtype.char in "fF":
        return np.result_type(dtype, FLOAT64)
    return working_dtype(dtype)


def part_dtype(dtype: DType) -> DType:
    """Return the dtype of a complex number's real part. Any other number is its own real part."""
    return np.dtype(dtype.char.lower()) if dtype.kind == "c" else dtype


def complex_of(real: Expr, imaginary: Expr) -> Expr:
    """Return the complex number with these parts."""
    return Expr("complex", np.dtype(real.dtype.char.upper()), (real, imaginary))


def parts(z: Expr) -> tuple[Expr, Expr]:
    """Return the real and the imaginary part of a complex number."""
    if z.op == "complex":
        return z.args[0], z.args[1]
    return Expr("real", part_dtype(z.dtype), (z,)), Expr("imag", part_dtype(z.dtype), (z,))


def cast(x: Term, dtype: DType) -> Expr:
    """Return a formula or a real number converted to the dtype."""
    if isinstance(x, Expr):
        return x if x.dtype == dtype else Expr("cast", dtype, (x,))
    if isinstance(x, bool) or not isinstance(x, int | float | np.integer | np.floating):
        hint = " Test equality with compare, not ==." if isinstance(x, bool) else _USE_DISPATCH
        raise TypeError(f"a formula takes its arguments and real numbers, not a {type(x).__name__}.{hint}")
    return constant(x, dtype)


def view(x: Expr, dtype: DType) -> Expr:
    """Return the same bits, read as another dtype."""
    return Expr("view", dtype, (x,))


def promote(*terms: Term) -> tuple[Expr, ...]:
    """Cast the terms to one dtype, by NumPy's rules. A term that reads no array promotes weakly, like a number."""
    nodes = [each for each in terms if isinstance(each, Expr)]
    strong = [each for each in nodes if each.varies] or nodes
    dtype = np.result_type(*(working_dtype(each.dtype) for each in strong)) if strong else FLOAT64
    return tuple(cast(each, dtype) for each in terms)


def apply(op: str, *terms: Term) -> Expr:
    """Return the node that applies an operation to the terms, after promoting them to one dtype."""
    args = promote(*terms)
    return Expr(op, BOOL if op in COMPARISONS else args[0].dtype, args)


def where(condition: Expr, x: Term, y: Term) -> Expr:
    """Return the node that gives `x` where the condition holds, and `y` elsewhere."""
    args = promote(x, y)
    return Expr("where", args[0].dtype, (cast(condition, BOOL), *args))


def topological_order(roots: Iterable[Expr], given: Container[Expr] = ()) -> list[Expr]:
    """Return the nodes under the roots, each after its arguments. Nodes in `given` are left out and not entered.

    The argument with the greatest `need` comes first, which keeps the fewest values live.
    """
    order: dict[Expr, None] = {}
    stack = [(root, False) for root in roots][::-1]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            order[node] = None
        elif node not in order and node not in given:
            stack.append((node, True))
            neediest_first = sorted(node.args, key=lambda each: -each.need)
            stack += [(each, False) for each in reversed(neediest_first)]
    return list(order)


def nodes_down_to(roots: Sequence[Expr], stops: Container[Expr]) -> list[Expr]:
    """Return the roots and the nodes under them, down to and including those in `stops`."""
    arguments = (argument for node in topological_order(roots, stops) for argument in node.args)
    return list(dict.fromkeys([*roots, *arguments]))


def substitute(
    roots: Sequence[Expr], given: Mapping[Expr, Expr], rule: Callable[[Expr], Expr] = lambda node: node
) -> tuple[Expr, ...]:
    """Return the roots with the nodes in `given` replaced, and `rule` applied to the others from the leaves up."""
    new = dict(given)
    for node in topological_order(roots, given):
        new[node] = rule(node.with_args(*(new[each] for each in node.args)))
    return tuple(new[root] for root in roots)


def clip_with(
    call: Callable[..., Any], a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Any:
    """Compute `numpy.clip` for any kind of value on which `call(name, x, y)` applies a ufunc."""
    for name, bound in (("maximum", a_min), ("maximum", min), ("minimum", a_max), ("minimum", max)):
        a = a if bound is None else call(name, a, bound)
    return a
