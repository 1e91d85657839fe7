"""How many requests a second one server carries, at a given share right and on time.

This is a model of the steady state. With some number of streams, a token takes a known time, so
each deadline allows a known number of tokens, which gives the success and the mean tokens. By
Little's law the arrival rate is then the streams, over the time that a request stays. The capacity
is the highest such rate at which the success still holds. Bursts are left out.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import polars as pl

from thinkclock.core.budgets import Budget
from thinkclock.core.clocks import BatchSlowdown, Speed
from thinkclock.core.deadlines import Deadline
from thinkclock.core.errors import InputError
from thinkclock.core.reply import Floats
from thinkclock.core.trials import Trials
from thinkclock.planning.stopping.fit import Stopping

_MOST_STREAMS = 10_000
_STREAM_STEPS = 400
_CURVE_STRIDE = 5
"""One in this many of those steps is kept for drawing."""
_DEADLINE_QUANTILES = 41

Response: TypeAlias = Callable[[Floats], tuple[Floats, Floats]]
"""Gives the success and the mean tokens of requests whose time allows them so many tokens."""

_UNCAPPED = "no cap"
_LONG_REPLY_QUANTILE = 0.95


@dataclass(frozen=True)
class Server:
    """A server's speed under any load.

    Attributes:
        crowding: Its time for each token.
        first_token_s: Its wait for the first.
        most_streams: The highest load that was measured, past which nothing is claimed.
    """

    crowding: BatchSlowdown
    first_token_s: float = 0.0
    most_streams: float = _MOST_STREAMS

    @classmethod
    def of_benchmark(cls, speeds: Sequence[Speed]) -> "Server":
        """The line through a benchmark's loads. Those at which requests failed are left out."""
        sound = [speed for speed in speeds if speed.streams and speed.failed < 0.05]
        points = [(max(1.0, speed.streams or 0), speed.per_token.median_s) for speed in sound]
        crowding = BatchSlowdown.fit(points)
        if crowding is None:
            raise InputError(
                "`capacity` needs the speed at two or more loads, and `speed` has no such pair; "
                'benchmark several rates, or give `latency="10ms"` and `per_stream="0.25ms"`.'
            )
        first_token_s = float(np.median([speed.first_token.median_s for speed in sound]))
        return cls(crowding, first_token_s, max(streams for streams, _ in points))


class Cap(NamedTuple):
    """The replies under one fixed budget.

    Attributes:
        name: The budget.
        correct: For each reply, 1 if it is right.
        tokens: For each, all that it wrote.
    """

    name: str
    correct: Floats
    tokens: Floats


@dataclass(frozen=True)
class Capacity:
    """What a server carries under one way of holding thinking in.

    Attributes:
        way: `fixed`, `cut` or `policy`.
        setting: The budget or the rule that carries the most; None if none reaches the success.
        requests_per_s: The arrival rate.
        streams: How many requests then run at once.
        mean_tokens: What each then writes.
        is_at_limit: Whether the success still holds at the highest load that is known.
        curve: Pairs of an arrival rate and the success at it, under that setting.
    """

    way: str
    setting: str | None = None
    requests_per_s: float = 0.0
    streams: float | None = None
    mean_tokens: float | None = None
    is_at_limit: bool = False
    curve: tuple[tuple[float, float], ...] = ()


def not_cut(cap: Cap) -> Response:
    """A reply that is not watched fails if it is late, and its caller hangs up at the deadline."""
    order = cap.tokens.argsort()
    tokens = cap.tokens[order]
    right_within = np.concatenate([[0], cap.correct[order].cumsum()]) / len(tokens)
    tokens_within = np.concatenate([[0], tokens.cumsum()]) / len(tokens)

    def response(allowances: Floats) -> tuple[Floats, Floats]:
        in_time = tokens.searchsorted(allowances, side="right")
        late_share = 1 - in_time / len(tokens)
        return right_within[in_time], tokens_within[in_time] + late_share * allowances

    return response


def cut_in_time(needed: Floats, success: Floats, mean_tokens: Floats) -> Response:
    """A watched reply is cut to the cap that its time allows, on a line between measured caps.

    Args:
        needed: For each cap, in rising order, the tokens' time that a reply needs to reach it.
        success: The share that is right under each.
        mean_tokens: The tokens under each.
    """

    def response(allowances: Floats) -> tuple[Floats, Floats]:
        spent = np.interp(allowances, needed, mean_tokens)
        is_too_short = allowances < needed[0]
        return (
            np.interp(allowances, needed, success, left=0.0),
            np.where(is_too_short, allowances, spent),
        )

    return response


def capacity(
    way: str,
    settings: Iterable[tuple[str, Response]],
    server: Server,
    deadline: Deadline,
    success: float,
) -> Capacity:
    """The most that any of some named settings carries."""
    found = _capacities(way, settings, server, deadline, success)
    return max(found, key=lambda each: each.requests_per_s, default=Capacity(way))


