"""Keeps the layouts of a persisted sparse input on the workers, each from its first use on."""

from collections.abc import Hashable, Sequence

from daskmap.api.computable import persist_views
from daskmap.api.options import Options, read_options
from daskmap.ops.sparse.product import Table
from daskmap.program.op import Op
from daskmap.program.values import Source, Value, View, result
from daskmap.runtime.select import find_client


class SparseLayoutCache:
    def __init__(self, options: Options) -> None:
        read_options(options)  # Refuses bad options now.
        self._options = options | {"client": options.get("client") or find_client([])}
        self._resident: dict[Hashable, tuple[Table, Value]] = {}
        """By its Table's identity, which is good only while that lives."""

    def __call__(self, op: Op, inputs: Sequence[Value]) -> list[Value]:
        """They are placed as the Op alone would best have them."""
        if (client := self._options["client"]) and client.status != "running":
            return list(inputs)
        tables = [each for each in inputs if isinstance(each, Table)]
        if new := {each.identity: each for each in tables if each.identity not in self._resident}:
            others = (self._found(x) if isinstance(x, Table) else Source(x.shape, x.dtype, None) for x in inputs)
            made = persist_views([*map(View.of, new.values())], [result(op, *others)], None, self._options)
            self._resident |= {key: (new[key], view.value) for key, view in zip(new, made, strict=True)}
        return [self._found(each) if isinstance(each, Table) else each for each in inputs]

    def _found(self, table: Table) -> Value:
        return self._resident.get(table.identity, (table, table))[1]
