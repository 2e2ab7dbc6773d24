"""The arrays in storage that one run writes: its result, and intermediate results that do not fit in memory."""

import uuid
from pathlib import Path

from daskmap.io.stores import Target, remove
from daskmap.program.program import Program, TensorId
from daskmap.program.values import Origin, Source
from daskmap.runtime.backend import Delivery


class Stores:
    def __init__(self, delivery: Delivery) -> None:
        self.output: Target | None = None
        self._delivery = delivery
        self._directory: Path | None = None
        self._spilled: dict[TensorId, Target] = {}

    def sources(self, program: Program) -> dict[TensorId, Source]:
        """For every tensor that a task loads or stores."""
        sources = dict(program.sources)
        for tensor, variable in enumerate(program.tensors):
            if variable.origin is not Origin.STORED or tensor in sources:
                continue
            if self._delivery.target and tensor in program.results:
                sources[tensor] = self.output = self.output or self._delivery.target(variable)
            else:
                if tensor not in self._spilled:
                    self._spilled[tensor] = Target.at(self._scratch() / str(tensor), variable, compressors=None)
                sources[tensor] = self._spilled[tensor]
        return sources

    def clear(self) -> None:
        """Deletes the intermediate results."""
        if self._directory:
            remove(self._directory)
        self._directory, self._spilled = None, {}

    def _scratch(self) -> Path:
        if not self._directory:
            assert self._delivery.scratch
            self._directory = self._delivery.scratch / f".daskmap-scratch-{uuid.uuid4().hex[:12]}"
            self._directory.mkdir(parents=True)
        return self._directory


def spills(program: Program) -> bool:
    stored = (tensor for tensor, variable in enumerate(program.tensors) if variable.origin is Origin.STORED)
    return any(tensor not in program.sources and tensor not in program.results for tensor in stored)
