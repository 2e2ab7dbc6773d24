"""Connects to a scheduler, or says in time why it cannot."""

import json
import queue
import threading
from collections.abc import Mapping
from pathlib import Path

import dask.config
from distributed import Client, Security
from distributed.comm import get_address_host_port

from daskmap.errors import DaskmapError
from daskmap.runtime.cluster.workers import hardware


def require_ucxx() -> None:
    """Raise `DaskmapError` unless Dask's support for UCXX is installed."""
    if not hardware.is_installed("distributed_ucxx"):
        raise DaskmapError("UCX needs UCXX, the successor of ucx-py. Install daskmap with its extra cuda12 or cuda13.")


def connect(address: str | None, scheduler_file: Path | None, seconds: float, tls: Mapping[str, str]) -> Client | None:
    """Return a client of the scheduler, or None if neither the arguments nor Dask's configuration name one.

    `tls` has arguments of Dask's `Security`.
    """
    if scheduler_file:  # Dask would wait for ever for a file that is missing or damaged.
        try:
            address = str(json.loads(scheduler_file.read_bytes())["address"])
        except (ValueError, KeyError, TypeError):
            raise DaskmapError(f"{scheduler_file} is not a file that `dask scheduler` wrote") from None
    address = address or dask.config.get("scheduler-address", None)
    if not address:
        return None
    if address.startswith("ucx"):
        require_ucxx()
    try:
        get_address_host_port(address)
    except (ValueError, NotImplementedError) as error:
        raise DaskmapError(f"cannot connect to a scheduler at {address}: {error}") from None
    security = Security(**tls)
    if address.startswith("tls") and not security.get_connection_args("client")["ssl_context"]:
        raise DaskmapError("a tls:// scheduler needs --tls-ca-file, --tls-cert and --tls-key, or Dask's TLS settings")
    return _connect_in_time(address, seconds, security)


def _connect_in_time(address: str, seconds: float, security: Security) -> Client:
    outcomes = queue.SimpleQueue[Client | Exception]()

    def attempt() -> None:
        try:
            outcomes.put(Client(address, timeout=seconds, security=security, set_as_default=False))
        except Exception as error:
            outcomes.put(error)

    # Dask's time-out does not cover a port that accepts and then stays silent, as one of another protocol may.
    threading.Thread(target=attempt, daemon=True).start()
    try:
        outcome = outcomes.get(timeout=2 * seconds)
    except queue.Empty:
        outcome = TimeoutError("it does not answer. Is that its protocol?")
    if isinstance(outcome, Exception):
        raise DaskmapError(f"cannot connect to a scheduler at {address}: {outcome}")
    return outcome
