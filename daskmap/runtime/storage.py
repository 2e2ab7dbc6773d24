"""The arrays in storage that one run writes: its result, and intermediate results that do not fit in memory."""

import asyncio
import contextlib
import uuid
from dataclasses import replace
from pathlib import Path
from typing import Any

from daskmap.errors import DaskmapError
from daskmap.io.files import FileSource
from daskmap.io.stores import LocalTarget, Target, remove
from daskmap.io.uploads import GRACE_SECONDS, stop_uploads
from daskmap.io.window import run_one
from daskmap.program.program import Program, TensorId, Variable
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
                    path = self._scratch() / str(tensor)
                    self._spilled[tensor] = LocalTarget.create(path, variable, compressors=None)
                sources[tensor] = self._spilled[tensor]
        return {tensor: _with_planned_requests(each, program.tensors[tensor]) for tensor, each in sources.items()}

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


def _with_planned_requests(source: Source, variable: Variable) -> Source:
    if isinstance(source, FileSource) and variable.storage and variable.storage.requests > 1:
        return replace(source, requests=variable.storage.requests)
    return source


def stop_uploads_everywhere(client: Any | None, draft_id: str) -> None:
    """Stop a draft's uploads on the client's workers, or else in this process, and wait for those in flight.

    Dask lets a task of a cancelled run go on. Its chunks would outlast the clean-up, or replace those of a retry.
    """
    if client is None:
        run_one(stop_uploads(draft_id))
        return
    from daskmap.runtime.contact import call

    async def ask_workers() -> None:
        async with asyncio.timeout(2 * GRACE_SECONDS):
            await client.run(stop_uploads, draft_id, on_error="ignore")

    # The run's own error already says what has become of a cluster that does not answer.
    with contextlib.suppress(OSError, DaskmapError):
        call(client, ask_workers)


def spills(program: Program) -> bool:
    stored = (tensor for tensor, variable in enumerate(program.tensors) if variable.origin is Origin.STORED)
    return any(tensor not in program.sources and tensor not in program.results for tensor in stored)
