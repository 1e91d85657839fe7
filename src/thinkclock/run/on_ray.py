"""Jobs on a Ray cluster. Ray places the workers, feeds them, and restarts any that die."""

import asyncio
import logging
import math
import os
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util import ActorPool

from thinkclock.core.errors import InputError, counted
from thinkclock.formats.runs import Record
from thinkclock.models.providers import ModelSpec
from thinkclock.run.executors import InProcess, Job, Store
from thinkclock.run.private_ray import private_ray

RESTARTS = 5


class Worker:
    """It returns a job's records together, so a job that is run again is never stored twice."""

    def __init__(self, spec: ModelSpec, warm_up: Job | None, home: str | None) -> None:
        if home:  # a private Ray starts in another, which holds none of the user's cached models
            os.environ["HOME"] = home
        self._executor = InProcess(spec, warm_up)

    async def run(self, job: Job, concurrency: int) -> list[Record]:
        return [record async for record in self._executor.records(job, concurrency)]


class OnRay:
    """By default there is a worker for each claim of GPUs, or else for each node."""

    def __init__(
        self,
        spec: ModelSpec,
        warm_up: Job | None,
        address: str | None,
        workers: int | None,
        gpus: float,
    ) -> None:
        self._embedded, self._ours = spec.embedded, not ray.is_initialized()
        self._actors: list[Any] = []
        if self._ours:
            _connect(address)
        cluster: Any = ray
        nodes = [node["Resources"] for node in cluster.nodes() if node["Alive"]]
        room = sum(int(node.get("GPU", 0) / gpus) for node in nodes) if gpus else math.inf
        self.workers = workers or int(room if gpus else sum("CPU" in node for node in nodes))
        if not 0 < self.workers <= room:
            self._leave()
            raise InputError(
                f"The cluster has room for {counted(int(min(room, self.workers)), 'worker')}; "
                "lower --workers or --gpus."
            )
        # Ray gives torch as many threads as the CPUs claimed. A server's client needs next to none.
        share = min(node["CPU"] for node in nodes if "CPU" in node) / math.ceil(
            self.workers / len(nodes)
        )
        worker = cluster.remote(
            num_cpus=(int(share) or share) if spec.embedded else min(share, 0.1),
            num_gpus=gpus,
            max_restarts=RESTARTS,
            max_task_retries=RESTARTS,
            scheduling_strategy="SPREAD",
        )(Worker)
        home = str(Path.home()) if self._ours and not address else None
        self._actors = [worker.remote(spec, warm_up, home) for _ in range(self.workers)]

    async def run(self, jobs: Sequence[Job], store: Store, concurrency: int) -> None:
        lanes = list(islice(cycle(self._actors), min(concurrency, len(jobs))))
        # Embedded models each have their own batch, whereas a server sees every lane.
        company = math.ceil(len(lanes) / self.workers) if self._embedded else len(lanes)
        results = ActorPool(lanes).map_unordered(
            lambda actor, job: actor.run.remote(job, company), list(jobs)
        )
        for _ in jobs:
            try:
                records: list[Record] = await asyncio.to_thread(lambda: next(results))
            except RayTaskError as error:
                raise error.cause from None
            except RayError as error:
                raise InputError(
                    f"Ray lost a worker ({error}); run the same command to go on."
                ) from None
            for record in records:
                store(record)

    async def aclose(self) -> None:
        self._leave()

    def _leave(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
        if self._ours:
            ray.shutdown()


def _connect(address: str | None) -> None:
    quiet: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    if address is None:
        with private_ray():
            ray.init("local", include_dashboard=False, **quiet)
        return
    try:
        ray.init(address, **quiet)
    except (ConnectionError, ValueError) as error:
        raise InputError(f"--ray-address: cannot join {address} ({error}).") from None
