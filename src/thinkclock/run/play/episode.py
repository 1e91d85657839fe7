"""One episode as a job: its seed, its world, its agent, and its record."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import aclosing, closing, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from thinkclock.core.budgets import Budget
from thinkclock.core.episodes import ERROR, Observation, cause_of
from thinkclock.core.errors import InputError, quoted
from thinkclock.core.policy import Policy
from thinkclock.core.records import EpisodeRecord, PictureRecord, TrialKey
from thinkclock.core.tasks import Task, seed_of
from thinkclock.core.time import TOLERANCE_S, Clock
from thinkclock.models.protocol import Model, ModelError, is_bad_request
from thinkclock.run.failures import Retrying
from thinkclock.run.play.agents import Agent, Dual, Governed, History, Planning, Player, Reactive
from thinkclock.run.play.world_loop import Decision, Playthrough, play_episode
from thinkclock.run.runner import Sampling
from thinkclock.tasks.graders import load_grader
from thinkclock.tasks.graders.own import OwnGrader
from thinkclock.thinking.loop import Limits
from thinkclock.worlds.catalogue import Maker, open_world, world_name
from thinkclock.worlds.desk import Desk, GradedWorld
from thinkclock.worlds.protocol import PlannedWorld, World, WorldError, score_of

_LARGEST_SEED = 2**32 - 1
_MOST_SEEDS = 1_000_000

AGENTS = ("reactive", "governed", "planning", "dual")


class WorldSeed(NamedTuple):
    """What a world is reset with, and the end of the task's id, as in `auction/seed=42`."""

    value: int
    label: str


def exact_seeds(values: Iterable[int]) -> list[WorldSeed]:
    """Seeds that the user or a benchmark names."""
    return [WorldSeed(value, f"seed={value}") for value in values]


def drawn_seeds(run_seed: int, count: int) -> list[WorldSeed]:
    """`count` seeds derived from the run's. A longer list starts with a shorter one."""
    return [WorldSeed(seed_of(run_seed, index), str(index)) for index in range(count)]


def parse_seeds(words: Sequence[str]) -> list[int]:
    """The distinct seeds that some numbers and ranges name.

    >>> parse_seeds(["0-2", "42", "1"])
    [0, 1, 2, 42]
    """
    seeds: list[int] = []
    for word in words:
        found = re.fullmatch(r"(\d{1,10})(?:(?:-|\.\.)(\d{1,10}))?", word)
        span = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
        if not span or span[-1] > _LARGEST_SEED:
            raise InputError(
                f"`world_seeds`: {quoted(word)} is not a seed from 0 to {_LARGEST_SEED}, or a "
                "range such as 0-7."
            )
        if len(seeds) + len(span) > _MOST_SEEDS:
            raise InputError(f"`world_seeds` names more than {_MOST_SEEDS:,} seeds; name fewer.")
        seeds.extend(span)
    if not seeds:
        raise InputError("`world_seeds` is empty; name some, such as 0-7.")
    return list(dict.fromkeys(seeds))


@dataclass(frozen=True, kw_only=True)
class EpisodeSettings:
    """What all the episodes of a run have in common.

    Attributes:
        options: The arguments of each world.
        tickets: The tasks that a desk draws from.
        grader: What grades a desk's tickets, or its name.
        agent: One of AGENTS.
        policy: What the governed agent follows.
        quick_budget: The budget of the dual agent's quick calls.
        answer_prefix: The words with which a forced answer starts.
        sampling: The run's temperature and seed.
        watchdog_s: The real time after which a decision is taken to hang.
        history: How much of an episode the model is shown again.
    """

    options: Mapping[str, Any]
    tickets: Sequence[Task]
    grader: str | OwnGrader
    agent: str
    policy: Policy | None
    quick_budget: Budget
    answer_prefix: str
    sampling: Sampling
    watchdog_s: float
    history: History

    def open_world(self, source: str | Maker) -> World:
        """A new world, from its name or its class."""
        grader = load_grader(self.grader) if isinstance(self.grader, str) else self.grader
        return open_world(source, self.options, self.tickets, grader)

    def new_agent(self, player: Player, budget: Budget) -> Agent:
        """The agent for one episode."""
        if self.policy is not None:
            return Governed(player, self.policy)
        if self.agent == "dual":
            return Dual(player, budget, self.quick_budget)
        if self.agent == "planning" and isinstance(player.world, PlannedWorld):
            player.world.take_plans()  # it asks for the plans, and carries them out
            return Reactive(player, budget)
        if self.agent == "planning":
            return Planning(player, budget)
        return Reactive(player, budget)


