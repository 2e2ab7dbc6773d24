"""What this process can see of its host: CUDA, its GPU, and the links between GPUs."""

import importlib.util
from dataclasses import dataclass, replace
from pathlib import Path

from daskmap.kernels.arrays import gpu_count, namespace
from daskmap.runtime.cluster.workers import ucx

ROOT = Path("/")


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


@dataclass(frozen=True, slots=True)
class Cuda:
    """Versions are CUDA's own: 12040 is 12.4. Without a driver, its version is 0."""

    driver: int
    runtime: int
    gpus: int
    error: str | None = None
    """Why CuPy cannot be imported."""

    @property
    def is_driver_too_old(self) -> bool:
        """A driver runs any runtime of its major version."""
        return 0 < self.driver // 1000 < self.runtime // 1000


def cuda() -> Cuda | None:
    """None without CuPy. That CuPy imports does not show that there is a GPU."""
    if not is_installed("cupy"):
        return None
    try:
        runtime = namespace(gpu=True).cuda.runtime
    except ImportError as error:
        return Cuda(0, 0, 0, " ".join(str(error.__cause__ or error).split()))
    return Cuda(runtime.driverGetVersion(), runtime.runtimeGetVersion(), gpu_count())


@dataclass(frozen=True, slots=True)
class Gpu:
    uuid: str
    """Every Dask-CUDA worker calls its own GPU device 0, so numbers do not tell them apart."""
    name: str
    memory: int


def own_gpu() -> Gpu:
    from cuda.core import Device

    return Gpu(Device(0).uuid, Device(0).name, namespace(gpu=True).cuda.Device().mem_info[1])


@dataclass(frozen=True, slots=True)
class Links:
    has_peers: bool
    """Whether two of the visible GPUs reach each other directly, by NVLink or PCIe."""
    rdma_ports: tuple[str, ...]
    """InfiniBand or RoCE, active, and open to this process."""
    has_verbs: bool
    """Whether there are such ports, and UCX was built to use them."""
    has_rdmacm: bool
    has_nvlink: bool = False
    has_ipc: bool = True
    """Whether UCX may copy from one process's GPU memory to another's."""


def links() -> Links:
    def are_peers(a: int, b: int) -> bool:
        return bool(namespace(gpu=True).cuda.runtime.deviceCanAccessPeer(a, b))

    # A container sees its host's ports under /sys, but may use only those whose devices it was given.
    devices = ROOT / "dev/infiniband"
    states = sorted(ROOT.glob("sys/class/infiniband/*/ports/*/state")) if any(devices.glob("uverbs*")) else []
    ports = tuple(f"{each.parents[2].name}:{each.parent.name}" for each in states if "ACTIVE" in each.read_text())
    has_peers = any(are_peers(a, b) for a in range(gpu_count()) for b in range(a))
    modules = ucx.modules() if ports and is_installed("ucxx") else set()
    has_rdmacm = "rdmacm" in modules and (devices / "rdma_cm").exists()
    return Links(has_peers, ports, "ib" in modules, has_rdmacm, has_peers and _has_nvlink())


def links_open_to_ucx() -> Links:
    """Without those that UCX is set up not to use in this process."""
    found = links()
    return replace(found, has_verbs=found.has_verbs and ucx.allows(ucx.RDMA), has_ipc=ucx.allows(ucx.CUDA_IPC))


def _has_nvlink() -> bool:
    """Whether this process's GPU has an active link."""
    if not is_installed("pynvml"):
        return False
    import pynvml

    try:
        pynvml.nvmlInit()
        return bool(pynvml.nvmlDeviceGetNvLinkState(pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{own_gpu().uuid}"), 0))
    except pynvml.NVMLError:  # A GPU without NVLink does not support the question.
        return False
