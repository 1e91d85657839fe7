"""The arguments that state a question (deadlines, clocks, speeds), parsed once into settings."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, TypeAlias

from thinkclock.core import defaults
from thinkclock.core.deadlines import Deadlines
from thinkclock.core.errors import InputError, check_kind, check_range
from thinkclock.core.notices import Note, Notice
from thinkclock.core.time import (
    BatchSlowdown,
    Clock,
    DeadlineFor,
    ModelledWall,
    Paused,
    RecordedWall,
    Speed,
    parse_clock,
    parse_duration,
)
from thinkclock.formats.deadlines import read_deadlines
from thinkclock.formats.speeds import read_speeds
from thinkclock.planning.capacity import CapacityQuestion, Server
from thinkclock.planning.results import Constraints, Question
from thinkclock.planning.timing import Draws

Words: TypeAlias = str | Sequence[str] | None
"""Several items: a list, a comma-separated text, or a list of such texts."""
OneDeadline: TypeAlias = str | float | os.PathLike[str]
DeadlineOption: TypeAlias = OneDeadline | Sequence[str] | Mapping[str, OneDeadline] | None

_MOST_K = 1000
_MOST_STEPS = 1_000_000
_MOST_SEED = 2**63
_MOST_JITTER = 3


@dataclass(frozen=True, kw_only=True)
class QuestionSettings:
    """The arguments that `plan` and `simulate` share, checked and parsed.

    Attributes:
        deadlines: The deadlines that were stated, if any.
        deadline_for: The moment of a reply that has to come before them.
        constraints: What a budget has to meet to be chosen.
        clock_names: The clocks that were asked for. With none, the default applies.
        walls: The modelled serving speeds that the wall clock stands for, if any.
        speeds: What a benchmark file measured, if the walls come from one.
        draws: What the attempts at one task have in common.
        k: How many attempts must all pass, or None to go by the trials.
        steps: The length of a chain of decisions to score as well.
        require: The pass^k that the best budget has to reach.
        seed: Seeds the resamples, and the folds of a policy.
    """

    deadlines: Deadlines
    deadline_for: DeadlineFor
    constraints: Constraints
    clock_names: tuple[str, ...]
    walls: tuple[ModelledWall, ...]
    speeds: tuple[Speed, ...]
    draws: Draws
    k: int | None
    steps: int | None
    require: float | None
    seed: int

    @classmethod
    def parse(cls, arguments: Mapping[str, Any]) -> "QuestionSettings":
        """Check the arguments of `plan` or `simulate`, and read the files that they name."""
        # `simulate` has no costs and samples nothing, so it lacks these two.
        max_cost = arguments.get("max_cost")
        seed = arguments.get("seed", defaults.SEED)

        check_range("`require`", arguments["require"], 0, 1)
        check_range("`k`", arguments["k"], 1, _MOST_K)
        check_range("`steps`", arguments["steps"], 1, _MOST_STEPS)
        check_range("`seed`", seed, 0, _MOST_SEED)
        check_kind("`speed`", arguments["speed"], str | os.PathLike, "a path")
        speeds = read_speeds(Path(arguments["speed"])) if arguments["speed"] else []
        walls = modelled_walls(
            arguments["latency"], arguments["first_token"], arguments["jitter"], speeds
        )
        return cls(
            deadlines=deadlines_of(arguments["deadline"]),
            deadline_for=DeadlineFor.parse(arguments["deadline_for"], "`deadline_for`"),
            constraints=Constraints(max_cost=max_cost, on_time=arguments["on_time"]),
            clock_names=tuple(split(arguments["clock"])) if arguments["clock"] else (),
            walls=tuple(walls),
            speeds=tuple(speeds),
            draws=Draws(
                redraw_deadlines=arguments["redraw_deadlines"],
                shared_jitter=arguments["shared_jitter"],
            ),
            k=arguments["k"],
            steps=arguments["steps"],
            require=arguments["require"],
            seed=seed,
        )

    def question(self, clocks: tuple[Clock, ...], k: int) -> Question:
        """The question to put to the planner, once the clocks and k are settled."""
        if self.constraints.on_time is not None and clocks == (Paused(),):
            raise InputError(
                '`on_time` needs a deadline, and a clock that is not paused; add `deadline="5s"`.'
            )
        return Question(
            clocks,
            self.deadlines,
            k,
            self.draws,
            self.steps,
            self.seed,
            deadline_for=self.deadline_for,
            constraints=self.constraints,
        )


def split(words: Words) -> list[str]:
    """The items of a list, a comma-separated text, or a list of such texts.

    >>> split(["paused, wall", "token"])
    ['paused', 'wall', 'token']
    """
    items = []
    for text in _as_list(words):
        items += [item.strip() for item in str(text).split(",")]
    return items


def deadlines_of(option: DeadlineOption) -> Deadlines:
    """The deadlines that a `deadline` argument states. A mapping gives each scenario its own."""
    if isinstance(option, Mapping):
        texts = [f"{scenario}={_deadline_text(one)}" for scenario, one in option.items()]
    else:
        texts = [_deadline_text(one) for one in _as_list(option)]
    return read_deadlines(texts)


def modelled_walls(
    latency: Words, first_token: str | None, jitter: float, speeds: Sequence[Speed]
) -> list[ModelledWall]:
    """A wall clock for each stated latency, or for each load of a benchmark. There may be none."""
    latencies = split(latency)
    if speeds:
        if latencies or first_token or jitter:
            raise InputError("`speed` gives the latency, first token and jitter; drop those flags.")
        return [speed.wall for speed in speeds]
    check_range("`jitter`", jitter, 0, _MOST_JITTER)
    if not latencies and (first_token or jitter):
        setting = "`first_token`" if first_token else "`jitter`"
        raise InputError(f'{setting} is part of a modelled wall clock; add `latency="20ms"`.')
    first_token_s = 0.0
    if first_token:
        first_token_s = parse_duration(str(first_token), "`first_token`", allow_zero=True)
    return [
        ModelledWall(
            latency_s=parse_duration(text, "`latency`"),
            first_token_s=first_token_s,
            jitter=jitter,
            first_token_jitter=jitter,
        )
        for text in latencies
    ]


def clocks_of(
    clock: Words, walls: Sequence[ModelledWall], has_deadline: bool, notes: list[Note]
) -> tuple[Clock, ...]:
    """The distinct clocks to compare under.

    Args:
        clock: Their names. With none, it is `wall` if there is a deadline and `paused` if not.
        walls: Modelled serving speeds. If there are any, `wall` stands for each of them.
        has_deadline: Whether a deadline was stated, or comes with the trials.
        notes: Gets a note on anything here that might surprise the user.
    """
    named = [parse_clock(name) for name in split(clock)]
    if not named and has_deadline:
        named = [RecordedWall()]
    elif not named:
        named = [Paused()]
        notes.append(Notice("paused"))
    if walls and RecordedWall() not in named:
        notes.append(Notice("speed_unused"))
    clocks: list[Clock] = []
    for each in named:
        if walls and each == RecordedWall():
            clocks.extend(walls)
        else:
            clocks.append(each)
    return tuple(dict.fromkeys(clocks))


def _as_list(argument: object) -> list[object]:
    """The items of an argument that may be None, one item, or a list or tuple of them."""
    if argument is None:
        return []
    if isinstance(argument, list | tuple):
        return list(argument)
    return [argument]


def _deadline_text(deadline: object) -> str:
    """A deadline as the command line writes it. In Python, a bare number is seconds."""
    if isinstance(deadline, int | float):
        return f"{deadline}s"
    return str(deadline)


def capacity_questions(
    success: float | None, per_stream: str | None, settings: QuestionSettings
) -> list[CapacityQuestion]:
    """What `capacity` and `per_stream` ask of each server; empty if they are not given."""
    if success is None:
        if per_stream:
            raise InputError("`per_stream` is for a server's capacity; add `capacity=0.75`.")
        return []
    check_kind("`capacity`", success, Real, "a number")
    if not 0 < success <= 1:
        raise InputError(
            "`capacity` is the share that has to be right and on time, above 0 and up to 1; for "
            "75%, give `capacity=0.75`."
        )
    deadline = settings.deadlines.default
    if deadline is None or settings.deadlines.by_scenario:
        raise InputError(
            '`capacity` needs one deadline for all requests, as in `deadline="5s..20s"`.'
        )
    if settings.deadline_for is not DeadlineFor.LAST_TOKEN:
        raise InputError("`capacity` times whole answers; leave out `deadline_for`.")
    return [CapacityQuestion(each, deadline, success) for each in _servers(per_stream, settings)]


def _servers(per_stream: str | None, settings: QuestionSettings) -> list[Server]:
    """Each server's speed against concurrency, from a benchmark or `latency` and `per_stream`."""
    if settings.speeds and not per_stream:
        return Server.all_of_benchmark(settings.speeds)
    if len(settings.walls) != 1 or not per_stream:
        raise InputError(
            "`capacity` needs to know how the server slows: give a benchmark of several loads as "
            '`speed`, or one `latency="10ms"` and `per_stream="0.25ms"`.'
        )
    [wall] = settings.walls
    slowdown = BatchSlowdown(wall.latency_s, parse_duration(per_stream, "`per_stream`"))
    return [Server(slowdown, wall.first_token_s)]
