"""Builds the two steps of a symmetric product with a large result: one half, and its sum with its transpose."""

from dataclasses import replace

from daskmap.kernels.chain.half_product import HalfProduct
from daskmap.kernels.formula import Formula
from daskmap.ops.elementwise import elementwise_op
from daskmap.program.expr import Expr, operand
from daskmap.program.op import Primitive
from daskmap.program.program import Program, Step, TensorId
from daskmap.transforms.slicing.chain import Chain
from daskmap.transforms.slicing.dataflow import Dataflow


def can_halve(flow: Dataflow) -> bool:
    """Return whether the one step of `flow` is a symmetric product whose diagonal can be halved exactly."""
    op = flow.steps[0].op
    dtype = op.writes[0].dtype
    return bool(flow.mirror_pairs(0)) and dtype.kind in "fc" and dtype == op.partial_dtypes[0]


def halved_steps(program: Program, chain: Chain, half: TensorId) -> list[Step]:
    """Return the steps for a chain of one mirrored product. `half` is a new tensor, which passes between them."""
    flow = Dataflow(program, chain.steps, chain.results)
    (product,) = flow.steps
    one, other = chain.sliced
    (write,) = product.op.writes
    halving = replace(
        product.op,
        label="half",
        kernel=HalfProduct((one.index, other.index), one.length),
        flops=product.op.flops / 2,
        counted_flops=product.op.total_counted_flops / product.op.points / 2,
        # Where GEMM cannot write to a cell, that is made apart.
        workspace=(*product.op.workspace, write.dtype.itemsize),
        primitive=Primitive.OTHER,
    )
    dtype = write.dtype
    total = Expr("add", dtype, (operand(0, dtype), operand(1, dtype)), (dtype, dtype))
    kernel = Formula(total, (tuple(range(len(write.axes))), flow.mirror_transpose(0)))
    adding = elementwise_op("add", product.op.shape_of(write), kernel)
    return [Step(halving, product.inputs, (half,), inner=(product,)), Step(adding, (half, half), chain.results)]
