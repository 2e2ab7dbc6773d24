"""The forms that span devices of QR, of the SVD and of Hermitian eigenproblems.

A tall or wide matrix shrinks by a tree of QRs to one that LAPACK takes whole. Any other is factored by panels.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from daskmap.api.creation import zeros
from daskmap.api.linalg.jacobi import eigh_by_jacobi, phases_of, right_vectors
from daskmap.api.linalg.recipes import Form, block_counts, panel_widths
from daskmap.api.numpy.grids import eye
from daskmap.api.numpy.joining import concatenate
from daskmap.api.numpy.products import diagonal
from daskmap.api.tensor import Tensor, view_of
from daskmap.kernels.linalg.whole import Lapack
from daskmap.ops.linalg.elimination import qr_panels
from daskmap.ops.linalg.tsqr import Tree, shorten
from daskmap.ops.linalg.whole import on_whole_matrices
from daskmap.program.box import Shape
from daskmap.program.op import DType
from daskmap.program.values import View

_MAX_BLOCKS = 1 << 18
_MAX_PAIRS = 1 << 12
_MAX_SVD_PANELS = 128
"""An SVD by panels has three QRs."""
_PAIRS_PER_PANEL = 4
_FEW_PANELS = 8


def qr_forms(shape: Shape, mode: str) -> Iterator[Form]:
    rows, columns = shape
    if mode == "r":
        yield from triangle_forms(shape)
        return
    if mode == "reduced":
        yield from _tree_forms(_qr_by_tree, rows, columns)
    yield from (partial(_qr_by_panels, width, mode) for width in panel_widths(min(shape)) or [1])


def triangle_forms(*shapes: Shape) -> Iterator[Form]:
    rows = shapes[0][0]
    columns = sum(shape[1] for shape in shapes)
    if any(_leaf_counts(rows, columns)):
        yield _triangle_by_tree
    yield from (partial(_triangle_by_panels, width) for width in panel_widths(min(rows, columns)))


def svd_forms(shape: Shape, full_matrices: bool = False, compute_uv: bool = True) -> Iterator[Form]:
    longer, shorter = sorted(shape, reverse=True)
    if not compute_uv:
        if any(_leaf_counts(longer, shorter)):
            yield _svdvals_by_tree
        yield from (partial(_svdvals_by_jacobi, pairs) for pairs in _pair_counts(shorter))
        return
    thin = list(_tree_forms(_svd_by_tree, longer, shorter))
    thin += (partial(_svd_by_jacobi, pairs) for pairs in _pair_counts(shorter))
    for form in thin:
        yield partial(_completed, form) if full_matrices else form


def eigh_forms(shape: Shape, UPLO: str) -> list[Form]:
    return [partial(eigh_by_jacobi, pairs, UPLO) for pairs in _pair_counts(shape[0])]


def eigvalsh_forms(shape: Shape, UPLO: str) -> list[Form]:
    return [partial(_first_result, form) for form in eigh_forms(shape, UPLO)]


def _first_result(form: Form, dtype: DType, matrix: Tensor) -> Sequence[Tensor]:
    return form(dtype, matrix)[:1]


def _leaf_counts(rows: int, columns: int) -> Iterator[int]:
    return block_counts(min(rows // (2 * columns), _MAX_BLOCKS))


def _pair_counts(side: int) -> Iterator[int]:
    return block_counts(min(side // 4, _MAX_PAIRS))


def _tree_forms(form: Callable[..., Sequence[Tensor]], rows: int, columns: int) -> Iterator[Form]:
    for count in _leaf_counts(rows, columns):
        yield from (partial(form, count, keeps_bases) for keeps_bases in (True, False))


def _whole(name: str, matrix: View, **options: str | bool) -> list[View]:
    return on_whole_matrices(Lapack(name, tuple(options.items())), [matrix])


def _as_tall(matrix: Tensor) -> Tensor:
    return matrix.T if matrix.shape[0] < matrix.shape[1] else matrix


# By a tree


def _qr_by_tree(count: int, keeps_bases: bool, dtype: DType, matrix: Tensor) -> list[Tensor]:
    tree = Tree(view_of(matrix), count, dtype, keeps_bases)
    basis, triangle = _whole("qr", tree.short, mode="reduced")
    return [Tensor(tree.expand(basis)), Tensor(triangle)]


def _triangle_by_tree(dtype: DType, *matrices: Tensor) -> list[Tensor]:
    return list(map(Tensor, _whole("qr", shorten(list(map(view_of, matrices)), dtype), mode="r")))


def _svd_by_tree(count: int, keeps_bases: bool, dtype: DType, matrix: Tensor) -> list[Tensor]:
    tree = Tree(view_of(_as_tall(matrix)), count, dtype, keeps_bases)
    if matrix.shape[0] > matrix.shape[1]:
        left, values, right = _whole("svd", tree.short, full_matrices=False)
        return [Tensor(tree.expand(left)), Tensor(values), Tensor(right)]
    left, values, right = _whole("svd", tree.short.select([1, 0]), full_matrices=False)
    return [Tensor(left), Tensor(values), Tensor(tree.expand(right.select([1, 0]), is_transposed=True)).T]


def _svdvals_by_tree(dtype: DType, matrix: Tensor) -> list[Tensor]:
    return list(map(Tensor, _whole("svd", shorten([view_of(_as_tall(matrix))], dtype), compute_uv=False)))


# By panels


class _Householder:
    """The QR factorisation of a matrix by panels of some width."""

    def __init__(self, matrix: Tensor, width: int) -> None:
        self._matrix = matrix
        self._panels = list(qr_panels(view_of(matrix), width))

    def basis(self, columns: range) -> Tensor:
        """Return these columns of the square Q."""

        def identity(start: int, stop: int) -> View:
            return view_of(eye(stop - start, len(columns), start - columns.start, self._matrix.dtype))

        rows = len(self._matrix)
        stop = min(self._matrix.shape)
        below = [identity(stop, rows)] if stop < rows else []
        for panel, _ in reversed(self._panels):
            start = stop - panel.triangle.shape[0]
            below = [panel.undo([identity(start, stop), *below])]
            stop = start
        return Tensor(below[0])

    def triangle(self, rows: int) -> Tensor:
        """Return R, with so many rows."""
        triangle = zeros((rows, self._matrix.shape[1]), self._matrix.dtype)
        start = 0
        for panel, right in self._panels:
            stop = start + panel.triangle.shape[0]
            triangle[start:stop, start:stop] = Tensor(panel.triangle)
            if right:
                triangle[start:stop, stop:] = Tensor(right)
            start = stop
        return triangle

    def diagonal(self) -> Tensor:
        """Return the diagonal of R."""
        return concatenate([diagonal(Tensor(panel.triangle)) for panel, _ in self._panels])


def _qr_by_panels(width: int, mode: str, dtype: DType, matrix: Tensor) -> list[Tensor]:
    factors = _Householder(matrix.astype(dtype), width)
    inner = len(matrix) if mode == "complete" else min(matrix.shape)
    return [factors.basis(range(inner)), factors.triangle(inner)]


def _triangle_by_panels(width: int, dtype: DType, *matrices: Tensor) -> list[Tensor]:
    matrix = concatenate(matrices, axis=1, dtype=dtype) if len(matrices) > 1 else matrices[0].astype(dtype)
    return [_Householder(matrix, width).triangle(min(matrix.shape))]


def _width_beside(pairs: int, side: int) -> int:
    """Return the width of the panels that go with a Jacobi method of so many pairs."""
    panels = min(pairs, max(pairs // _PAIRS_PER_PANEL, _FEW_PANELS), _MAX_SVD_PANELS)
    return -(-side // panels)


def _svdvals_by_jacobi(pairs: int, dtype: DType, matrix: Tensor) -> list[Tensor]:
    tall = _as_tall(matrix.astype(dtype))
    side = tall.shape[1]
    values, _ = right_vectors(_Householder(tall, _width_beside(pairs, side)).triangle(side), pairs)
    return [values]


def _svd_by_jacobi(pairs: int, dtype: DType, matrix: Tensor) -> list[Tensor]:
    """Find the right vectors from the rows of R, and the left ones from their images.

    The vectors of small singular values come out far from orthogonal. A QR mends each set, and since they are in
    descending order, it changes the product of the factors only by rounding.
    """
    tall = _as_tall(matrix.astype(dtype))
    side = tall.shape[1]
    width = _width_beside(pairs, side)
    values, rough = right_vectors(_Householder(tall, width).triangle(side), pairs)
    right = _Householder(rough.T, width).basis(range(side)).conj()
    # Two runs may round differently, and should still give factors that go together.
    right = right * phases_of(right.mean(axis=0) + right[0]).conj()
    images = _Householder(tall @ right, width)
    left = images.basis(range(side)) * phases_of(images.diagonal())
    if matrix.shape[0] < matrix.shape[1]:
        return [right.conj(), values, left.T]
    return [left, values, right.conj().T]


def _completed(form: Form, dtype: DType, matrix: Tensor) -> list[Tensor]:
    """Return the factors of a thin SVD, with the longer vectors made a square."""
    left, values, right = form(dtype, matrix)

    def square(basis: Tensor) -> Tensor:
        rows, columns = basis.shape
        if rows == columns:
            return basis
        complement = _Householder(basis, -(-columns // _FEW_PANELS)).basis(range(columns, rows))
        return concatenate([basis, complement], axis=1)

    return [square(left), values, square(right.T).T]
