"""Merges each elementwise step into the elementwise step or the reduction that alone reads its result."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import cast

from daskmap.kernels.formula import Formula, operations
from daskmap.program.access import Access, Axes
from daskmap.program.expr import Expr, operand, scalar, substitute
from daskmap.program.op import Primitive
from daskmap.program.program import Step, TensorId, Variable

_MOST_READS = 6
"""The mapper's work grows with the operands of a step."""
_MOST_OPERATIONS = 64
_MOST_TEMPORARIES = 2
"""Computed tensors of the step's full size. A sum of many products would otherwise hold them all at once."""
_FLOPS = 4.0
"""Of GEMM, in the time of one operation. A fused step can do far more work than its operands' bytes suggest."""

Read = tuple[TensorId, Axes]
Roots = defaultdict[TensorId, list[TensorId]]
"""For each tensor, a few of the results of other kinds of step from which it follows element by element."""


def fuse(steps: Sequence[Step], tensors: Sequence[Variable], results: Collection[TensorId]) -> list[Step]:
    """From the last step back, so that a result with several readers joins them once they are one step."""
    kept: dict[int, Step] = {}
    roots = _roots(steps, tensors)
    readers: defaultdict[TensorId, set[int]] = defaultdict(set)
    for position, step in reversed(list(enumerate(steps))):
        merged = None
        if _is_elementwise(step) and step.outputs[0] not in results:
            reader, *others = readers[step.outputs[0]]
            if not others and (merged := _merged(step, kept[reader], tensors, roots)):
                position = reader
        kept[position] = merged or step
        for tensor in step.inputs:
            readers[tensor].add(position)
    return [kept[position] for position in sorted(kept)]


def _is_elementwise(step: Step) -> bool:
    return step.op.primitive is Primitive.ELEMENTWISE


def _roots(steps: Sequence[Step], tensors: Sequence[Variable]) -> Roots:
    roots: Roots = defaultdict(list)
    for step in steps:
        for made in step.outputs:
            found = (root for each in step.inputs if tensors[each].size == tensors[made].size for root in roots[each])
            roots[made] = sorted(set(found))[-_MOST_TEMPORARIES - 1 :] if _is_elementwise(step) else [made]
    return roots


def _merged(producer: Step, consumer: Step, tensors: Sequence[Variable], roots: Roots) -> Step | None:
    if consumer.op.primitive not in (Primitive.ELEMENTWISE, Primitive.REDUCTION):
        return None
    inner = cast(Formula, producer.op.kernel)
    outer = cast(Formula, consumer.op.kernel)
    (made,) = producer.outputs
    if consumer.inputs.count(made) > 1 or producer.op.points != consumer.op.points:
        return None  # Each element would be computed several times.

    at, outer_reads = consumer.inputs.index(made), list(zip(consumer.inputs, outer.operands, strict=True))
    inner_reads = [
        (tensor, tuple(None if index is None else outer.operands[at][index] for index in axes))
        for tensor, axes in zip(producer.inputs, inner.operands, strict=True)
    ]
    reads = list(dict.fromkeys([*outer_reads[:at], *inner_reads, *outer_reads[at + 1 :]]))

    def temporaries(among: Sequence[Read]) -> int:
        """Operands that follow from the same few tensors will come down to those, once their steps are merged too."""
        large = [roots[tensor] for tensor, _ in among if roots[tensor] and tensors[tensor].size == consumer.op.points]
        return min(len(large), len({root for each in large for root in each}))

    def renumbered(old: Sequence[Read]) -> dict[Expr, Expr]:
        leaves = ((n, read, tensors[read[0]].dtype) for n, read in enumerate(old) if read[0] != made)
        return {operand(n, dtype): operand(reads.index(read), dtype) for n, read, dtype in leaves}

    if len(reads) > _MOST_READS or temporaries(reads) > max(_MOST_TEMPORARIES, temporaries(outer_reads)):
        return None
    dtypes = enumerate(each.dtype for each in producer.op.scalars)
    scalars = {scalar(n, dtype): scalar(len(consumer.op.scalars) + n, dtype) for n, dtype in dtypes}
    (inserted,) = substitute([inner.expr], renumbered(inner_reads) | scalars)
    (expr,) = substitute([outer.expr], renumbered(outer_reads) | {operand(at, tensors[made].dtype): inserted})
    names = ["astype" if node.op == "cast" else node.op for node in operations(expr)]
    if len(names) > _MOST_OPERATIONS:
        return None
    op = replace(
        consumer.op,
        label="+".join(names if len(names) <= 4 else [names[0], f"{len(names) - 2} more", names[-1]]),
        reads=tuple(Access.along(axes) for _, axes in reads),
        kernel=Formula(expr, tuple(axes for _, axes in reads)),
        scalars=consumer.op.scalars + producer.op.scalars,
        flops=_FLOPS * len(names),
    )
    return Step(op, tuple(tensor for tensor, _ in reads), consumer.outputs)
