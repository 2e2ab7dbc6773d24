"""All that the cluster backend uses of `distributed` beyond its documentation. Look here first when Dask changes.

These are calls that Dask's own extensions make. `check_client`, `check_scheduler` and `check_worker` run when daskmap
first meets each, so that a Dask that lacks one is refused before any work starts.
"""

import contextlib
import inspect
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import dask
import distributed
from dask.typing import Key
from distributed import Client, Future, Scheduler, Worker, WorkerPlugin, utils_comm
from distributed.comm import Comm, connect

from daskmap.errors import DaskmapError
from daskmap.runtime.cluster.keys import PREFIX

_SPAN = "daskmap"
_PLAIN_GRAPH = {"type": "low-level-graph"}
"""What a span records of each graph that `Client.get` submits."""

_Needs = Mapping[str, Sequence[str]]
"""The attributes that an object must have. For a method, the parameters that daskmap passes by name."""
_CLIENT: _Needs = {"_send_to_scheduler": (), "rpc": (), "scheduler_comm": (), "direct_to_workers": ()}
_SCHEDULER: _Needs = {
    "handlers": (),
    "stream_handlers": (),
    "computations": (),
    "update_data": ("who_has", "nbytes", "client"),
    "add_keys": ("worker", "keys"),
    "client_releases_keys": ("keys", "client"),
    "client_send": ("client", "msg"),
    "broadcast": ("msg", "workers", "on_error"),
}
_WORKER: _Needs = {
    "handlers": (),
    "connection_args": (),
    "rpc": (),
    "plugin_add": ("plugin", "catch_errors"),
    "update_data": ("data",),
    "batched_send": ("msg",),
}
_UTILS: _Needs = {"gather_from_workers": ("who_has", "rpc")}


def check_client(client: Client) -> None:
    _check(client, _CLIENT, "the client")


def check_scheduler(scheduler: Scheduler) -> None:
    _check(scheduler, _SCHEDULER, "the scheduler")


def check_worker(worker: Worker) -> None:
    _check(worker, _WORKER, f"worker {worker.address}")
    _check(utils_comm, _UTILS, f"worker {worker.address}")


def _check(subject: object, needs: _Needs, place: str) -> None:
    for name, parameters in needs.items():
        is_there = hasattr(subject, name)
        if is_there and parameters:
            is_there = set(parameters) <= inspect.signature(getattr(subject, name)).parameters.keys()
        if not is_there:
            raise DaskmapError(
                f"{place} has distributed {distributed.__version__}, whose `{name}` is missing or has changed. "
                "daskmap needs it. Install a newer daskmap, or an older distributed."
            )


def _op(name: str) -> str:
    return f"daskmap_{name}"


def add_handlers(server: Scheduler | Worker, *methods: Callable[..., Any]) -> None:
    """Let others call these methods by RPC. One whose first parameter is `comm` gets the connection."""
    for method in methods:
        server.handlers[_op(method.__name__)] = method


# On the client


def send_to_scheduler(client: Client, message: str, /, **arguments: Any) -> None:
    """Send a message in order with the client's graphs, from any thread. The scheduler adds `client=`."""
    if client.status == "running":
        client._send_to_scheduler({"op": _op(message), **arguments})


def connection_of(client: Client) -> object:
    """Return an object that is replaced whenever the client connects to a scheduler."""
    return client.scheduler_comm


async def call_scheduler(caller: Client | Worker, method: str, /, **arguments: Any) -> Any:
    return await getattr(caller.scheduler, _op(method))(**arguments)


async def call_worker(client: Client, address: str, method: str, /, **arguments: Any) -> None:
    """Call a worker's handler by the route that `scatter` would take: directly, or through the scheduler."""
    if client.direct_to_workers:
        await getattr(client.rpc(address), _op(method))(**arguments)
    else:
        await client.scheduler.broadcast(msg={"op": _op(method), **arguments}, workers=[address])  # type: ignore[union-attr]


def expect_key(client: Client, key: Key) -> Future[Any]:
    """Return a future for a key that the scheduler does not know yet. It finishes at `publish`."""
    return Future(key, client)


def one_span() -> contextlib.AbstractContextManager[Any]:
    """Put the block's tasks in daskmap's span, unless the user has opened one.

    The scheduler would otherwise open a span whenever it has been idle, and it never forgets one.
    """
    if "span" in dask.get_annotations():
        return contextlib.nullcontext()
    return dask.annotate(span={"name": (_SPAN,), "ids": (_SPAN,)})


# On the scheduler


def add_listeners(scheduler: Scheduler, *methods: Callable[..., None]) -> None:
    """Have these methods take the messages that clients and workers send without waiting for an answer."""
    for method in methods:
        scheduler.stream_handlers[_op(method.__name__)] = method


