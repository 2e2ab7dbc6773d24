"""What this process can see of its host: CUDA, its GPU, and the links between GPUs."""

import importlib.util
from dataclasses import dataclass, replace
from pathlib import Path

from daskmap.kernels.arrays import gpu_count, namespace
from daskmap.runtime.cluster.workers import ucx

ROOT = Path("/")


def is_installed(module: str) -> bool:
    """Return whether a module can be found, without importing it."""
    return importlib.util.find_spec(module) is not None


@dataclass(frozen=True, slots=True)
class Cuda:
    """The state of CUDA on a host. Versions are in CUDA's form, where 12040 is 12.4, and a missing driver's is 0."""

    driver: int
    runtime: int
    gpus: int
    error: str | None = None
    """Why CuPy cannot be imported."""

    @property
    def is_driver_too_old(self) -> bool:
        """Whether the driver is of an earlier major version than the runtime. Minor versions do not matter."""
        return 0 < self.driver // 1000 < self.runtime // 1000


def cuda() -> Cuda | None:
    """Return the state of CUDA, or None without CuPy. That CuPy imports does not show that there is a GPU."""
    if not is_installed("cupy"):
        return None
    try:
        runtime = namespace(gpu=True).cuda.runtime
    except ImportError as error:
        one_line = " ".join(str(error.__cause__ or error).split())
        return Cuda(driver=0, runtime=0, gpus=0, error=one_line)
    return Cuda(runtime.driverGetVersion(), runtime.runtimeGetVersion(), gpu_count())


@dataclass(frozen=True, slots=True)
class GpuInfo:
    """One GPU, or one MIG slice, with its memory in bytes."""

    uuid: str
    """Every Dask-CUDA worker calls its own GPU device 0, so numbers do not tell them apart."""
    name: str
    memory: int


def current_gpu() -> GpuInfo:
    """Return the GPU that this process uses."""
    from cuda.core import Device

    device = Device(0)
    _, memory = namespace(gpu=True).cuda.Device().mem_info
    return GpuInfo(device.uuid, device.name, memory)


@dataclass(frozen=True, slots=True)
class Links:
    """The fast links that a process has to other GPUs and other hosts."""

    has_peers: bool
    """Whether two of the visible GPUs reach each other directly, by NVLink or PCIe."""
    rdma_ports: tuple[str, ...]
    """The InfiniBand or RoCE ports that are active, and open to this process."""
    has_verbs: bool
    """Whether there are such ports, and UCX was built to use them."""
    has_rdmacm: bool
    has_nvlink: bool = False
    has_ipc: bool = True
    """Whether UCX may copy from one process's GPU memory to another's."""


def links() -> Links:
    """Return the links that this process's hardware and its build of UCX offer."""
    ports = _active_rdma_ports()
    has_peers = _has_peers()
    modules = ucx.modules() if ports and is_installed("ucxx") else set()
    return Links(
        has_peers=has_peers,
        rdma_ports=ports,
        has_verbs="ib" in modules,
        has_rdmacm="rdmacm" in modules and (ROOT / "dev/infiniband/rdma_cm").exists(),
        has_nvlink=has_peers and _has_nvlink(),
    )


def links_open_to_ucx() -> Links:
    """Return the links, without those that UCX is set up not to use in this process."""
    found = links()
    has_verbs = found.has_verbs and ucx.allows(ucx.RDMA)
    return replace(found, has_verbs=has_verbs, has_ipc=ucx.allows(ucx.CUDA_IPC))


def _active_rdma_ports() -> tuple[str, ...]:
    """Return the ports as UCX names them, such as `mlx5_0:1`."""
    # A container sees its host's ports under /sys, but may use only those whose devices it was given.
    if not any((ROOT / "dev/infiniband").glob("uverbs*")):
        return ()
    states = sorted(ROOT.glob("sys/class/infiniband/*/ports/*/state"))
    active = (state.parent for state in states if "ACTIVE" in state.read_text())
    return tuple(f"{port.parents[1].name}:{port.name}" for port in active)


def _has_peers() -> bool:
    pairs = ((a, b) for a in range(gpu_count()) for b in range(a))
    return any(namespace(gpu=True).cuda.runtime.deviceCanAccessPeer(a, b) for a, b in pairs)


def _has_nvlink() -> bool:
    """Return whether this process's GPU has an active link."""
    if not is_installed("pynvml"):
        return False
    import pynvml

    try:
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{current_gpu().uuid}")
        return bool(pynvml.nvmlDeviceGetNvLinkState(handle, 0))
    except pynvml.NVMLError:  # A GPU without NVLink does not support the question.
        return False
