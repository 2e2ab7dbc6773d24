"""A contraction, as one Op for each pair of operands along its path."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskmap.kernels.contraction import Contract
from daskmap.ops.elementwise import astype
from daskmap.ops.paths import Path, find_path, other_paths
from daskmap.ops.subscripts import Network, join
from daskmap.program.access import Access
from daskmap.program.expr import FLOAT16, FLOAT32, FLOAT64, is_half, working_dtype
from daskmap.program.op import Combine, DType, Index, Op, Primitive, Role, Write
from daskmap.program.values import PathAlternatives, Value, View, result


@dataclass(frozen=True, slots=True)
class _Operand:
    view: View
    names: tuple[str | None, ...]

    @property
    def indices(self) -> list[str]:
        return list(dict.fromkeys(name for name in self.names if name is not None))


def contract(network: Network, views: Sequence[View], dtype: DType, optimize: Any = True) -> View:
    operands = [
        _Operand(view if np.can_cast(view.dtype, dtype) else astype(view, dtype), names)
        for view, names in zip(views, network.operands, strict=True)
    ]
    path = find_path(network, optimize)
    only, *more = operands
    if not more and Counter(only.names) == Counter(network.output):
        return astype(only.view.select([only.names.index(name) for name in network.output]), dtype)

    default = _along(path or ((0,),), network, operands, dtype)
    if len(operands) < 3 or optimize is not True:
        return default

    def others() -> list[Value]:
        return [_along(other, network, operands, dtype).value for other in other_paths(network)]

    return View.of(PathAlternatives(default.shape, dtype, default.value, others, network))


def _along(path: Path, network: Network, operands: Sequence[_Operand], dtype: DType) -> View:
    extents, pending = dict(network.extents), list(operands)
    wanted = Counter(name for operand in operands for name in operand.indices) + Counter(network.output)

    # An intermediate result could overflow float16. bfloat16 has float32's range, and stays with the tensor cores.
    passed_on = FLOAT32 if dtype == FLOAT16 else dtype

    def step(taken: list[_Operand], last: bool) -> _Operand:
        names = [name for operand in taken for name in operand.indices]
        wanted.subtract(names)
        kept = network.output if last else tuple(name for name in dict.fromkeys(names) if wanted[name])
        wanted.update(kept)
        return _Operand(_pairwise(taken, kept, extents, dtype if last else passed_on), kept)

    for number, positions in enumerate(path, 1):
        taken = [pending[position] for position in sorted(positions)]
        pending = [operand for position, operand in enumerate(pending) if position not in positions]
        while len(taken) > 2:
            taken[:2] = [step(taken[:2], last=False)]
        pending.append(step(taken, last=number == len(path)))
    return pending[0].view


def _pairwise(operands: list[_Operand], output: tuple[str, ...], extents: dict[str, int], dtype: DType) -> View:
    names = list(dict.fromkeys([*output, *(name for operand in operands for name in operand.indices)]))
    reads = tuple(
        operand.view.stored([None if name is None else names.index(name) for name in operand.names])
        for operand in operands
    )
    written, working = tuple(range(len(output))), working_dtype(dtype)
    inputs = ",".join(join([name or "1" for name in operand.names]) for operand in operands)
    dtypes = [operand.view.dtype for operand in operands]
    is_half_precision = dtypes == [dtypes[0]] * 2 and is_half(dtypes[0]) and working == FLOAT32
    op = Op(
        label=f"{inputs}->{join(output)}",
        indices=tuple(Index(n, extents[n], Role.PARALLEL if n in output else Role.REDUCED) for n in names),
        reads=tuple(map(Access.along, reads)),
        writes=(Write(written, dtype),),
        kernel=Contract(reads, written, working),
        combine=Combine("add", (working,)),
        flops=flops_of(FLOAT64 if is_half_precision else working),
        primitive=Primitive.CONTRACTION,
        # BLAS takes any matrix as it lies. A tile of higher rank or another dtype may have to be copied.
        workspace=tuple(
            working.itemsize if len(axes) > 2 or operand.view.dtype != working else 0
            for axes, operand in zip(reads, operands, strict=True)
        ),
        is_half_precision=is_half_precision,
    )
    return result(op, *(operand.view.value for operand in operands))


def flops_of(dtype: DType) -> float:
    """Of one multiply-add, scaled by the speed of GEMM in this dtype. BLAS has none for integers."""
    return {"f": 1.0, "d": 2.0, "F": 4.0, "D": 8.0}.get(dtype.char, 60.0)
