"""Jobs on a Ray cluster. Ray places the workers, feeds them, and restarts any that die."""

import asyncio
import logging
import math
import os
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any, TypeAlias

import ray
from ray import cloudpickle
from ray.exceptions import RayError, RayTaskError
from ray.util import ActorPool

from thinkclock.core.errors import InputError, counted
from thinkclock.models.providers import ModelSpec
from thinkclock.run.executors import InProcess, Job, JobOutput, Store, private_ray

RESTARTS = 5
_CLIENT_CPUS = 0.1
"""What a worker claims when it only calls a server."""

Node: TypeAlias = dict[str, float]
"""A machine's resources, by Ray's names for them."""


class Worker:
    """A Ray actor with its own copy of the model.

    Args:
        spec: The model.
        warm_up: A job to run on it first.
        home: The user's home folder. A private Ray starts in another, without cached models.
    """

    def __init__(self, spec: ModelSpec, warm_up: Job | None, home: str | None) -> None:
        if home is not None:
            os.environ["HOME"] = home
        self._executor = InProcess(spec, warm_up)

    async def run(self, job: Job, concurrency: int) -> list[JobOutput]:
        """A job's records, all together: a job that is run again is then never stored twice."""
        return [record async for record in self._executor.records(job, concurrency)]


class OnRay:
    """The executor whose workers are Ray actors. See `Placement` for the arguments."""

    def __init__(
        self,
        spec: ModelSpec,
        warm_up: Job | None,
        address: str | None,
        workers: int | None,
        gpus: float,
    ) -> None:
        _check_sendable(spec, "`model`")
        self._embedded = spec.embedded
        self._actors: list[Any] = []
        # A user's own connection to Ray is used, and left open.
        self._owns_connection = not ray.is_initialized()
        if self._owns_connection:
            _connect(address)

        untyped_ray: Any = ray
        nodes = [node["Resources"] for node in untyped_ray.nodes() if node["Alive"]]
        try:
            self.workers = _worker_count(nodes, workers, gpus)
        except InputError:
            self._leave()
            raise
        worker = untyped_ray.remote(
            num_cpus=_cpus_of_a_worker(nodes, self.workers, spec.embedded),
            num_gpus=gpus,
            max_restarts=RESTARTS,
            max_task_retries=RESTARTS,
            scheduling_strategy="SPREAD",
        )(Worker)
        is_private = self._owns_connection and address is None
        home = str(Path.home()) if is_private else None
        self._actors = [worker.remote(spec, warm_up, home) for _ in range(self.workers)]

    async def run(self, jobs: Sequence[Job], store: Store, concurrency: int) -> None:
        _check_sendable(jobs[:1], "A world or its `grader`")
        # The pool gives each of its entries one job at a time, so an actor that is to run
        # several at once is entered several times.
        entries = list(islice(cycle(self._actors), min(concurrency, len(jobs))))
        # Embedded models each have a batch of their own, whereas a server sees every call.
        per_model = math.ceil(len(entries) / self.workers) if self._embedded else len(entries)
        results = ActorPool(entries).map_unordered(
            lambda actor, job: actor.run.remote(job, per_model), list(jobs)
        )
        for _ in jobs:
            try:
                records: list[JobOutput] = await asyncio.to_thread(lambda: next(results))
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
        """Kill the workers, and disconnect from Ray unless the connection was the user's."""
        for actor in self._actors:
            ray.kill(actor)
        if self._owns_connection:
            ray.shutdown()


def _check_sendable(value: object, where: str) -> None:
    """Refuse a user's object that Ray cannot copy to a worker, such as one that holds a lock."""
    untyped_pickle: Any = cloudpickle
    try:
        untyped_pickle.dumps(value)
    except Exception as error:  # pickling runs the user's code
        raise InputError(
            f"{where} cannot be sent to a Ray worker ({error}); have it open its connections on "
            'first use, or use `executor="local"`.'
        ) from None


def _connect(address: str | None) -> None:
    """Join the cluster at an address, or start one that keeps to this machine."""
    quiet: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    if address is None:
        with private_ray():
            ray.init("local", include_dashboard=False, **quiet)
        return
    try:
        ray.init(address, **quiet)
    except (ConnectionError, ValueError) as error:
        raise InputError(f"`ray_address`: cannot join {address} ({error}).") from None


def _worker_count(nodes: list[Node], asked: int | None, gpus: float) -> int:
    """The workers asked for; by default, one for each claim of GPUs, or else each node."""
    if not gpus:
        return asked or sum("CPU" in node for node in nodes)
    room = sum(int(node.get("GPU", 0) / gpus) for node in nodes)
    workers = asked or room
    # Ray would wait for ever for GPUs that are not there.
    if not 0 < workers <= room:
        raise InputError(
            f"The cluster has room for {counted(room, 'worker')}; lower `workers` or `gpus`."
        )
    return workers


def _cpus_of_a_worker(nodes: list[Node], workers: int, embedded: bool) -> float:
    """The CPUs that each worker claims. Ray gives torch as many threads as that."""
    workers_per_node = math.ceil(workers / len(nodes))
    share = min(node["CPU"] for node in nodes if "CPU" in node) / workers_per_node
    if not embedded:
        return min(share, _CLIENT_CPUS)
    # Ray takes no fraction above 1.
    return math.floor(share) if share >= 1 else share
