"""Chooses between this process and a cluster. `distributed` is slow to import, so that waits for a cluster's use."""

import sys
from collections.abc import Sequence
from typing import Any

from daskmap.io.remote.uploads import stop_uploads
from daskmap.io.remote.window import run_one
from daskmap.program.values import Source
from daskmap.runtime.backend import Backend
from daskmap.runtime.local import LocalBackend, this_process
from daskmap.topology import Topology


def find_client(sources: Sequence[Source]) -> Any | None:
    """Return the client that holds these sources' tiles; or else the current one; or else None."""
    if "distributed" not in sys.modules:
        return None
    from daskmap.runtime.cluster.backend import likely_client

    return likely_client(sources)


def client_holding(source: Source) -> Any | None:
    """Return the client on whose cluster the source lies, or None if it lies on none."""
    if "distributed" not in sys.modules:
        return None
    from daskmap.runtime.cluster.backend import client_of

    return client_of(source)


def choose_backend(
    client: Any | None, sources: Sequence[Source], simulated: Topology | None, reuses_snapshot: bool = False
) -> Backend:
    """Return the client's cluster, or without a client this process, which can play the devices of any machine.

    With `reuses_snapshot`, the scheduler is not asked for what an earlier call learned, unless that may have changed.
    """
    if client is not None:
        from daskmap.runtime.cluster.backend import ClusterBackend

        return ClusterBackend(client, sources, reuses_snapshot)
    gpu = any(source.is_on_gpu for source in sources)
    return LocalBackend(simulated or this_process(gpu), gpu)


def stop_uploads_everywhere(client: Any | None, draft_id: str) -> None:
    """Stop a draft's uploads on the client's workers, or else in this process, and wait for those in flight.

    Dask lets a task of a cancelled run go on. Its chunks would outlast the clean-up, or replace those of a retry.
    """
    if client is None:
        run_one(stop_uploads(draft_id))
    else:
        from daskmap.runtime.cluster.backend import stop_uploads_on_workers

        stop_uploads_on_workers(client, draft_id)
