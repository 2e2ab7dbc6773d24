"""A stand-in for CuPy's CSR matrix, and so for cuSPARSE."""

from types import SimpleNamespace

import numpy as np
import scipy.sparse
from cupy import _streams, asarray, empty
from cupy._arrays import _unwrap
from cupy.cuda import _calls


class csr_matrix:
    def __init__(self, arrays, shape):
        assert arrays[0].dtype.char in "fdFD", "Only bool, float32, float64, complex64 and complex128 are supported"
        self.data, self.indices, self.indptr = arrays
        self.shape, self.dtype, self.ndim = shape, self.data.dtype, 2

    @property
    def nnz(self):
        return len(self.data)

    def _on_the_host(self):
        return scipy.sparse.csr_matrix(_unwrap((self.data, self.indices, self.indptr)), shape=self.shape)

    def __matmul__(self, other):
        _calls.append(f"cuSPARSE {self.dtype}")
        out = empty((self.shape[0], other.shape[1]), self.dtype, "F")
        _streams.enqueue(lambda: np.copyto(out._host, self._on_the_host() @ _unwrap(other)))
        return out

    def asformat(self, format):
        _streams.get_current_stream().synchronize()
        made = self._on_the_host().asformat(format)
        return SimpleNamespace(row=asarray(made.row), col=asarray(made.col), data=asarray(made.data))


spmatrix = csr_matrix
