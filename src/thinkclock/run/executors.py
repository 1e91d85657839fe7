"""Where jobs run: the settings that say so, and the executor that hands each job a model."""

import asyncio
import os
import platform
import site
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Protocol, TypeAlias

from thinkclock.core.concurrency import for_each
from thinkclock.core.errors import InputError, check_range, needs_extra, quoted
from thinkclock.core.records import (
    CheckRecord,
    EpisodeRecord,
    PictureRecord,
    TraceRecord,
    TrialRecord,
)
from thinkclock.govern.load import LoopLag
from thinkclock.models.protocol import Model
from thinkclock.models.providers import ModelSpec

JobOutput: TypeAlias = CheckRecord | TraceRecord | TrialRecord | EpisodeRecord | PictureRecord
Store: TypeAlias = Callable[[JobOutput], None]

_BUSY_SHARE = 0.9
"""An event loop that is at work for this share of the time reads its streams late."""
_LEAST_JOB_S = 2.0
"""A shorter job says too little about that."""


class Job(Protocol):
    """A unit of work that carries its own seeds, so that it may run anywhere."""

    def run(self, model: Model) -> AsyncIterator[JobOutput]:
        """Call the model, and give each record as soon as it is known."""
        ...


class Executor(Protocol):
    """Runs jobs on one or more workers, each of which has its own copy of the model."""

    workers: int

    async def run(self, jobs: Sequence[Job], store: Store, concurrency: int) -> None:
        """Run every job, `concurrency` at a time, and call `store` here with each record."""
        ...

    async def aclose(self) -> None:
        """Release the workers and their models."""
        ...


class InProcess:
    """The executor whose one worker is this process.

    Args:
        spec: The model. It is opened only when the first job needs it.
        warm_up: A job to run first, whose records are thrown away.
    """

    workers = 1

    def __init__(self, spec: ModelSpec, warm_up: Job | None = None) -> None:
        self._spec = spec
        self._warm_up = warm_up
        self._model: Model | None = None
        self._opening = asyncio.Lock()
        self._lag = LoopLag()

    async def run(self, jobs: Sequence[Job], store: Store, concurrency: int) -> None:
        concurrency = min(concurrency, len(jobs))

        async def run_one(job: Job) -> None:
            async for record in self.records(job, concurrency):
                store(record)

        await for_each(jobs, run_one, concurrency)

    async def records(self, job: Job, concurrency: int) -> AsyncIterator[JobOutput]:
        """A job's records, each stamped with its host, hardware and concurrency."""
        model = await self._open_model()
        hardware = model.capabilities.hardware or f"{platform.machine()}, {os.cpu_count()} CPUs"
        now = asyncio.get_running_loop().time
        started_s, cpu_before_s = now(), time.thread_time()
        with self._lag.watching():
            async for record in job.run(model):
                # A trial that is cut from a stored trace brings that trace's concurrency.
                record.concurrency = max(concurrency, record.concurrency)
                record.host = platform.node()
                record.hardware = hardware
                elapsed_s = now() - started_s
                is_busy = time.thread_time() - cpu_before_s > _BUSY_SHARE * elapsed_s
                # The embedded engine is meant to use all the CPU that there is.
                if concurrency > 1 and elapsed_s > _LEAST_JOB_S and not self._spec.embedded:
                    record.short_of_cpu = is_busy or self._lag.is_short_of_cpu
                yield record

    async def aclose(self) -> None:
        self._lag.close()
        if self._model is not None:
            await self._model.aclose()

    async def _open_model(self) -> Model:
        """The model, which the first caller opens and warms up."""
        async with self._opening:
            if self._model is None:
                self._model = self._spec.open()
                if self._warm_up is not None:
                    async for _ in self._warm_up.run(self._model):
                        pass
            return self._model


@contextmanager
def private_ray() -> Iterator[None]:
    """Import and start Ray within this block, to keep it on loopback with usage reports off."""
    settings = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, on any system
        "RAY_USAGE_STATS_ENABLED": "0",
        "PYTHONUSERBASE": site.getuserbase(),
        "HOME": _home().name,
    }
    before = {name: os.environ[name] for name in settings.keys() & os.environ.keys()}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)


@cache
def _home() -> TemporaryDirectory[str]:
    """A home folder for Ray, with a file that keeps it from calling cloud metadata addresses.

    Without that file it calls them even when its usage reports are off.
    """
    home = TemporaryDirectory(prefix="thinkclock-ray-")
    Path(home.name, "ray_bootstrap_config.yaml").write_text("{}")
    return home


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Where a run's calls are made, and how many at once.

    Attributes:
        executor: `local` for this process, or `ray`.
        ray_address: A Ray cluster to join. With None, one is started on this machine.
        workers: How many Ray workers to start, if not one for each node or claim of GPUs.
        gpus: The GPUs that each Ray worker claims.
        concurrency: How many jobs run at once, if not the command's default.
    """

    executor: str
    ray_address: str | None
    workers: int | None
    gpus: float
    concurrency: int | None

    def __post_init__(self) -> None:
        check_range("`concurrency`", self.concurrency, 1, 1000)
        check_range("`workers`", self.workers, 1, 1000)
        check_range("`gpus`", self.gpus, 0, 64)
        if self.executor not in ("local", "ray"):
            raise InputError(f"`executor` is {quoted(self.executor)}; use local or ray.")
        if self.executor == "local" and (self.ray_address or self.workers or self.gpus):
            raise InputError(
                '`ray_address`, `workers` and `gpus` are for `executor="ray"`; add it.'
            )

    def open(self, spec: ModelSpec, warm_up: Job | None) -> Executor:
        """An executor whose workers each open the model, and first run `warm_up` on it."""
        if self.executor == "local":
            return InProcess(spec, warm_up)
        # Ray reads some of its settings when it is imported.
        settings = nullcontext() if self.ray_address else private_ray()
        with needs_extra("ray"), settings:
            from thinkclock.run.on_ray import OnRay
        return OnRay(spec, warm_up, self.ray_address, self.workers, self.gpus)
