"""Where jobs run. An executor hands each job a model, and each record back to the driver."""

import asyncio
import os
import platform
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Protocol, TypeAlias

from thinkclock.formats.runs import Record
from thinkclock.models.protocol import Model
from thinkclock.models.providers import ModelSpec

Store: TypeAlias = Callable[[Record], None]


class Job(Protocol):
    """A unit of work that carries its own seeds, so that it may run anywhere."""

    def run(self, model: Model) -> AsyncIterator[Record]: ...


class Executor(Protocol):
    workers: int

    async def run(self, jobs: Sequence[Job], store: Store, concurrency: int) -> None: ...

    async def aclose(self) -> None: ...


class InProcess:
    """The model is opened when the first job needs it, and then given `warm_up`, untimed."""

    workers = 1

    def __init__(self, spec: ModelSpec, warm_up: Job | None = None) -> None:
        self._spec, self._warm_up = spec, warm_up
        self._model: Model | None = None
        self._opening = asyncio.Lock()

    async def run(self, jobs: Sequence[Job], store: Store, concurrency: int) -> None:
        queue, concurrency = iter(jobs), min(concurrency, len(jobs))

        async def lane() -> None:
            for job in queue:
                async for record in self.records(job, concurrency):
                    store(record)

        try:
            async with asyncio.TaskGroup() as lanes:
                for _ in range(concurrency):
                    lanes.create_task(lane())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def records(self, job: Job, concurrency: int) -> AsyncIterator[Record]:
        """A job's records, with where and in what company they were made."""
        async with self._opening:
            if self._model is None:
                self._model = self._spec.open()
                if self._warm_up:
                    async for _ in self._warm_up.run(self._model):
                        pass
        hardware = self._model.hardware or f"{platform.machine()}, {os.cpu_count()} CPUs"
        async for record in job.run(self._model):
            # A trial that is cut from a stored trace brings that trace's concurrency.
            busiest = max(concurrency, record.get("concurrency", 1))
            yield record | {"concurrency": busiest, "host": platform.node(), "hardware": hardware}

    async def aclose(self) -> None:
        if self._model:
            await self._model.aclose()
