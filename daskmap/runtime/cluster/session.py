"""What this process knows of each client's cluster."""

import weakref
from dataclasses import dataclass, field
from typing import Any

from distributed import Client

from daskmap.runtime.cluster import dask_internals
from daskmap.runtime.cluster.workers.devices import Devices


@dataclass
class ClusterSession:
    """The state that is kept for one client, for as long as that client lasts.

    It must not refer to the client, which would then never be freed.
    """

    plugin_connection: Any = None
    """The connection over which the scheduler plugin was registered. A new one may be to a new scheduler."""
    devices: dict[frozenset[str], Devices] = field(default_factory=dict)
    """The devices that were last found, under the ids of all the workers that were there."""
    snapshot: Devices | None = None
    """The same, with the status that the workers had when the scheduler was last asked."""
    snapshot_time: float = 0.0
    reported_losses: set[str] = field(default_factory=set)
    """The ids of the lost workers that the user has been warned of."""


_sessions: weakref.WeakKeyDictionary[Client, ClusterSession] = weakref.WeakKeyDictionary()


def session_of(client: Client) -> ClusterSession:
    """Return the client's session, which is made at the first call."""
    if client not in _sessions:
        dask_internals.check_client(client)
    return _sessions.setdefault(client, ClusterSession())
