"""NumPy's ufuncs and the primitives, written in the few operations that every device has.

So a CPU and a GPU give the same bits, and neither depends on how a library rounds or treats denormals. The devices'
own operations are arithmetic, comparisons, bit operations, `sqrt`, rounding, `where`, casts, the parts of a complex
number, a while loop, and a fallback on C's math library for the rare arguments that a formula leaves out.
"""

from daskmap.kernels.codegen.functions import casts, complexes, exponentials, integers, primitives, reals, trigonometry
from daskmap.kernels.codegen.functions.basics import Formulas
from daskmap.program.expr import (
    BOOL,
    Expr,
    cast,
    complex_of,
    constant,
    is_bfloat16,
    number_of,
    part_dtype,
    parts,
    substitute,
    view,
    where,
)


def _is_nan(x: Expr) -> Expr:
    return Expr("isnan", BOOL, (x,))


_OF_ANY_DTYPE: Formulas = primitives.FORMULAS | {
    **dict.fromkeys(("positive", "conjugate", "real"), lambda x: x),
    "imag": lambda x: constant(0, x.dtype),
    "square": lambda x: x * x,
    "maximum": lambda a, b: where((a > b) | _is_nan(a), a, b),
    "minimum": lambda a, b: where((a < b) | _is_nan(a), a, b),
    "fmax": lambda a, b: where((a > b) | _is_nan(b), a, b),
    "fmin": lambda a, b: where((a < b) | _is_nan(b), a, b),
    "logical_and": lambda a, b: cast(a, BOOL) & cast(b, BOOL),
    "logical_or": lambda a, b: cast(a, BOOL) | cast(b, BOOL),
    "logical_xor": lambda a, b: cast(a, BOOL) ^ cast(b, BOOL),
    "logical_not": lambda x: ~cast(x, BOOL),
}
_OF_REALS = _OF_ANY_DTYPE | reals.FORMULAS | exponentials.FORMULAS | trigonometry.FORMULAS
_BY_KIND = {
    "b": _OF_ANY_DTYPE | integers.BOOLEAN_FORMULAS,
    "i": _OF_ANY_DTYPE | integers.FORMULAS,
    "u": _OF_ANY_DTYPE | integers.FORMULAS,
    "f": _OF_REALS,
    "V": _OF_REALS,  # bfloat16
    "c": _OF_ANY_DTYPE | complexes.FORMULAS,
}
"""By the kind of the first argument's dtype."""


def expanded(*roots: Expr) -> tuple[Expr, ...]:
    """The same formulas, in the devices' own operations."""
    return substitute(roots, {}, _expand)


def _expand(node: Expr) -> Expr:
    """Its arguments are expanded already."""
    if node.op == "loop":
        variables, goes_on, updates = node.value
        return Expr("loop", node.dtype, node.args, (variables, *expanded(goes_on), expanded(*updates)))
    if (made := _formula_of(node)) is node:
        return node
    done = {each: each for argument in node.args for each in (argument, *argument.args)}
    return substitute([made], done, _expand)[0]


def _formula_of(node: Expr) -> Expr:
    """The node itself, if devices have its operation."""
    if node.dtype.kind == "c" and node.op == "constant":
        number, dtype = number_of(node), part_dtype(node.dtype)
        return complex_of(constant(number.real, dtype), constant(number.imag, dtype))
    if node.dtype.kind == "c" and node.op == "where":
        condition, (a, b), (c, d) = node.args[0], parts(node.args[1]), parts(node.args[2])
        return complex_of(where(condition, a, c), where(condition, b, d))
    if node.op == "cast":
        return casts.converted(node.args[0], node.dtype)
    if not node.args or not (formula := _BY_KIND[node.args[0].dtype.kind].get(node.op)):
        return node
    made = formula(*node.args)
    return view(made, node.dtype) if is_bfloat16(node.dtype) and made.dtype != node.dtype else made
