"""Fits Dask's own tidying to pinned runs: it drops the records of past runs, and no piece of a present one."""

from collections.abc import Container, Hashable

from distributed import Scheduler, Worker, WorkerPlugin
from distributed.active_memory_manager import ReduceReplicas, SuggestionGenerator
from distributed.spans import Span

from daskmap.runtime.cluster.keys import PREFIX, run_of

_RECENT_SPANS = 16
_RECENT_GROUPS = 64
_MAX_METRICS = 2048


class Pruner(WorkerPlugin):
    """Makes a worker forget the finished tasks behind daskmap's results, and the timings of past runs.

    It would remember a task while it holds anything made from it, back to the start of a loop.
    """

    name = "daskmap-pruner"

    def __init__(self, worker: Worker) -> None:
        self._tasks, self._metrics = worker.state.tasks, (worker.digests_total, worker.digests_max)
        self._others = 0
        """How many timings are not daskmap's to drop. They must not bring on a search at every task."""

    def transition(self, key: object, start: str, finish: str, **_: object) -> None:
        if finish == "memory" and run_of(key):
            task = self._tasks[key]  # type: ignore[index]
            for parent in task.dependencies:
                parent.dependents.discard(task)
                parent.waiters.discard(task)
            task.dependencies.clear()
            if max(map(len, self._metrics)) > max(2 * self._others, _MAX_METRICS):
                for metrics in self._metrics:
                    _drop_span_metrics(metrics)
                self._others = max(map(len, self._metrics))


def _drop_span_metrics(metrics: dict[Hashable, float]) -> None:
    """Drop the timings that a worker keeps for each span of daskmap's. The scheduler gets them from another record."""
    for name in [name for name in metrics if isinstance(name, tuple) and PREFIX in str(name)]:
        del metrics[name]


class _ReduceOtherReplicas(ReduceReplicas):
    """Dask's policy of dropping replicas, for all keys but those of the runs under way."""

    def __init__(self, runs: Container[object]) -> None:
        self._runs = runs

    def run(self) -> SuggestionGenerator:
        for drop in super().run():
            if run_of(drop.ts.key) not in self._runs:
                yield drop


def protect_replicas(scheduler: Scheduler, runs: Container[object]) -> None:
    """Keep Dask's active memory manager from dropping replicas that belong to these runs.

    It may drop a piece from its sender while a token there still waits on it, and would then fetch it back.
    """
    if manager := scheduler.extensions.get("amm"):
        for policy in [each for each in manager.policies if type(each) is ReduceReplicas]:
            manager.policies.remove(policy)
            manager.add_policy(_ReduceOtherReplicas(runs))


def forget_groups(scheduler: Scheduler) -> None:
    """Drop daskmap's old task groups. While the scheduler stays busy, it would keep every group there has been."""
    spans = scheduler.extensions.get("spans")
    holders = [*scheduler.computations, *(spans.spans_search_by_name["default",][-1:] if spans else ())]
    records = [each.groups for each in holders[-2:]] + [each.dependencies for each in scheduler.task_groups.values()]
    for groups in records:
        if len(groups) > _RECENT_GROUPS:
            ours = (group for group in groups if group.name.startswith(PREFIX))
            for group in [group for group in ours if scheduler.task_groups.get(group.name) is not group]:
                groups.remove(group)
                group.dependencies.clear()


def fold_spans(scheduler: Scheduler) -> None:
    """Merge one of daskmap's spans into an older one. The scheduler opens a new span whenever it has been idle."""
    if not (spans := scheduler.extensions.get("spans")):
        return
    recent = spans.spans_search_by_name["default",][-_RECENT_SPANS:]
    if len(recent) == _RECENT_SPANS and _is_ours(oldest := recent[0]) and _is_ours(span := recent[1]):
        for metric, value in span._cumulative_worker_metrics.items():
            oldest._cumulative_worker_metrics[metric] += value
        spans.spans[span.id] = oldest  # Workers may still report on it.
        for index in (spans.root_spans, spans.spans_search_by_name["default",], spans.spans_search_by_tag["default"]):
            index.remove(span)


def _is_ours(span: Span) -> bool:
    return all(group.name.startswith(PREFIX) for group in span.groups)
