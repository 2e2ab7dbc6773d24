"""Sparse tensor times dense matrix, as a step of a program."""

from numpy.lib.array_utils import normalize_axis_index

from daskmap.api.sparse.tensor import SparseTensor, axis_names, common_dtype, product, sparse_of
from daskmap.api.tensor import Tensor, TensorLike, view_of
from daskmap.kernels.arrays import is_sparse
from daskmap.kernels.sparse.choice import parse_method
from daskmap.ops.contraction import contract
from daskmap.ops.sparse.entries import Sparse
from daskmap.ops.subscripts import Network, resolve
from daskmap.program.box import Shape


def ttm(t: TensorLike, u: TensorLike, mode: int, *, method: str | None = None) -> Tensor:
    """Multiply a sparse tensor by a dense matrix along one axis, which becomes dense.

    Time and memory follow the nonzeros, whatever the extents. `daskmap.prepared.Ttm` is the eager form.

    Parameters
    ----------
    t : Tensor or array_like
        The tensor. A dense one is taken too, and gives a dense result.
    u : Tensor or array_like, shape (t.shape[mode], rank)
        The matrix.
    mode : int
        The axis of `t` to sum over.
    method : {"hierarchical", "unfolded", "coordinate"}, optional
        The kernel. By default one is picked from the sizes and the lengths of the fibres.

    Returns
    -------
    Tensor
        It has the shape of `t`, with `rank` along the mode. It is semi-sparse, with a dense row for each fibre that is
        not empty. It can be multiplied again, and computes to a `SparseArray`.

    Examples
    --------
    >>> import scipy.sparse
    >>> t = scipy.sparse.coo_array(([1.0, 2.0], ([0, 999], [5, 7], [0, 1])), shape=(1000, 1000, 2))
    >>> y = dm.ttm(t, [[1, 2, 3], [10, 20, 30]], mode=2)
    >>> y
    <daskmap.Tensor shape=(1000, 1000, 3) dtype=float64, sparse along (0, 1)>
    >>> y.compute().data
    array([[ 1.,  2.,  3.],
           [20., 40., 60.]])
    """
    tensor = sparse_of(t) if is_sparse(t) else view_of(t)
    factor = view_of(u)
    kernel = parse_method(method)
    mode = normalize_axis_index(mode, len(tensor.shape), "mode")
    check_factor(factor.shape, tensor.shape, mode)
    sparse_axes = tensor.sparse_axes if isinstance(tensor, Sparse) else ()
    network = _ttm_network(tensor.shape, sparse_axes, factor.shape, mode)
    dtype = common_dtype([tensor, factor])
    if isinstance(tensor, Sparse):
        return SparseTensor(product(network, [tensor, factor], dtype, kernel))
    return Tensor(contract(network, [tensor, factor], dtype))


def _ttm_network(tensor_shape: Shape, sparse_axes: tuple[int, ...], factor_shape: Shape, mode: int) -> Network:
    """Return the einsum of the product, such as "ijk,kK->ijK". In a plan, a dense axis has a capital letter."""
    letters = axis_names(len(tensor_shape))
    lower_case_axes = (*sparse_axes, mode)
    names = tuple(name if axis in lower_case_axes else name.upper() for axis, name in enumerate(letters))
    rank_name = names[mode].upper()
    factor_names = (names[mode], rank_name)
    output = (*names[:mode], rank_name, *names[mode + 1 :])
    return resolve([names, factor_names], output, [tensor_shape, factor_shape], "ttm")


def check_factor(shape: Shape, tensor_shape: Shape, mode: int) -> None:
    """Raise unless this is the shape of a matrix with a row for each coordinate of the tensor along the mode."""
    rows = tensor_shape[mode]
    if len(shape) != 2 or shape[0] != rows:
        hint = ". Pass its transpose." if shape[1:] == (rows,) else ""
        raise ValueError(
            f"ttm: along mode {mode} of shape {tensor_shape}, u must have shape ({rows}, rank), not {shape}{hint}"
        )
