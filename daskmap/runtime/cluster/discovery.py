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

_PAUSE = 0.1
_ARRIVAL_SECONDS = 1.0
"""The workers of one job arrive about together, so a wait for them ends when none has come for this long."""
_PLANNING_SECONDS = 60
"""For which a worker that was waited for is kept. An adaptive cluster would retire it while the run is planned."""

_log = logging.getLogger("daskmap")


def discover(client: Client) -> Devices:
    """Return the cluster's workers as devices. They are asked about themselves only when the set of them changes."""
    session = session_of(client)
    while True:
        present = _present(client)
        ids = frozenset(worker.id for worker in present.workers)
        if known := session.devices.get(ids):
            return known.updated(present)
        check_limit("devices", len(ids))
        statuses = {worker.address: worker for worker in present.workers}
        if infos := _descriptions(client, list(statuses), ids):
            devices = devices_of(infos, statuses)
            session.devices = {ids: devices}
            return devices


def _present(client: Client) -> ClusterStatus:
    while (present := get_status(client)).is_restarting:
        time.sleep(_PAUSE)
    return present if present.workers else _awaited(client)


def _awaited(client: Client) -> ClusterStatus:
    seconds = parse_timedelta(dask.config.get("daskmap.worker-timeout", "10 minutes"))
    _log.warning("daskmap: the cluster has no workers yet; waiting for up to %g s", seconds)
    demand = client.submit(int, pure=False)  # An adaptive cluster starts workers only for tasks.
    present = ClusterStatus((), False)
    until = time.monotonic() + seconds
    try:
        while time.monotonic() < until:
            time.sleep(_PAUSE)
            before, present = present, get_status(client)
            if len(present.workers) > len(before.workers):
                until = time.monotonic() + _ARRIVAL_SECONDS
    finally:
        release = threading.Timer(_PLANNING_SECONDS if present.workers else 0, demand.release)
        release.daemon = True
        release.start()
    if not present.workers:
        raise DaskmapError(
            f"no worker joined the cluster in {seconds:g} s. To wait longer, set daskmap.worker-timeout."
        )
    return present


def _descriptions(client: Client, addresses: list[str], ids: frozenset[str]) -> dict[str, WorkerInfo] | None:
    """None if a worker has left meanwhile."""

    async def all_are_there() -> None:
        if not (await get_status_async(client)).has_all(ids):
            raise Interrupted

    async def enlisted() -> Any:
        await asyncio.gather(*(check_version(client, address) for address in addresses))
        return await client.run(setup_worker, workers=addresses)

    try:
        return wait_with_checks(client, enlisted, all_are_there)
    except Interrupted:
        return None
    except OSError:
        time.sleep(5 * _PAUSE)  # The scheduler may not have noticed yet.
        if get_status(client).has_all(ids):
            raise
        return None
