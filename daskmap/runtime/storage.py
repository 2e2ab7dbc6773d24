"""The arrays in storage that one run writes: its results, and intermediate results that do not fit in memory."""

import uuid
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from daskmap.io.files import FileSource
from daskmap.io.zarr.targets import LocalTarget, Target, remove_directory
from daskmap.program.program import Program, TensorId, Variable
from daskmap.program.values import Origin, Source
from daskmap.runtime.backend import RunOptions


class Stores:
    """Makes each array when it is first needed, and keeps it for later attempts of the run."""

    def __init__(self, options: RunOptions) -> None:
        self.outputs: list[Target] = []
        """The array for each result, from the first attempt on."""
        self._options = options
        self._directory: Path | None = None
        self._spilled: dict[TensorId, Target] = {}

    def add_to(self, inputs: Mapping[TensorId, Source], program: Program) -> dict[TensorId, Source]:
        """Return a source for every tensor that a task loads or stores: the inputs, and the arrays that it writes."""
        if self._options.make_targets and not self.outputs:
            makers = zip(self._options.make_targets, program.results, strict=True)
            self.outputs = [make_target(program.tensors[tensor]) for make_target, tensor in makers]
        sources = dict(inputs)
        sources.update(zip(program.results, self.outputs, strict=False))
        for tensor, variable in enumerate(program.tensors):
            if variable.origin is not Origin.STORED or tensor in sources:
                continue
            if tensor not in self._spilled:
                path = self._scratch() / str(tensor)
                self._spilled[tensor] = LocalTarget.create(path, variable, compressors=None)
            sources[tensor] = self._spilled[tensor]
        return {tensor: _with_planned_requests(each, program.tensors[tensor]) for tensor, each in sources.items()}

    def clear(self) -> None:
        """Delete the intermediate results."""
        if self._directory:
            remove_directory(self._directory)
        self._directory = None
        self._spilled = {}

    def _scratch(self) -> Path:
        if not self._directory:
            assert self._options.scratch
            self._directory = self._options.scratch / f".daskmap-scratch-{uuid.uuid4().hex[:12]}"
            self._directory.mkdir(parents=True)
        return self._directory


def _with_planned_requests(source: Source, variable: Variable) -> Source:
    """Return the source with as many remote requests in flight as the plan has memory for."""
    if isinstance(source, FileSource) and variable.storage and variable.storage.requests > 1:
        return replace(source, requests=variable.storage.requests)
    return source
