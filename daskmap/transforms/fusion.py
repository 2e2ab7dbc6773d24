"""Merges each elementwise step into the elementwise step or the reduction that alone reads its result.

So a fused step ends at a tensor that is a result of the program, is read by another step, or is broadcast.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import cast

from daskmap.kernels.formula import Formula, operations
from daskmap.program.access import Access, Axes
from daskmap.program.expr import Expr, operand, scalar, substitute
from daskmap.program.op import Primitive
from daskmap.program.program import Step, TensorId, Variable

_MAX_READS = 6
"""The mapper's work grows with the operands of a step."""
_MAX_OPERATIONS = 64
_MAX_TEMPORARIES = 2
"""The most computed tensors of its full size that a fused step reads. A sum of products would hold them all."""
_FLOPS_PER_OPERATION = 4.0
"""One operation takes as long as this many flops of GEMM. A fused step can do far more work than its bytes suggest."""
_MAX_NAMES_IN_A_LABEL = 4

Read = tuple[TensorId, Axes]
"""A tensor that a formula reads, and the index along each of its axes."""
Roots = defaultdict[TensorId, list[TensorId]]
"""For each tensor, a few of the results of other kinds of step from which it follows element by element."""


def fuse(steps: Sequence[Step], tensors: Sequence[Variable], results: Collection[TensorId]) -> list[Step]:
    """Return fewer steps that make the same results.

    It works from the last step back, so that a result with several readers joins them once they are one step.
    """
    kept: dict[int, Step] = {}
    roots = _find_roots(steps, tensors)
    readers: defaultdict[TensorId, set[int]] = defaultdict(set)
    for position, step in reversed(list(enumerate(steps))):
        merged = None
        if _is_elementwise(step) and step.outputs[0] not in results:
            reader, *others = readers[step.outputs[0]]
            if not others:
                merged = _merge(step, kept[reader], tensors, roots)
            if merged:
                position = reader
        kept[position] = merged or step
        for tensor in step.inputs:
            readers[tensor].add(position)
    return [kept[position] for position in sorted(kept)]


def _is_elementwise(step: Step) -> bool:
    return step.op.primitive is Primitive.ELEMENTWISE


def _find_roots(steps: Sequence[Step], tensors: Sequence[Variable]) -> Roots:
    roots: Roots = defaultdict(list)
    for step in steps:
        for output in step.outputs:
            if _is_elementwise(step):
                full_size = (each for each in step.inputs if tensors[each].size == tensors[output].size)
                found = {root for each in full_size for root in roots[each]}
                roots[output] = sorted(found)[-_MAX_TEMPORARIES - 1 :]
            else:
                roots[output] = [output]
    return roots


def _count_temporaries(reads: Sequence[Read], size: int, tensors: Sequence[Variable], roots: Roots) -> int:
    """Return how many computed tensors of this size a step with these reads will hold.

    Operands that follow from the same few tensors will come down to those, once their steps are merged too.
    """
    large = [tensor for tensor, _ in reads if roots[tensor] and tensors[tensor].size == size]
    distinct_roots = {root for tensor in large for root in roots[tensor]}
    return min(len(large), len(distinct_roots))


def _merge(producer: Step, consumer: Step, tensors: Sequence[Variable], roots: Roots) -> Step | None:
    """Return the consumer with the producer's formula in place of its result, or None if they should stay apart."""
    if consumer.op.primitive not in (Primitive.ELEMENTWISE, Primitive.REDUCTION):
        return None
    inner = cast(Formula, producer.op.kernel)
    outer = cast(Formula, consumer.op.kernel)
    (produced,) = producer.outputs
    points = consumer.op.points
    if consumer.inputs.count(produced) > 1 or producer.op.points != points:
        return None  # Each element would be computed several times.

    position = consumer.inputs.index(produced)
    outer_indices = outer.operands[position]
    outer_reads = list(zip(consumer.inputs, outer.operands, strict=True))
    inner_reads = [
        (tensor, tuple(None if index is None else outer_indices[index] for index in axes))
        for tensor, axes in zip(producer.inputs, inner.operands, strict=True)
    ]
    spliced = outer_reads[:position] + inner_reads + outer_reads[position + 1 :]
    reads = list(dict.fromkeys(spliced))
    if len(reads) > _MAX_READS:
        return None
    most_temporaries = max(_MAX_TEMPORARIES, _count_temporaries(outer_reads, points, tensors, roots))
    if _count_temporaries(reads, points, tensors, roots) > most_temporaries:
        return None

    def renumber_operands(old_reads: Sequence[Read]) -> dict[Expr, Expr]:
        replacements = {}
        for number, (tensor, axes) in enumerate(old_reads):
            if tensor != produced:
                dtype = tensors[tensor].dtype
                replacements[operand(number, dtype)] = operand(reads.index((tensor, axes)), dtype)
        return replacements

    inner_leaves = renumber_operands(inner_reads)
    first_scalar = len(consumer.op.scalars)
    for number, value in enumerate(producer.op.scalars):
        inner_leaves[scalar(number, value.dtype)] = scalar(first_scalar + number, value.dtype)
    (inserted,) = substitute([inner.expr], inner_leaves)
    outer_leaves = renumber_operands(outer_reads)
    outer_leaves[operand(position, tensors[produced].dtype)] = inserted
    (expr,) = substitute([outer.expr], outer_leaves)

    names = ["astype" if node.op == "cast" else node.op for node in operations(expr)]
    if len(names) > _MAX_OPERATIONS:
        return None
    kernel = Formula(expr, tuple(axes for _, axes in reads))
    op = replace(
        consumer.op,
        label=_label(names),
        reads=tuple(Access.along(axes) for _, axes in reads),
        kernel=kernel,
        addends=kernel.addends(len(consumer.op.indices)),
        scaled_reads=kernel.scaled_reads(len(consumer.op.indices)),
        counted_flops=len(names),
        scalars=consumer.op.scalars + producer.op.scalars,
        flops=_FLOPS_PER_OPERATION * len(names),
    )
    return Step(op, tuple(tensor for tensor, _ in reads), consumer.outputs)


def _label(names: Sequence[str]) -> str:
    """Return the label of a step that runs these operations, such as "exp+sum" or "subtract+5 more+sum"."""
    if len(names) > _MAX_NAMES_IN_A_LABEL:
        names = [names[0], f"{len(names) - 2} more", names[-1]]
    return "+".join(names)
