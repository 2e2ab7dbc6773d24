"""Asks a cluster for its workers, and waits for some if it has none."""

import asyncio
import logging
import threading
import time
from typing import Any

import dask.config
from dask.utils import parse_timedelta
from distributed import Client

from daskmap.errors import DaskmapError, check_limit
from daskmap.runtime.cluster.rpc import check_version, get_status, get_status_async
from daskmap.runtime.cluster.session import session_of
from daskmap.runtime.cluster.status import ClusterStatus
from daskmap.runtime.cluster.waiting import Interrupted, wait_with_checks
from daskmap.runtime.cluster.workers.devices import Devices, devices_of
from daskmap.runtime.cluster.workers.setup import WorkerInfo, setup_worker

_POLL_SECONDS = 0.1
_SNAPSHOT_SECONDS = 1.0
"""Repeated calls notice a new worker within this time. They notice a lost one when the scheduler stops their run."""
_ARRIVAL_SECONDS = 1.0
"""The workers of one job arrive about together, so a wait for them ends when none has come for this long."""
_PLANNING_SECONDS = 60
"""How long a worker that was waited for is kept. An adaptive cluster would retire it while the run is planned."""

_log = logging.getLogger("daskmap")


def discover(client: Client, reuses_snapshot: bool = False) -> Devices:
    """Return the cluster's workers as devices. With `reuses_snapshot`, a recent answer will do."""
    session = session_of(client)
    if not (reuses_snapshot and session.snapshot and time.monotonic() < session.snapshot_time + _SNAPSHOT_SECONDS):
        session.snapshot = _ask_for_devices(client)
        session.snapshot_time = time.monotonic()
    return session.snapshot


def _ask_for_devices(client: Client) -> Devices:
    """Ask the scheduler for its workers. They are asked about themselves only when the set of them changes."""
    session = session_of(client)
    while True:
        status = _status_with_workers(client)
        ids = frozenset(worker.id for worker in status.workers)
        if known := session.devices.get(ids):
            return known.with_status(status)
        check_limit("devices", len(ids))
        statuses = {worker.address: worker for worker in status.workers}
        if infos := _set_up_workers(client, list(statuses), ids):
            devices = devices_of(infos, statuses)
            session.devices = {ids: devices}
            return devices


def _status_with_workers(client: Client) -> ClusterStatus:
    """Return the cluster's status, once it has workers and no nanny is about to bring one back."""
    status = get_status(client)
    while status.is_restarting:
        time.sleep(_POLL_SECONDS)
        status = get_status(client)
    return status if status.workers else _wait_for_workers(client)


def _wait_for_workers(client: Client) -> ClusterStatus:
    seconds = parse_timedelta(dask.config.get("daskmap.worker-timeout", "10 minutes"))
    _log.warning("daskmap: the cluster has no workers yet; waiting for up to %g s", seconds)
    demand = client.submit(int, pure=False)  # An adaptive cluster starts workers only for tasks.
    status = ClusterStatus(workers=(), is_restarting=False)
    until = time.monotonic() + seconds
    try:
        while time.monotonic() < until:
            time.sleep(_POLL_SECONDS)
            count_before = len(status.workers)
            status = get_status(client)
            if len(status.workers) > count_before:
                until = time.monotonic() + _ARRIVAL_SECONDS
    finally:
        release = threading.Timer(_PLANNING_SECONDS if status.workers else 0, demand.release)
        release.daemon = True
        release.start()
    if not status.workers:
        raise DaskmapError(
            f"no worker joined the cluster in {seconds:g} s. To wait longer, set daskmap.worker-timeout."
        )
    return status


def _set_up_workers(client: Client, addresses: list[str], ids: frozenset[str]) -> dict[str, WorkerInfo] | None:
    """Set the workers up, and return what each reports of itself. Return None if a worker has left meanwhile."""

    async def check_workers() -> None:
        if not (await get_status_async(client)).has_all(ids):
            raise Interrupted

    async def set_up() -> Any:
        await asyncio.gather(*(check_version(client, address) for address in addresses))
        return await client.run(setup_worker, workers=addresses)

    try:
        return wait_with_checks(client, set_up, check_workers)
    except Interrupted:
        return None
    except OSError:
        time.sleep(5 * _POLL_SECONDS)  # The scheduler may not have noticed yet.
        if get_status(client).has_all(ids):
            raise
        return None
