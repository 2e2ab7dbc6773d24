"""A contraction, as one Op for each pair of operands along its path."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskmap.kernels.contraction import Contract
from daskmap.ops.elementwise import astype
from daskmap.ops.paths import Path, find_path, follow_path, other_paths
from daskmap.ops.subscripts import Network, join
from daskmap.program.access import Access, axes_with
from daskmap.program.expr import FLOAT16, FLOAT32, FLOAT64, is_half, working_dtype
from daskmap.program.op import Combine, DType, Index, Op, Primitive, Role, Write
from daskmap.program.values import PathAlternatives, Value, View, result

_MULTIPLY_ADD_FLOPS = {"f": 1.0, "d": 2.0, "F": 4.0, "D": 8.0}
"""The cost in each dtype that BLAS has, by the dtype's character."""
_FLOPS_WITHOUT_BLAS = 60.0


@dataclass(frozen=True, slots=True)
class _Operand:
    """A view, with the name of the index along each axis. An axis that is broadcast has None."""

    view: View
    names: tuple[str | None, ...]

    @property
    def indices(self) -> list[str]:
        """The names of its indices, each once."""
        return list(dict.fromkeys(name for name in self.names if name is not None))


def contract(network: Network, views: Sequence[View], dtype: DType, optimize: Any = True) -> View:
    """Return the contraction of the views in this dtype. `optimize` picks the path, as in `numpy.einsum`."""
    operands = [
        _Operand(view if np.can_cast(view.dtype, dtype) else astype(view, dtype), names)
        for view, names in zip(views, network.operands, strict=True)
    ]
    path = find_path(network, optimize)
    first, *rest = operands
    is_transpose = not rest and Counter(first.names) == Counter(network.output)
    if is_transpose:
        axes = [first.names.index(name) for name in network.output]
        return astype(first.view.select(axes), dtype)

    default = _contract_along(path, network, operands, dtype)
    if len(operands) < 3 or optimize is not True:
        return default

    def others() -> list[Value]:
        return [_contract_along(other, network, operands, dtype).value for other in other_paths(network)]

    converted = tuple(operand.view for operand in operands)
    return View.of(PathAlternatives(default.shape, dtype, default.value, others, network, converted))


def _contract_along(path: Path, network: Network, operands: Sequence[_Operand], dtype: DType) -> View:
    extents = dict(network.extents)
    # An intermediate result could overflow float16. bfloat16 has float32's range, and stays with the tensor cores.
    intermediate_dtype = FLOAT32 if dtype == FLOAT16 else dtype

    def step(taken: list[_Operand], kept: tuple[str, ...], is_last: bool) -> _Operand:
        return _Operand(_contract_pair(taken, kept, extents, dtype if is_last else intermediate_dtype), kept)

    return follow_path(path, operands, network.output, step).view


def _contract_pair(operands: list[_Operand], output: tuple[str, ...], extents: dict[str, int], dtype: DType) -> View:
    """Return the result of the one Op that contracts two operands, or a single one."""
    operand_names = (name for operand in operands for name in operand.indices)
    names = list(dict.fromkeys([*output, *operand_names]))
    roles = [Role.PARALLEL if name in output else Role.REDUCED for name in names]
    reads = tuple(operand.view.value_indices(axes_with(operand.names, names)) for operand in operands)
    written = tuple(range(len(output)))
    working = working_dtype(dtype)
    inputs = ",".join(join([name or "1" for name in operand.names]) for operand in operands)
    dtypes = [operand.view.dtype for operand in operands]
    is_half_precision = dtypes == [dtypes[0]] * 2 and is_half(dtypes[0]) and working == FLOAT32
    op = Op(
        label=f"{inputs}->{join(output)}",
        indices=tuple(Index(name, extents[name], role) for name, role in zip(names, roles, strict=True)),
        reads=tuple(map(Access.along, reads)),
        writes=(Write(written, dtype),),
        kernel=Contract(reads, written, working),
        combine=Combine("add", (working,)),
        flops=flops_of(FLOAT64 if is_half_precision else working),
        counted_flops=counted_flops_of(working) if len(operands) == 2 else 1,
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
    """Return the cost of one multiply-add in this dtype, in flops of a float64 GEMM. BLAS has no GEMM for integers."""
    return _MULTIPLY_ADD_FLOPS.get(dtype.char, _FLOPS_WITHOUT_BLAS)


def counted_flops_of(dtype: DType) -> int:
    """Return the real operations in one multiply-add of this dtype."""
    return 8 if dtype.kind == "c" else 2
