"""Takes sums back to single precision, for a plan of release 0.2.0 that has no room for wider partial sums."""

from dataclasses import replace

from daskmap.kernels.formula import Formula
from daskmap.program.expr import Expr, working_dtype
from daskmap.program.op import Combine, Primitive
from daskmap.program.program import Program, Step


def narrow_sums(program: Program) -> Program:
    """Return the program with each sum accumulated in the dtype of its result."""
    return replace(program, steps=tuple(map(_narrow, program.steps)))


def _narrow(step: Step) -> Step:
    op = step.op
    if op.primitive is not Primitive.REDUCTION or not isinstance(op.kernel, Formula) or op.kernel.expr.op != "sum":
        return step
    dtype = working_dtype(op.writes[0].dtype)
    wide = op.kernel.expr
    kernel = replace(op.kernel, expr=Expr("sum", dtype, wide.args, wide.value))
    return replace(step, op=replace(op, kernel=kernel, combine=Combine("add", (dtype,))))