def _capacities(
    way: str,
    settings: Iterable[tuple[str, Response]],
    server: Server,
    deadline: Deadline,
    target: float,
) -> Iterator[Capacity]:
    """That of each setting which reaches the target on an idle server."""
    # A request meets the others, whose number is what Little's law gives.
    others = np.geomspace(0.01, max(server.most_streams - 1, 0.01), _STREAM_STEPS)
    token_s = np.array([server.crowding.token_s(1 + each) for each in others])
    shares = (np.arange(_DEADLINE_QUANTILES) + 0.5) / _DEADLINE_QUANTILES
    time_s = np.maximum(deadline.quantile(shares) - server.first_token_s, 0)
    allowances = time_s / token_s[:, None]

    for name, response in settings:
        success, tokens = (each.mean(axis=1) for each in response(allowances))
        stay_s = np.maximum(server.first_token_s + tokens * token_s, math.ulp(1))
        all_rates = others / stay_s
        curve = np.column_stack([all_rates, success])[::_CURVE_STRIDE]
        rates = np.where(success >= target, all_rates, 0)
        best = int(rates.argmax())
        if rates[best] > 0:
            yield Capacity(
                way=way,
                setting=name,
                requests_per_s=float(rates[best]),
                streams=float(others[best]),
                mean_tokens=float(tokens[best]),
                is_at_limit=best == len(others) - 1,
                curve=tuple((rate, share) for rate, share in curve.tolist()),
            )


@dataclass(frozen=True)
class CapacityQuestion:
    """What a capacity is asked for.

    Attributes:
        server: The server's speed.
        deadline: The requests' deadlines.
        success: The share that has to be right and on time.
    """

    server: Server
    deadline: Deadline
    success: float

    def best(self, way: str, settings: list[tuple[str, Response]]) -> Capacity:
        """The most that any of some named settings carries."""
        return capacity(way, settings, self.server, self.deadline, self.success)


def capacities_from_probes(stopping: Stopping, question: CapacityQuestion) -> list[Capacity]:
    """The three ways, with the policy's rules replayed under the deadlines."""
    replay = stopping.replay
    needed = (replay.caps + replay.brief_tokens).astype(np.float64)

    def watched(cap: int, threshold: float | None) -> Response:
        outcomes = replay.outcomes(threshold)
        within = replay.caps <= cap
        success = outcomes.correct.mean(axis=0)
        return cut_in_time(needed[within], success[within], outcomes.tokens.mean(axis=0)[within])

    plain = replay.outcomes(None)
    caps = [
        Cap(f"a budget of {cap:,}", plain.correct[:, column], plain.tokens[:, column])
        for column, cap in enumerate(replay.caps)
    ]
    rules = stopping.frontier if stopping.pays else [stopping.chosen.rule]
    return [
        question.best("fixed", [(cap.name, not_cut(cap)) for cap in caps]),
        question.best("cut", [(_UNCAPPED, watched(replay.caps[-1], None))]),
        question.best("policy", [(str(rule), watched(rule.cap, rule.threshold)) for rule in rules]),
    ]


def capacities_from_trials(
    trials: Trials, best: Budget, model: str | None, question: CapacityQuestion
) -> list[Capacity]:
    """The three ways, for one model's trials. A cut keeps to the ending of the best budget."""
    frame = trials.frame.filter(pl.col("model").eq_missing(model), pl.col("error").is_null())
    if frame.is_empty() or frame["output_tokens"].has_nulls():
        raise InputError('`capacity` needs the "output_tokens" of every trial; add that column.')
    caps = dict(sorted(_caps(frame), key=lambda pair: pair[0]))
    fixed = question.best("fixed", [(cap.name, not_cut(cap)) for cap in caps.values()])

    cuttable = [
        cap for budget, cap in caps.items() if budget.label is None and budget.ending is best.ending
    ]
    if len(cuttable) < 2:
        return [fixed]
    needed: Floats = np.maximum.accumulate(
        [np.quantile(cap.tokens, _LONG_REPLY_QUANTILE) for cap in cuttable]
    )
    success = np.array([cap.correct.mean() for cap in cuttable])
    tokens = np.array([cap.tokens.mean() for cap in cuttable])
    watched = [
        (cap.name, cut_in_time(needed[:count], success[:count], tokens[:count]))
        for count, cap in enumerate(cuttable, start=1)
    ]
    return [fixed, question.best("cut", watched[-1:]), question.best("policy", watched)]


def _caps(frame: pl.DataFrame) -> Iterator[tuple[Budget, Cap]]:
    for (amount, ending), rows in frame.group_by("budget", "ending"):
        budget = Budget.parse(str(amount), "A trial").with_ending(ending)
        correct = rows["correct"].cast(pl.Float64).to_numpy()
        yield budget, Cap(f"a budget of {budget}", correct, rows["output_tokens"].to_numpy())
