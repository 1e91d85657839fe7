"""A server's capacity: the most requests a second at a required rate of right, on-time replies.

This is a model of the steady state. With some number of streams, a token takes a known time, so
each deadline allows a known number of tokens, which gives the success and the mean tokens. By
Little's law the arrival rate is then the streams, over the time that a request stays. The capacity
is the highest such rate at which the success still holds. Bursts are left out.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import polars as pl

from thinkclock.core.budgets import Budget
from thinkclock.core.deadlines import Deadline
from thinkclock.core.errors import InputError
from thinkclock.core.reply import Floats
from thinkclock.core.time import BatchSlowdown, Speed
from thinkclock.core.trials import Trials
from thinkclock.planning.stopping import Stopping

_MOST_STREAMS = 10_000
_LOADS_TRIED = 400
_CURVE_STRIDE = 5
"""The chart keeps one in this many of the loads that are tried."""
_DEADLINE_QUANTILES = 41

Response: TypeAlias = Callable[[Floats], tuple[Floats, Floats]]
"""Maps token allowances (the tokens that fit in a deadline) to success rates and mean tokens."""

_UNCAPPED = "no cap"
_LONG_REPLY_QUANTILE = 0.95


@dataclass(frozen=True)
class Server:
    """A server's speed under any load.

    Attributes:
        slowdown: Its time per output token, as a function of the concurrent streams.
        first_token_s: Its time to first token.
        most_streams: The highest load that was measured, past which nothing is claimed.
    """

    slowdown: BatchSlowdown
    first_token_s: float = 0.0
    most_streams: float = _MOST_STREAMS

    @classmethod
    def of_benchmark(cls, speeds: Sequence[Speed]) -> "Server":
        """Fit the slowdown to a benchmark's loads, skipping any where 5% or more failed."""
        sound = [speed for speed in speeds if speed.streams and speed.failed < 0.05]
        points = [(max(1.0, speed.streams or 0), speed.per_token.median_s) for speed in sound]
        slowdown = BatchSlowdown.fit(points)
        if slowdown is None:
            raise InputError(
                "`capacity` needs the speed at two or more loads, and `speed` has no such pair; "
                'benchmark several rates, or give `latency="10ms"` and `per_stream="0.25ms"`.'
            )
        first_token_s = float(np.median([speed.first_token.median_s for speed in sound]))
        return cls(slowdown, first_token_s, max(streams for streams, _ in points))


class _Replies(NamedTuple):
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
    """A server's highest sustainable request rate, under one strategy for limiting thinking.

    Attributes:
        strategy: `fixed`, `cut` or `policy`.
        setting: The budget or rule with the highest rate; None if none reaches the target success.
        requests_per_s: The arrival rate.
        streams: How many requests then run at once.
        mean_tokens: The mean output tokens of a request at that rate.
        is_at_limit: Whether the success still holds at the highest load that is known.
        curve: Pairs of an arrival rate and the success at it, under that setting.
    """

    strategy: str
    setting: str | None = None
    requests_per_s: float = 0.0
    streams: float | None = None
    mean_tokens: float | None = None
    is_at_limit: bool = False
    curve: tuple[tuple[float, float], ...] = ()


def _not_cut(cap: _Replies) -> Response:
    """With no governor, a late reply fails, and its caller disconnects at the deadline."""
    order = cap.tokens.argsort()
    tokens = cap.tokens[order]
    right_within = np.concatenate([[0], cap.correct[order].cumsum()]) / len(tokens)
    tokens_within = np.concatenate([[0], tokens.cumsum()]) / len(tokens)

    def response(allowances: Floats) -> tuple[Floats, Floats]:
        in_time = tokens.searchsorted(allowances, side="right")
        late_share = 1 - in_time / len(tokens)
        return right_within[in_time], tokens_within[in_time] + late_share * allowances

    return response


def _cut_in_time(needed: Floats, success: Floats, mean_tokens: Floats) -> Response:
    """A governor cuts at the cap that the deadline allows. Measured caps are interpolated.

    Args:
        needed: For each cap, in rising order, the tokens that a reply must have time for.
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


@dataclass(frozen=True)
class CapacityQuestion:
    """The inputs of a capacity estimate.

    Attributes:
        server: The server's speed.
        deadline: The requests' deadlines.
        success: The share that has to be right and on time.
    """

    server: Server
    deadline: Deadline
    success: float

    def best(self, strategy: str, settings: Iterable[tuple[str, Response]]) -> Capacity:
        """The highest capacity among a strategy's named settings."""
        found = _capacities(strategy, settings, self)
        return max(found, key=lambda each: each.requests_per_s, default=Capacity(strategy))


@dataclass(frozen=True)
class Capacities:
    """A question of capacity, and its answer under each strategy."""

    question: CapacityQuestion
    by_strategy: Sequence[Capacity]

    def records(self) -> list[dict[str, Any]]:
        """The answers as JSON, whose key for the strategy is `way`."""
        records = [asdict(each) for each in self.by_strategy]
        return [{"way": record.pop("strategy"), **record} for record in records]


