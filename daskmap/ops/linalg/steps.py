"""What the steps of the blocked factorisations share: their loops, their reads and their cost."""

import math
from collections.abc import Sequence

from daskmap.ops.contraction import counted_flops_of, flops_of
from daskmap.ops.movement import materialise
from daskmap.program.access import Access
from daskmap.program.op import Combine, DType, MergeFunction, Op, OpKernel, Primitive, Role, Write, make_indices
from daskmap.program.spans import Affine, Span
from daskmap.program.values import Value, View, results


def as_matrix(view: View) -> View:
    """Return the same elements in a view whose value has just its two axes, in either order."""
    return view if len(view.value.shape) == 2 and None not in view.axes else materialise(view)


class StepBuilder:
    """Collects the indices, reads and writes of one Op, whose arithmetic is in one dtype."""

    def __init__(self, label: str, dtype: DType, merge: str | MergeFunction = "add") -> None:
        """Partial results, if an index is reduced, go to `merge`."""
        self._merge = merge
        self._label = label
        self._dtype = dtype
        self._extents: list[int] = []
        self._roles: list[Role] = []
        self._inputs: list[Value] = []
        self._reads: list[Access] = []
        self._writes: list[Write] = []
        self._read_workspace: list[int] = []
        self._write_workspace: list[int] = []

    def index(self, extent: int, role: Role = Role.WHOLE) -> int:
        """Add an index, and return its number."""
        self._extents.append(extent)
        self._roles.append(role)
        return len(self._extents) - 1

    def read(self, view: View, *spans: Span | int, copies: float = 0) -> None:
        """Add an operand, whose tile the kernel gets with the view's axes. It makes so many `copies` of that.

        A span, or an index that runs along it, is given for each axis.
        """
        self._read(materialise(view).value, spans, copies)

    def read_as_stored(self, matrix: View, rows: Span | int, columns: Span | int, copies: float = 0) -> None:
        """Add an operand from `as_matrix`, whose tile the kernel permutes itself."""
        self._read(matrix.value, (rows, columns) if matrix.axes == (0, 1) else (columns, rows), copies)

    def _read(self, value: Value, spans: Sequence[Span | int], copies: float) -> None:
        self._inputs.append(value)
        self._reads.append(Access(tuple(Affine(span) if isinstance(span, int) else span for span in spans)))
        self._read_workspace.append(math.ceil(copies * self._dtype.itemsize))

    def write(self, *indices: int, dtype: DType | None = None, copies: float = 0) -> None:
        """Add a result, beside which the kernel needs so many arrays of its size."""
        self._writes.append(Write(indices, self._dtype if dtype is None else dtype))
        self._write_workspace.append(math.ceil(copies * self._dtype.itemsize))

    def finish(self, kernel: OpKernel, multiply_adds: float = 0, slowdown: float = 1) -> list[View]:
        """Return the results. The kernel's arithmetic takes `slowdown` times as long as it would in a GEMM."""
        per_point = multiply_adds / max(math.prod(self._extents), 1)
        op = Op(
            label=self._label,
            indices=make_indices(self._extents, self._roles),
            reads=tuple(self._reads),
            writes=tuple(self._writes),
            kernel=kernel,
            combine=Combine(self._merge) if Role.REDUCED in self._roles else None,
            flops=per_point * flops_of(self._dtype) * slowdown,
            counted_flops=per_point * counted_flops_of(self._dtype),
            workspace=(*self._read_workspace, *self._write_workspace),
            primitive=Primitive.LINALG,
        )
        return results(op, self._inputs)


def conjugate_copies(dtype: DType) -> int:
    """Return how many copies taking the adjoint of a tile makes."""
    return int(dtype.kind == "c")
