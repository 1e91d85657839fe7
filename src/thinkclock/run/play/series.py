"""A series of episodes: each world's seeds, under every clock and budget."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

from thinkclock.core.budgets import Budget
from thinkclock.core.chat import Request
from thinkclock.core.episodes import as_observation
from thinkclock.core.errors import InputError, check_range
from thinkclock.core.tasks import GraderSettings
from thinkclock.core.time import Clock
from thinkclock.formats.runs.folder import Run
from thinkclock.run.measure.task_graders import TaskGraders
from thinkclock.run.play.agents import world_request
from thinkclock.run.play.episode import (
    Episode,
    EpisodeSettings,
    WorldSeed,
    drawn_seeds,
    exact_seeds,
)
from thinkclock.run.play.world_loop import Playthrough
from thinkclock.run.runner import Runner, RunSettings
from thinkclock.thinking.loop import Limits
from thinkclock.worlds.catalogue import Maker, world_name
from thinkclock.worlds.protocol import World, WorldError, check_world


class _Preview(NamedTuple):
    """What opening a world once has shown: its scenario, and the seeds that are to be played."""

    scenario: str
    seeds: list[WorldSeed]


@dataclass(frozen=True, kw_only=True)
class Series:
    """The workload of `play`.

    Attributes:
        settings: The settings that every run has.
        episode_settings: What its episodes have in common.
        worlds: Their names or classes.
        clocks: The clocks, in the order in which they are played.
        budgets: The budgets under which episodes are filed.
        episodes: How many seeds of each world are played.
        world_seeds: The seeds to play in place of those, if any are named.
        attempts: How many times each seed is played.
    """

    settings: RunSettings
    episode_settings: EpisodeSettings
    worlds: Sequence[str | Maker]
    clocks: Sequence[Clock]
    budgets: Sequence[Budget]
    episodes: int
    world_seeds: Sequence[int]
    attempts: int

    def __post_init__(self) -> None:
        check_range("`episodes`", self.episodes, 1, 1_000_000)
        check_range("`attempts`", self.attempts, 1, 10_000)

    async def prepare(self) -> None:
        if self.settings.tasks:
            grader = self.episode_settings.grader
            name, own = (grader, None) if isinstance(grader, str) else (grader.name, grader)
            await TaskGraders(GraderSettings(name), self.settings.tasks, own).check()

    def sample_request(self) -> Request:
        source = self.worlds[0]
        first_seed = self._previews[source].seeds[0]
        with self._trying(source) as world:
            world.reset(first_seed.value)
            seen = as_observation(world.observe() or "Begin.")
            messages = self.episode_settings.history.messages(Playthrough(), seen)
            request = world_request(world, self.clocks[0], messages)
        return self.settings.sampling.applied_to(request, 0)

    def count_lacking(self, run: Run) -> int:
        return len(self._lacking(run, self.settings.expected_limits(None)))

    async def carry_out(self, runner: Runner) -> None:
        concurrency = self.settings.placement.concurrency or runner.workers
        await runner.execute(self._lacking(runner.log.run, runner.limits), concurrency)

    def _lacking(self, run: Run, limits: Limits) -> list[Episode]:
        """The episodes of the grid of clocks, seeds, attempts and budgets that a run lacks."""
        tasks = [(source, seed) for source in self.worlds for seed in self._previews[source].seeds]
        grid = product(self.clocks, tasks, range(self.attempts), self.budgets)
        episodes = (
            Episode(
                settings=self.episode_settings,
                source=source,
                scenario=self._previews[source].scenario,
                seed=seed,
                attempt=attempt,
                budget=budget,
                clock=clock,
                limits=limits,
            )
            for clock, (source, seed), attempt, budget in grid
        )
        return [each for each in episodes if run.lacks(each.key, self.settings.retry_errors)]

    @cached_property
    def _previews(self) -> dict[str | Maker, _Preview]:
        return {source: self._preview(source) for source in self.worlds}

    def _preview(self, source: str | Maker) -> _Preview:
        """Open a world once before the run, to validate it and learn its scenario and seeds."""
        with self._trying(source) as world:
            is_built_in = type(world).__module__.startswith("thinkclock.")
            if self.settings.check and not is_built_in:
                check_world(world)  # before any token is spent on it
            own_seeds = getattr(world, "own_seeds", ())
            other_seeds = set(self.world_seeds) - set(own_seeds)
            if own_seeds and other_seeds:
                world.reset(max(other_seeds))  # it may have no such instance
            return _Preview(world.scenario, self._seeds_among(own_seeds))

    @contextmanager
    def _trying(self, source: str | Maker) -> Iterator[World]:
        """Open a world before the run. A WorldError becomes an InputError, which stops the run."""
        try:
            with closing(self.episode_settings.open_world(source)) as world:
                yield world
        except WorldError as error:
            raise InputError(f"{world_name(source)} does not start: {error}.") from None

    def _seeds_among(self, own_seeds: Sequence[int]) -> list[WorldSeed]:
        """The seeds to play: the user's; or else the world's own; or else random ones."""
        if self.world_seeds:
            return exact_seeds(self.world_seeds)
        if own_seeds:
            return exact_seeds(own_seeds[: self.episodes])
        return drawn_seeds(self.settings.sampling.seed, self.episodes)
