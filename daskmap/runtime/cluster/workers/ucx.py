"""What daskmap needs of UCX beyond Dask's use of it."""

import ctypes
from pathlib import Path
from typing import Any

import psutil

NO_SPIN_ENVIRONMENT = {"UCXPY_PROGRESS_MODE": "thread", "UCXPY_ENABLE_PYTHON_FUTURE": "1"}
"""The environment in which UCXX does not spin on a core while it waits for a message. CPU workers need their cores."""

CUDA_IPC = {"cuda", "cuda_ipc"}
RDMA = {"ib", "rc", "rc_v", "rc_x", "rc_verbs", "rc_mlx5", "dc", "dc_x", "dc_mlx5"}
"""The names that each kind of transport has in UCX_TLS."""

_TRANSPORTS_FIELD = 1 << 3
_MAX_LANES = 64


def modules() -> set[str]:
    """Return the optional transports that the UCX in use was built with, such as `cuda`, `ib` and `rdmacm`."""
    import ucxx  # noqa: F401

    loaded = (Path(each.path) for each in psutil.Process().memory_maps())
    folder = next(path.parent for path in loaded if path.name.startswith("libuct.so")) / "ucx"
    return {path.name.partition(".")[0].removeprefix("libuct_") for path in folder.glob("libuct_*.so*")}


def allows(transports: set[str]) -> bool:
    """Return whether UCX may use any of these transports in this process."""
    import ucxx

    listed = ucxx.get_config()["TLS"]
    names = set(listed.removeprefix("^").split(","))
    if listed.startswith("^"):  # The list names those that are left out.
        return not names & transports
    return bool(names & {"all", *transports})


class _Lane(ctypes.Structure):
    _fields_ = (("transport", ctypes.c_char_p), ("device", ctypes.c_char_p))


class _EndpointAttributes(ctypes.Structure):
    """`ucp_ep_attr_t`, as far as its transports. UCX writes only the fields in the mask."""

    _fields_ = (
        ("field_mask", ctypes.c_uint64),
        ("name_and_addresses", ctypes.c_char * (32 + 2 * 128)),
        ("lanes", ctypes.POINTER(_Lane)),
        ("count", ctypes.c_uint),
        ("lane_size", ctypes.c_size_t),
    )


def lanes_of(comm: Any) -> tuple[str, ...]:
    """Return the transports of a connection, such as `cuda_ipc/cuda` and `rc_mlx5/mlx5_0:1`.

    UCXX has no call for this, so it asks UCX's C library.
    """
    lanes = (_Lane * _MAX_LANES)()
    attributes = _EndpointAttributes(_TRANSPORTS_FIELD, b"", lanes, _MAX_LANES, ctypes.sizeof(_Lane))
    query = ctypes.CDLL("libucp.so.0").ucp_ep_query
    query.restype = ctypes.c_int8
    if status := query(ctypes.c_void_p(comm.ep.ucp_endpoint), ctypes.byref(attributes)):
        raise OSError(f"ucp_ep_query failed with status {status}")
    named = ((lane.transport.decode(), lane.device.decode()) for lane in lanes[: attributes.count])
    # A lane without a device only sets the connection up.
    return tuple(dict.fromkeys(f"{transport}/{device}" for transport, device in named if device))
