"""Asks a cluster for its workers, and waits for some if it has none."""

import asyncio
import logging
import threading
import time
import weakref
from typing import Any

import dask.config
from dask.utils import parse_timedelta
from distributed import Client

from daskmap.errors import DaskmapError, check_limit
from daskmap.runtime.contact import check_version, survey, surveyed
from daskmap.runtime.devices import Devices, devices_of
from daskmap.runtime.enlistment import Description, enlist
from daskmap.runtime.survey import Survey
from daskmap.runtime.waiting import Interrupted, watched

_PAUSE = 0.1
_ARRIVAL_SECONDS = 1.0
"""The workers of one job arrive about together, so a wait for them ends when none has come for this long."""
_PLANNING_SECONDS = 60
"""For which a worker that was waited for is kept. An adaptive cluster would retire it while the run is planned."""

_log = logging.getLogger("daskmap")


_known: weakref.WeakKeyDictionary[Client, tuple[frozenset[str], Devices]] = weakref.WeakKeyDictionary()


def discover(client: Client) -> Devices:
    """The workers are asked again only when the set of them has changed."""
    while True:
        present = _present(client)
        ids = frozenset(report.id for report in present.workers)
        if (known := _known.get(client)) and known[0] == ids:
            return known[1].updated(present)
        check_limit("devices", len(ids))
        reports = {report.address: report for report in present.workers}
        if descriptions := _descriptions(client, list(reports), ids):
            _known[client] = ids, (devices := devices_of(descriptions, reports))
            return devices


def _present(client: Client) -> Survey:
    while (present := survey(client)).is_restarting:
        time.sleep(_PAUSE)
    return present if present.workers else _awaited(client)


def _awaited(client: Client) -> Survey:
    seconds = parse_timedelta(dask.config.get("daskmap.worker-timeout", "10 minutes"))
    _log.warning("daskmap: the cluster has no workers yet; waiting for up to %g s", seconds)
    demand = client.submit(int, pure=False)  # An adaptive cluster starts workers only for tasks.
    present = Survey((), False)
    until = time.monotonic() + seconds
    try:
        while time.monotonic() < until:
            time.sleep(_PAUSE)
            before, present = present, survey(client)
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


def _descriptions(client: Client, addresses: list[str], ids: frozenset[str]) -> dict[str, Description] | None:
    """None if a worker has left meanwhile."""

    async def all_are_there() -> None:
        if not (await surveyed(client)).has_all(ids):
            raise Interrupted

    async def enlisted() -> Any:
        await asyncio.gather(*(check_version(client, address) for address in addresses))
        return await client.run(enlist, workers=addresses)

    try:
        return watched(client, enlisted, all_are_there)
    except Interrupted:
        return None
    except OSError:
        time.sleep(5 * _PAUSE)  # The scheduler may not have noticed yet.
        if survey(client).has_all(ids):
            raise
        return None