def _capacities(
    strategy: str, settings: Iterable[tuple[str, Response]], question: CapacityQuestion
) -> Iterator[Capacity]:
    """The capacity of each setting that reaches the required success at some load."""
    server = question.server
    # Little's law gives the number of other streams that an arriving request finds.
    others = np.geomspace(0.01, max(server.most_streams - 1, 0.01), _LOADS_TRIED)
    token_s = np.array([server.slowdown.token_s(1 + each) for each in others])
    shares = (np.arange(_DEADLINE_QUANTILES) + 0.5) / _DEADLINE_QUANTILES
    time_s = np.maximum(question.deadline.quantile(shares) - server.first_token_s, 0)
    allowances = time_s / token_s[:, None]

    for name, response in settings:
        success, tokens = (each.mean(axis=1) for each in response(allowances))
        stay_s = np.maximum(server.first_token_s + tokens * token_s, math.ulp(1))
        all_rates = others / stay_s
        curve = np.column_stack([all_rates, success])[::_CURVE_STRIDE]
        rates = np.where(success >= question.success, all_rates, 0)
        best = int(rates.argmax())
        if rates[best] > 0:
            yield Capacity(
                strategy=strategy,
                setting=name,
                requests_per_s=float(rates[best]),
                streams=float(others[best]),
                mean_tokens=float(tokens[best]),
                is_at_limit=best == len(others) - 1,
                curve=tuple((rate, share) for rate, share in curve.tolist()),
            )


def capacities_from_probes(stopping: Stopping, question: CapacityQuestion) -> Capacities:
    """The capacity under each strategy, from replaying the stop rules under the deadlines."""
    traces = stopping.traces
    needed = (traces.caps + traces.brief_tokens).astype(np.float64)

    def governed(cap: int, threshold: float | None) -> Response:
        outcomes = traces.outcomes(threshold)
        within = traces.caps <= cap
        success = outcomes.correct.mean(axis=0)
        return _cut_in_time(needed[within], success[within], outcomes.tokens.mean(axis=0)[within])

    plain = traces.outcomes(None)
    caps = [
        _Replies(f"a budget of {cap:,}", plain.correct[:, column], plain.tokens[:, column])
        for column, cap in enumerate(traces.caps)
    ]
    rules = stopping.frontier if stopping.pays else [stopping.chosen.rule]
    by_strategy = [
        question.best("fixed", [(cap.name, _not_cut(cap)) for cap in caps]),
        question.best("cut", [(_UNCAPPED, governed(traces.caps[-1], None))]),
        question.best(
            "policy", [(str(rule), governed(rule.cap, rule.threshold)) for rule in rules]
        ),
    ]
    return Capacities(question, by_strategy)


def capacities_from_trials(
    trials: Trials, best: Budget, model: str | None, question: CapacityQuestion
) -> Capacities:
    """The capacity under each strategy, from one model's trials.

    The strategies that cut thinking use only the budgets with the same ending as `best`.
    """
    frame = trials.frame.filter(pl.col("model").eq_missing(model), pl.col("error").is_null())
    if frame.is_empty() or frame["output_tokens"].has_nulls():
        raise InputError('`capacity` needs the "output_tokens" of every trial; add that column.')
    caps = dict(sorted(_caps(frame), key=lambda pair: pair[0]))
    fixed = question.best("fixed", [(cap.name, _not_cut(cap)) for cap in caps.values()])

    cuttable = [
        cap for budget, cap in caps.items() if budget.label is None and budget.ending is best.ending
    ]
    if len(cuttable) < 2:
        return Capacities(question, [fixed])
    needed: Floats = np.maximum.accumulate(
        [np.quantile(cap.tokens, _LONG_REPLY_QUANTILE) for cap in cuttable]
    )
    success = np.array([cap.correct.mean() for cap in cuttable])
    tokens = np.array([cap.tokens.mean() for cap in cuttable])
    governed = [
        (cap.name, _cut_in_time(needed[:count], success[:count], tokens[:count]))
        for count, cap in enumerate(cuttable, start=1)
    ]
    cut = question.best("cut", governed[-1:])
    return Capacities(question, [fixed, cut, question.best("policy", governed)])


def _caps(frame: pl.DataFrame) -> Iterator[tuple[Budget, _Replies]]:
    """Group the trials by budget and ending, and yield each budget with its replies."""
    for (amount, ending), rows in frame.group_by("budget", "ending"):
        budget = Budget.parse(str(amount), "A trial").with_ending(ending)
        correct = rows["correct"].cast(pl.Float64).to_numpy()
        yield budget, _Replies(f"a budget of {budget}", correct, rows["output_tokens"].to_numpy())
