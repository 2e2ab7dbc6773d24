"""The real Dask-CUDA and CuPy, as far as they go without a GPU."""

import inspect
import json
import re
import sys

import pytest
from paths import ROOT, STAND_INS
from services import MARKS, output_of, python

from daskmap.kernels.arrays import gpu_count

pytestmark = [*MARKS, pytest.mark.skipif(gpu_count() > 0, reason="`make gpu-check` is for GPUs")]

SHARING = """
import arrays, places, daskmap as dm
from daskmap.runtime.cluster.admin import launch

launch._usable_gpus = lambda: 2
with dm.local_cluster(2, 2, CUDA_VISIBLE_DEVICES="0,1", device_memory_limit=None) as client:
    a = arrays.sample((90, 80))
    assert places.Place(client=client).check(dm.matmul(a, a.T), a @ a.T).inter_node_bytes
    sharers = client.run(lambda dask_worker: dask_worker.plugins["daskmap-pool"].sharers)
    print(type(client.cluster).__name__, set(sharers.values()), client.cluster.rmm_allocator_external_lib_list)
    print(sorted(client.run(lambda: __import__("os").environ["CUDA_VISIBLE_DEVICES"]).values()))
"""


def test_local_cluster_starts_dask_cuda_with_two_workers_on_each_gpu():
    printed = python(SHARING, env={"PYTHONPATH": str(ROOT / "tests")})
    assert "LocalCUDACluster {2} ['cupy']\n['0,1', '0,1', '1,0', '1,0']" in printed
    assert "4 Dask-CUDA workers cannot use a GPU" in printed


def test_every_name_that_the_gpu_path_takes_from_its_libraries_is_real():
    import cupy
    import pynvml
    from cuda.core import Device
    from rmm.allocators.cupy import rmm_cupy_allocator

    from daskmap.kernels.contraction import cutensor

    assert cutensor.is_installed()
    from cupy_backends.cuda.libs import cutensor as library

    source = "".join(path.read_text() for path in (ROOT / "daskmap").rglob("*.py"))
    # `cublas.matmul` is daskmap's own.
    owners = {r"cublas(?!\.matmul)": cupy.cuda.cublas, "runtime": cupy.cuda.runtime}
    owners |= {
        "pynvml": pynvml,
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
    assert hasattr(Device, "uuid") and hasattr(Device, "name")


def test_the_stand_in_lists_the_real_wheels_names_dtypes_and_constants():
    listed = python((STAND_INS / "list_cupy.py").read_text())
    assert json.loads(listed) == json.loads((STAND_INS / "cupy" / "names.json").read_text())


def test_the_stand_in_for_cublas_has_the_real_parameters():
    import cupy

    printed = python(
        "import cupy, inspect; print(inspect.signature(cupy.cuda._gemm))", env={"PYTHONPATH": str(STAND_INS)}
    )
    real = re.findall(r"(\w+)[,)]", cupy.cuda.cublas.gemmStridedBatchedEx.__doc__)
    assert printed.strip().endswith(f"({', '.join(real)})")


def test_dasks_serialisers_name_bfloat16():
    """No GPU is needed to describe an array in memory that is not one's, unless the description names a stream."""
    code = """
import cupy, ml_dtypes, numpy as np
from distributed.protocol import cuda_serialize
from daskmap.runtime.cluster.serialize import keep_bfloat16_in_messages

keep_bfloat16_in_messages()
memory = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(4096, 64, None, 0), 0)
for dtype in (ml_dtypes.bfloat16, np.float16):
    header, _ = cuda_serialize(cupy.ndarray(4, dtype, memory))
    print(np.dtype(header["typestr"]), end=" ")
"""
    assert "bfloat16 float16" in python(code, env={"CUPY_CUDA_ARRAY_INTERFACE_EXPORT_VERSION": "2"})


@pytest.mark.parametrize(("listed", "expected"), [("tcp,self", "False"), ("all", "True"), ("^cuda_ipc,ib", "False")])
def test_ucx_says_whether_it_may_copy_between_gpus(listed, expected):
    code = "from daskmap.runtime.cluster.workers import ucx; print('allows', ucx.allows(ucx.CUDA_IPC))"
    assert f"allows {expected}" in python(code, env={"UCX_TLS": listed})


def test_the_gpu_check_refuses_a_host_without_a_gpu():
    assert "There is no GPU" in output_of(sys.executable, ROOT / "benchmarks" / "gpu_check.py", check=False)