def publish(scheduler: Scheduler, worker: str, sizes: Mapping[Key, int], client: str) -> None:
    """Make keys that a worker has stored known as a client's data, as `scatter` does. No task stands behind them."""
    scheduler.update_data(who_has={key: [worker] for key in sizes}, nbytes=dict(sizes), client=client)


def discard(scheduler: Scheduler, worker: str, keys: Collection[Key]) -> None:
    """Have a worker free keys that were never published. The scheduler answers so to any key that it does not know."""
    scheduler.add_keys(worker=worker, keys=keys)


def release(scheduler: Scheduler, keys: Collection[Key], client: str) -> None:
    """Release keys in a client's name. Its futures keep their status."""
    if client in scheduler.clients:
        scheduler.client_releases_keys(keys=keys, client=client)


def cancel(scheduler: Scheduler, keys: Collection[Key], client: str) -> None:
    """Release keys in a client's name, and cancel its futures."""
    release(scheduler, keys, client)
    scheduler.client_send(client=client, msg={"op": "cancelled-keys", "keys": list(keys), "reason": "run stopped"})


async def call_workers(scheduler: Scheduler, addresses: Collection[str], method: str, /, **arguments: Any) -> None:
    """Call a handler on each of these workers that can be reached."""
    await scheduler.broadcast(msg={"op": _op(method), **arguments}, workers=addresses, on_error="ignore")


class Departure(NamedTuple):
    """A worker that has left."""

    address: str
    is_expected: bool
    tasks: list[Key]
    """Those that it had been given."""


def departure_in(topic: str, event: Any) -> Departure | None:
    """Return the departure that an event of the scheduler's log tells of. No hook says as much."""
    if topic == "all" and isinstance(event, dict) and event.get("action") == "remove-worker":
        return Departure(event["worker"], event["expected"], list(event["processing-tasks"]))
    return None


def trim_history(scheduler: Scheduler) -> None:
    """Drop the dashboard's records of daskmap's forgotten task groups, of which each run leaves a few for ever."""
    histories = [computation.groups for computation in scheduler.computations]
    histories += [group.dependencies for group in scheduler.task_groups.values()]
    spans = getattr(scheduler.extensions.get("spans"), "spans", {})
    # Published tiles have no annotation, so a run that reads them is recorded in Dask's default span too.
    span_ids = {group.span_id for group in scheduler.task_groups.values() if group.name.startswith(PREFIX)}
    for span in (spans[each] for each in spans.keys() & {_SPAN, *span_ids}):
        histories.append(span.groups)
        if span.metadata:
            graphs = span.metadata["collections"]
            graphs[1:] = [graph for graph in graphs[1:] if graph != _PLAIN_GRAPH]
    for groups in histories:
        ours = [group for group in groups if group.name.startswith(PREFIX)]
        # A span and a computation take their times from their groups, so each keeps its latest.
        for group in sorted(ours, key=lambda group: group.stop)[:-1]:
            if scheduler.task_groups.get(group.name) is not group:
                groups.remove(group)
                group.dependencies.clear()


# On a worker


async def add_plugin(worker: Worker, plugin: WorkerPlugin) -> None:
    """Add a plugin to this worker alone. Registered with the scheduler, it would bar workers that lack daskmap."""
    await worker.plugin_add(plugin=plugin, catch_errors=False)


def report_to_scheduler(worker: Worker, message: str, /, **arguments: Any) -> None:
    """Send a message in order with the worker's own, from its event loop. The scheduler adds `worker=`."""
    worker.batched_send(msg={"op": _op(message), **arguments})


def store(worker: Worker, values: Mapping[Key, Any]) -> dict[Key, int]:
    """Put values among the worker's data, and return their sizes. The scheduler is not told."""
    return worker.update_data(data=dict(values))["nbytes"]


async def fetch(worker: Worker, keys: Sequence[Hashable]) -> dict[Any, Any]:
    """Return the values of those keys that this worker or another has. The worker keeps no copy."""
    values: dict[Any, Any] = {key: worker.data[key] for key in keys if key in worker.data}  # type: ignore[index]
    if elsewhere := [key for key in keys if key not in values]:
        who_has = await worker.scheduler.who_has(keys=elsewhere)
        fetched, *_ = await utils_comm.gather_from_workers(who_has=who_has, rpc=worker.rpc)
        values |= fetched
    return values


async def open_stream(worker: Worker, address: str, method: str, /, is_large: bool, **arguments: Any) -> Comm:
    """Connect to a peer with the worker's own protocol and security, and hand the other end to a handler there."""
    comm = await connect(address, **worker.connection_args)
    comm.allow_offload = is_large  # To decide on that takes as long as to write a small message.
    await comm.write({"op": _op(method), "reply": False, **arguments})
    return comm
