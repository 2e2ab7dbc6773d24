"""Sparse tensor times dense matrix, as a step of a program."""

from numpy.lib.array_utils import normalize_axis_index

from daskmap.api.sparse.tensor import SparseTensor, axis_names, common_dtype, product, sparse_of
from daskmap.api.tensor import Tensor, TensorLike, view_of
from daskmap.kernels.arrays import is_sparse
from daskmap.kernels.sparse.choice import method_named
from daskmap.ops.contraction import contract
from daskmap.ops.sparse.entries import Sparse
from daskmap.ops.subscripts import resolve
from daskmap.program.box import Shape


def ttm(t: TensorLike, u: TensorLike, mode: int, *, method: str | None = None) -> Tensor:
    """`t` times the matrix `u`, of shape `(t.shape[mode], rank)`, along that axis, which becomes dense.

    `method` is "hierarchical", "unfolded" or "coordinate". By default a decision tree picks one.
    """
    tensor = sparse_of(t) if is_sparse(t) else view_of(t)
    factor = view_of(u)
    kernel = method_named(method)
    mode = normalize_axis_index(mode, len(tensor.shape), "mode")
    check_factor(factor.shape, tensor.shape, mode)
    # In a plan, a dense axis has a capital letter.
    letters, sparse_axes = axis_names(len(tensor.shape)), tensor.sparse_axes if isinstance(tensor, Sparse) else ()
    names = tuple(name if axis in (*sparse_axes, mode) else name.upper() for axis, name in enumerate(letters))
    output = (*names[:mode], rank := names[mode].upper(), *names[mode + 1 :])
    network = resolve([names, (names[mode], rank)], output, [tensor.shape, factor.shape], "ttm")
    if isinstance(tensor, Sparse):
        return SparseTensor(product(network, [tensor, factor], common_dtype([tensor, factor]), kernel))
    return Tensor(contract(network, [tensor, factor], common_dtype([tensor, factor])))


def check_factor(shape: Shape, of_tensor: Shape, mode: int) -> None:
    if len(shape) != 2 or shape[0] != of_tensor[mode]:
        hint = ". Pass its transpose." * (shape[1:] == (of_tensor[mode],))
        wanted = f"({of_tensor[mode]}, rank)"
        raise ValueError(f"ttm: along mode {mode} of shape {of_tensor}, u must have shape {wanted}, not {shape}{hint}")
