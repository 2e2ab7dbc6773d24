"""Keeps the layouts of a persisted sparse input on the workers, each from its first use on."""

from collections.abc import Hashable, Sequence

from daskmap.api.computable import persist_views
from daskmap.api.options import Options, read_options
from daskmap.ops.sparse.product import Table
from daskmap.program.op import Op
from daskmap.program.values import Source, Value, View, result
from daskmap.runtime.select import find_client


class SparseLayoutCache:
    """Persists each table of a sparse input when an Op first reads it, and gives later Ops the resident copy."""

    def __init__(self, options: Options) -> None:
        read_options(options)  # Refuses bad options now.
        self._options = options | {"client": options.get("client") or find_client([])}
        self._resident: dict[Hashable, tuple[Table, Value]] = {}
        """The resident copy of each Table, by its identity. That is good only while the Table lives, so it is kept."""

    def __call__(self, op: Op, inputs: Sequence[Value]) -> list[Value]:
        """Return the Op's inputs, with a resident copy in place of each Table."""
        client = self._options["client"]
        if client and client.status != "running":
            return list(inputs)
        tables = [each for each in inputs if isinstance(each, Table)]
        missing = {table.identity: table for table in tables if table.identity not in self._resident}
        if missing:
            self._persist(missing, op, inputs)
        return [self._look_up(each) if isinstance(each, Table) else each for each in inputs]

    def _persist(self, tables: dict[Hashable, Table], op: Op, inputs: Sequence[Value]) -> None:
        """Place the tables as the Op alone would best have them, with symbols for its other inputs."""
        stand_ins = [self._look_up(each) if isinstance(each, Table) else _symbol_for(each) for each in inputs]
        views = [View.of(table) for table in tables.values()]
        use = result(op, *stand_ins)
        persisted = persist_views(views, used_in=[use], checkpoint=None, options=self._options)
        for (identity, table), view in zip(tables.items(), persisted, strict=True):
            self._resident[identity] = (table, view.value)

    def _look_up(self, table: Table) -> Value:
        """Return the resident copy of the table, or the table itself if it has none yet."""
        entry = self._resident.get(table.identity)
        return table if entry is None else entry[1]


def _symbol_for(value: Value) -> Source:
    return Source(value.shape, value.dtype, None)
