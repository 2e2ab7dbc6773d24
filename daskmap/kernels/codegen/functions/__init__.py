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
    constant_value,
    is_bfloat16,
    part_dtype,
    parts,
    substitute,
    view,
    where,
)


def _is_nan(x: Expr) -> Expr:
    """Return NumPy's `isnan`, which is in turn expanded by the formula for the dtype of x."""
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
"""The formulas, by the kind of the dtype of an operation's first argument."""


def expand(*roots: Expr) -> tuple[Expr, ...]:
    """Rewrite formulas in the devices' own operations."""
    return substitute(roots, {}, _expand_node)


def _expand_node(node: Expr) -> Expr:
    """Rewrite one node, whose arguments are expanded already."""
    if node.op == "loop":
        variables, condition, updates = node.value
        (condition,) = expand(condition)
        return Expr("loop", node.dtype, node.args, (variables, condition, expand(*updates)))
    definition = _definition_of(node)
    if definition is node:
        return node
    # A definition may use operations that need expanding in turn. It may also reach the parts of a complex argument.
    done = {each: each for argument in node.args for each in (argument, *argument.args)}
    return substitute([definition], done, _expand_node)[0]


def _definition_of(node: Expr) -> Expr:
    """Return a node in terms of simpler operations, or the node itself if devices have its operation."""
    if node.dtype.kind == "c" and node.op == "constant":
        number = constant_value(node)
        dtype = part_dtype(node.dtype)
        return complex_of(constant(number.real, dtype), constant(number.imag, dtype))
    if node.dtype.kind == "c" and node.op == "where":
        condition, z, w = node.args
        a, b = parts(z)
        c, d = parts(w)
        return complex_of(where(condition, a, c), where(condition, b, d))
    if node.op == "cast":
        return casts.expand_cast(node.args[0], node.dtype)
    if not node.args:
        return node
    formula = _BY_KIND[node.args[0].dtype.kind].get(node.op)
    if not formula:
        return node
    result = formula(*node.args)
    if is_bfloat16(node.dtype) and result.dtype != node.dtype:
        return view(result, node.dtype)
    return result
