"""What this process knows of each client's cluster."""

import weakref
from dataclasses import dataclass, field
from typing import Any

from distributed import Client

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
    reported_losses: set[str] = field(default_factory=set)
    """The ids of the lost workers that the user has been warned of."""


_sessions: weakref.WeakKeyDictionary[Client, ClusterSession] = weakref.WeakKeyDictionary()


def session_of(client: Client) -> ClusterSession:
    """Return the client's session, which is made at the first call."""
    return _sessions.setdefault(client, ClusterSession())
