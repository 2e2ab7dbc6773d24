"""The real Dask-CUDA and CuPy, as far as they go without a GPU."""

import inspect
import re
import sys

import pytest
from paths import ROOT, STAND_INS
from services import MARKS, output_of, python

from daskmap.kernels.arrays import gpu_count

pytestmark = [*MARKS, pytest.mark.skipif(gpu_count() > 0, reason="`make gpu-check` is for GPUs")]

SHARING = """
import arrays, places, daskmap as dm
from daskmap.runtime import launch

launch._usable_gpus = lambda: 2
with dm.local_cluster(2, 2, CUDA_VISIBLE_DEVICES="0,1", device_memory_limit=None) as client:
    a = arrays.sample((90, 80))
    assert places.Place(client=client).check(dm.matmul(a, a.T), a @ a.T).inter_node_bytes
    print(type(client.cluster).__name__, client.cluster.rmm_pool_size, client.cluster.rmm_allocator_external_lib_list)
    print(sorted(client.run(lambda: __import__("os").environ["CUDA_VISIBLE_DEVICES"]).values()))
"""


def test_local_cluster_starts_dask_cuda_with_two_workers_on_each_gpu():
    printed = python(SHARING, env={"PYTHONPATH": str(ROOT / "tests")})
    assert "LocalCUDACluster 0.4 ['cupy']\n['0,1', '0,1', '1,0', '1,0']" in printed
    assert "4 Dask-CUDA workers cannot use a GPU" in printed


def test_every_name_that_the_gpu_path_takes_from_its_libraries_is_real():
    import cupy
    from cuda.core import Device
    from rmm.allocators.cupy import rmm_cupy_allocator

    from daskmap.kernels.contraction import cutensor

    assert cutensor.is_installed()
    from cupy_backends.cuda.libs import cutensor as library

    source = "".join(path.read_text() for path in (ROOT / "daskmap").rglob("*.py"))
    owners = {"cublas": cupy.cuda.cublas, "runtime": cupy.cuda.runtime, r"Device\(0\)": Device}
    owners |= {
        r"(?:cupy|\))\.cuda": cupy.cuda,
        "xp": cupy,
        r"namespace\(gpu(?:=True)?\)": cupy,
        r"\.mr": sys.modules["rmm"].mr,
    }
    uses = [(pattern, owner, source) for pattern, owner in owners.items()]
    for pattern, owner, text in [*uses, ("library", library, inspect.getsource(cutensor))]:
        names = set(re.findall(rf"(?<!daskmap\.)(?<!cuda_){pattern}\.(\w+)", text))
        assert names
        assert [name for name in names if not hasattr(owner, name)] == []
    assert callable(rmm_cupy_allocator)


def test_the_stand_in_for_cublas_has_the_real_constants_and_parameters():
    import cupy

    code = (
        "import cupy, inspect; print(vars(cupy.cuda.cublas) | vars(cupy.cuda.runtime), inspect.signature(cupy._gemm))"
    )
    printed = python(code, env={"PYTHONPATH": str(STAND_INS)})
    for name, value in re.findall(r"'(CU[A-Z_0-9]+)': (\d+)", printed):
        assert getattr(cupy.cuda.cublas if "BLAS" in name else cupy.cuda.runtime, name) == int(value)
    real = re.findall(r"(\w+)[,)]", cupy.cuda.cublas.gemmStridedBatchedEx.__doc__)
    assert printed.strip().endswith(f"({', '.join(real)})")


def test_the_gpu_check_refuses_a_host_without_a_gpu():
    assert "There is no GPU" in output_of(sys.executable, ROOT / "benchmarks" / "gpu_check.py", check=False)