@dataclass(frozen=True, kw_only=True)
class Episode:
    """The job that plays one episode.

    Attributes:
        settings: What it shares with the others of its run.
        source: Its world's name or class.
        scenario: That world's scenario.
        seed: What the world is reset with. The world and this make a task.
        attempt: Which attempt at that task it is. Attempts differ only in the model's sampling.
        budget: Its agent's budget.
        clock: Its clock.
        limits: How replies are held to their budgets.
    """

    settings: EpisodeSettings
    source: str | Maker
    scenario: str
    seed: WorldSeed
    attempt: int
    budget: Budget
    clock: Clock
    limits: Limits

    @property
    def key(self) -> TrialKey:
        """The key under which a run stores this episode."""
        task = f"{world_name(self.source)}/{self.seed.label}"
        return TrialKey(self.scenario, task, self.attempt, self.budget.value, self.clock.name)

    async def run(self, model: Model) -> AsyncIterator[PictureRecord | EpisodeRecord]:
        started_at = time.time()
        past = Playthrough()
        failure: Exception | None = None
        outcome = "error"
        score = None
        cause: str | None = ERROR
        with closing(self.settings.open_world(self.source)) as world:
            agent = self.settings.new_agent(self._player(model, world, past), self.budget)
            try:
                async with aclosing(agent):
                    outcome = await self._play(world, agent, past)
                score = score_of(world)
                cause = _cause(outcome, world, past)
            except InputError:
                raise  # the whole run's problem, such as a refused key
            except Exception as error:  # a model's, or a world's, which may be the user's code
                failure = error

        # They are stored first, so that no stored episode names a picture that is missing.
        for name, png in past.pictures.items():
            yield PictureRecord(name=name, png=png)

        turns = past.turns
        grading_s = world.grading_s if isinstance(world, GradedWorld) else 0.0
        background = agent.background_calls
        key = self.key
        yield EpisodeRecord(
            scenario=key.scenario,
            task=key.task,
            attempt=key.attempt,
            budget=key.budget,
            played_clock=self.clock.name,
            outcome=outcome,
            correct=outcome == "pass" if failure is None else None,
            answered=outcome != "timeout",
            error=None if failure is None else self._error_text(failure),
            server_failed=isinstance(failure, ModelError) and not is_bad_request(failure),
            started_at=started_at,
            seconds=max(time.time() - started_at - grading_s, 0),
            output_tokens=_total(
                [turn.tokens for turn in turns] + [call.output_tokens for call in background]
            ),
            thinking_tokens=_total(
                [turn.thinking_tokens for turn in turns]
                + [call.thinking_tokens or 0 for call in background]
            ),
            turns=turns,
            score=score,
            cause=cause,
            parsed_replies=sum(turn.result == "acted" for turn in turns),
            world_seed=self.seed.value,
        )

    def _player(self, model: Model, world: World, past: Playthrough) -> Player:
        key = self.key
        run_sampling = self.settings.sampling
        # Budgets and clocks share their seed, as common random numbers for comparing them.
        seed = seed_of(run_sampling.seed, key.scenario, key.task, key.attempt)
        limits = replace(self.limits, answer_prefix=self.settings.answer_prefix)
        sampling = replace(run_sampling, seed=seed)
        history = self.settings.history
        return Player(Retrying(model), world, self.clock, limits, sampling, history, past)

    async def _play(self, world: World, agent: Agent, past: Playthrough) -> str:
        async def decide_or_give_up(seen: Observation, at_s: float) -> Decision:
            async with asyncio.timeout(self.settings.watchdog_s):
                return await agent.decide(seen, at_s)

        world.reset(self.seed.value)
        now = asyncio.get_running_loop().time
        return await play_episode(world, decide_or_give_up, self.clock, past, now)

    def _error_text(self, failure: Exception) -> str:
        if isinstance(failure, TimeoutError):
            return f"the watchdog stopped a call after {self.settings.watchdog_s:g} s"
        if isinstance(failure, WorldError):
            return str(failure)
        return f"{type(failure).__name__}: {failure}"


def _cause(outcome: str, world: World, past: Playthrough) -> str | None:
    """Why an episode that has ended was lost, if it was."""
    return cause_of(
        outcome,
        past.turns,
        frame_s=world.frame_s,
        timer_expired=outcome == "fail" and _has_timer_expired(world, past),
        # A desk is lost over many tickets, so its last decision says little.
        was_too_slow=world.lost_most_by_expiry if isinstance(world, Desk) else None,
    )


def _has_timer_expired(world: World, past: Playthrough) -> bool:
    """Whether an episode that has ended did so because the world's time limit passed."""
    if past.ended_by_action:
        return False
    # A user's world need not expect this question once it has ended.
    with suppress(Exception):
        time_left_s = world.time_left_s()
        return time_left_s is not None and time_left_s <= TOLERANCE_S
    return False


def _total(counts: Iterable[int | None]) -> int | None:
    """The sum, which is unknown if any part is."""
    total = 0
    for count in counts:
        if count is None:
            return None
        total += count
    return total
