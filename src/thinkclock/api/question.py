"""The options that `plan` and `simulate` share, parsed into a question."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from thinkclock.core.clocks import Clock, ModelledWall, Paused, RecordedWall, parse_clock
from thinkclock.core.deadlines import Deadlines, Known
from thinkclock.core.errors import InputError, check_range
from thinkclock.core.speeds import Speed
from thinkclock.core.units import format_duration, parse_duration
from thinkclock.formats.deadlines import read_deadlines
from thinkclock.planning.results import Question

Words: TypeAlias = str | Sequence[str] | None
OneDeadline: TypeAlias = str | float | os.PathLike[str]
DeadlineOption: TypeAlias = OneDeadline | Sequence[str] | Mapping[str, OneDeadline] | None


def split(words: Words) -> list[str]:
    """The items of a list, a comma-separated text, or a list of such texts."""
    items = [] if words is None else words if isinstance(words, list | tuple) else [words]
    return [word.strip() for item in items for word in str(item).split(",")]


def deadlines_of(option: DeadlineOption) -> Deadlines:
    """In Python, a number is seconds, and a mapping gives each scenario its deadline."""

    def text(one: object) -> str:
        return f"{one}s" if isinstance(one, int | float) else str(one)

    if isinstance(option, Mapping):
        return read_deadlines(f"{name}={text(one)}" for name, one in option.items())
    items = [] if option is None else option if isinstance(option, list | tuple) else [option]
    return read_deadlines(map(text, items))


def modelled_walls(
    latency: Words, first_token: str | None, jitter: float, speeds: Sequence[Speed]
) -> list[ModelledWall]:
    if speeds:
        if split(latency) or first_token or jitter:
            raise InputError("--speed gives the latency, first token and jitter; drop those flags.")
        return [speed.wall for speed in speeds]
    check_range("--jitter", jitter, 0, 3)
    if not split(latency) and (first_token or jitter):
        flag = "--first-token" if first_token else "--jitter"
        raise InputError(f"{flag} is part of a modelled wall clock; add --latency 20ms.")
    first_s = parse_duration(str(first_token or 0), "--first-token", allow_zero=True)
    return [
        ModelledWall(parse_duration(text, "--latency"), first_s, jitter, jitter)
        for text in split(latency)
    ]


def clocks_of(
    clock: Words, walls: Sequence[ModelledWall], has_deadline: bool, notes: list[str]
) -> tuple[Clock, ...]:
    """The named clocks, with `wall` standing for each modelled one if there are any."""
    named = [parse_clock(text) for text in split(clock)]
    if not named:
        named = [RecordedWall() if has_deadline else Paused()]
        if not has_deadline:
            notes.append("There is no deadline, so the clock is paused; add --deadline for one.")
    if walls and RecordedWall() not in named:
        notes.append("The serving speed is not used, since no clock is the wall clock.")
    clocks: list[Clock] = []
    for each in named:
        clocks.extend(walls if walls and each == RecordedWall() else [each])
    return tuple(dict.fromkeys(clocks))


def check_counts(k: int | None, steps: int | None, require: float | None, seed: int = 0) -> None:
    check_range("--require", require, 0, 1)
    check_range("-k", k, 1, 1000)
    check_range("--steps", steps, 1, 1_000_000)
    check_range("--seed", seed, 0, 2**63)


def assumptions(question: Question) -> Iterable[str]:
    """What the figures rest on, beyond the trials or the curve."""
    walls = [clock for clock in question.clocks if isinstance(clock, ModelledWall)]
    if walls:
        firsts = {wall.first_token_s for wall in walls}
        first = format_duration(*firsts) if len(firsts) == 1 else "time to first token"
        yield f"Wall time is modelled, not measured: {first} + tokens x latency."
    if any(wall.jitter or wall.first_token_jitter for wall in walls):
        unit = "task" if question.draws.shared_jitter else "attempt"
        yield f"Speed has lognormal jitter around its median, drawn once for each {unit}."
    stated = [question.deadlines.default, *question.deadlines.by_scenario.values()]
    if question.k > 1 and any(each and not isinstance(each, Known) for each in stated):
        unit = "attempt" if question.draws.redraw_deadlines else "task"
        yield f"The deadline is drawn once for each {unit}."


def speed_remarks(speeds: Sequence[Speed]) -> tuple[list[str], list[str]]:
    """Notes and warnings on what a benchmark file leaves out."""
    return list(dict.fromkeys(speed.caveat for speed in speeds if speed.caveat)), [
        f"At {speed.load}, {speed.failed:.0%} of the benchmark's requests failed or gave no "
        "output. Its times, and so its rates here, cover only the rest."
        for speed in speeds
        if speed.failed
    ]


def call_text(name: str, arguments: Mapping[str, object]) -> str:
    """A call as it was written, for a report to name."""
    plain = (str, int, float, list, tuple, dict, os.PathLike, type(None))

    def text(value: object) -> str:
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(text, value))}]"
        if isinstance(value, os.PathLike):
            return repr(os.fspath(value))
        return repr(value) if isinstance(value, plain) else "<data frame>"

    given = {
        key: value for key, value in arguments.items() if not isinstance(value, plain) or value
    }
    return f"thinkclock.{name}({', '.join(f'{key}={text(value)}' for key, value in given.items())})"
