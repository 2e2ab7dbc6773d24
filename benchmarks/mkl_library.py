"""Intel's MKL as a peer, through ctypes."""

import contextlib
import ctypes
import importlib.metadata

from threadpoolctl import threadpool_limits

ROW_MAJOR = 101


def load_mkl():
    (library,) = (file for file in importlib.metadata.files("mkl") if file.name.startswith("libmkl_rt.so"))
    return ctypes.CDLL(str(library.locate()))


@contextlib.contextmanager
def on_threads(mkl, count):
    """MKL, NumPy and daskmap all get that many."""
    with threadpool_limits(count):
        mkl.MKL_Set_Num_Threads(count)
        yield
