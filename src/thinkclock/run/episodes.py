"""One episode as a job: its world, its agent, and its record."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from thinkclock.core.clocks import Clock
from thinkclock.core.errors import InputError
from thinkclock.core.policy import Policy
from thinkclock.core.tasks import Task, seed_of
from thinkclock.formats.runs import Key, Record
from thinkclock.models.protocol import Model
from thinkclock.models.replies import Limits
from thinkclock.run.agents import Dual, Governed, Planning, Reactive, Seat
from thinkclock.run.attempts import Sampling
from thinkclock.run.episode import Agent, Decision, Turn, play_episode
from thinkclock.run.retries import Retrying
from thinkclock.tasks.graders import load_grader
from thinkclock.worlds.catalogue import Maker, open_world, world_name
from thinkclock.worlds.protocol import World

AGENTS = ("reactive", "governed", "planning", "dual")


@dataclass(frozen=True)
class Stage:
    """What the episodes of a run have in common."""

    options: Mapping[str, Any]
    tasks: Sequence[Task]
    grader: str
    agent: str
    policy: Policy | None
    quick_budget: int | str
    limits: Limits
    sampling: Sampling
    watchdog_s: float

    def open(self, source: str | Maker) -> World:
        return open_world(source, self.options, self.tasks, load_grader(self.grader))

    def cast(self, seat: Seat, budget: int | str) -> Agent:
        if self.policy:
            return Governed(seat, self.policy)
        if self.agent == "dual":
            return Dual(seat, budget, self.quick_budget)
        return Planning(seat, budget) if self.agent == "planning" else Reactive(seat, budget)


@dataclass(frozen=True)
class Episode:
    """A task is a world and a seed. Its attempts differ only in the model's sampling."""

    stage: Stage
    source: str | Maker
    scenario: str
    index: int
    attempt: int
    budget: int | str
    clock: Clock

    @property
    def key(self) -> Key:
        task = f"{world_name(self.source)}/{self.index}"
        return self.scenario, task, self.attempt, self.budget, self.clock.name

    async def run(self, model: Model) -> AsyncIterator[Record]:
        stage, turns, error, started = self.stage, list[Turn](), None, time.time()
        sampling = replace(stage.sampling, seed=seed_of(stage.sampling.seed, *self.key[:3]))
        with closing(stage.open(self.source)) as world:
            agent = stage.cast(
                Seat(Retrying(model), world, self.clock, stage.limits, sampling), self.budget
            )

            async def watched(seen: str, at_s: float) -> Decision:
                async with asyncio.timeout(stage.watchdog_s):
                    return await agent(seen, at_s)

            try:
                world.reset(seed_of(stage.sampling.seed, self.index))
                outcome = await play_episode(world, watched, self.clock, turns)
            except InputError:
                raise
            except TimeoutError:
                outcome, error = (
                    "error",
                    f"the watchdog stopped a call after {stage.watchdog_s:g} s",
                )
            except Exception as failure:  # a model's, or a world's, which may be the user's code
                outcome, error = "error", f"{type(failure).__name__}: {failure}"
            finally:
                for call in (background := agent.calls if isinstance(agent, Dual) else []):
                    await call.hang_up()

        def total(counts: list[int | None]) -> int | None:
            return None if None in counts else sum(filter(None, counts))

        yield {
            "type": "trial",
            **dict(
                zip(
                    ("scenario", "task", "attempt", "budget", "played_clock"), self.key, strict=True
                )
            ),
            "outcome": outcome,
            "correct": None if error else outcome == "pass",
            "answered": outcome != "timeout",
            "error": error,
            "started_at": started,
            "seconds": time.time() - started,
            "output_tokens": total(
                [t.decision.tokens for t in turns] + [c.output_tokens for c in background]
            ),
            "thinking_tokens": total(
                [t.decision.thinking_tokens for t in turns]
                + [c.thinking_tokens for c in background]
            ),
            "turns": list(map(turn_record, turns)),
        }


def turn_record(turn: Turn) -> Record:
    fields = turn._asdict()
    del fields["decision"]
    return fields | turn.decision._asdict()
