"""A server's capacity: the most requests a second at a required rate of right, on-time replies.

This is a model of the steady state. With some number of streams, a token takes a known time, so
each deadline allows a known number of tokens, which gives the success and the mean tokens. By
Little's law the arrival rate is then the streams, over the time that a request stays. The capacity
is the highest such rate at which the success still holds. Bursts are left out.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import polars as pl

from thinkclock.core.budgets import Budget
from thinkclock.core.deadlines import Deadline
from thinkclock.core.errors import InputError
from thinkclock.core.policy import FittedRule
from thinkclock.core.reply import Floats
from thinkclock.core.time import BatchSlowdown, Speed
from thinkclock.core.trials import TASK, Trials
from thinkclock.planning.estimators import ROUNDING_ERROR
from thinkclock.planning.results import Best
from thinkclock.planning.stopping import Stopping

_MOST_STREAMS = 10_000
_LOADS_TRIED = 400
_CURVE_STRIDE = 5
"""The chart keeps one in this many of the loads that are tried."""
_DEADLINE_QUANTILES = 41

Response: TypeAlias = Callable[[Floats], tuple[Floats, Floats]]
"""Maps token allowances (the tokens that fit in a deadline) to success rates and mean tokens."""

Choice: TypeAlias = Budget | FittedRule
"""What limits the thinking: a budget that was tried, or a stop rule."""

_UNCAPPED = "no cap"
_LONG_REPLY_QUANTILE = 0.95


@dataclass(frozen=True)
class Server:
    """A server's speed under any load.

    Attributes:
        slowdown: Its time per output token, as a function of the concurrent streams.
        first_token_s: Its time to first token.
        most_streams: The highest load that was measured, past which nothing is claimed.
        name: What tells it from the others of its benchmark, if there are any.
        loads: The names of the benchmark's loads on it.
    """

    slowdown: BatchSlowdown
    first_token_s: float = 0.0
    most_streams: float = _MOST_STREAMS
    name: str = ""
    loads: tuple[str, ...] = ()

    @classmethod
    def all_of_benchmark(cls, speeds: Sequence[Speed]) -> list["Server"]:
        """A benchmark's first server, and any others that were timed at enough loads."""
        names = dict.fromkeys(speed.server for speed in speeds)
        first, *others = (cls._fitted(name, speeds) for name in names)
        if first is None:
            which = f" for {speeds[0].server}" if speeds[0].server else ""
            raise InputError(
                "`capacity` needs the speed at two or more loads, and `speed` has no such pair"
                f'{which}; benchmark several rates, or give `latency="10ms"` and '
                '`per_stream="0.25ms"`.'
            )
        return [first, *filter(None, others)]

    @classmethod
    def _fitted(cls, name: str, speeds: Sequence[Speed]) -> "Server | None":
        """Fit the slowdown to one server's loads, where under 5% failed. None if too few did."""
        own = [speed for speed in speeds if speed.server == name]
        sound = [speed for speed in own if speed.streams and speed.failed < 0.05]
        points = [(max(1.0, speed.streams or 0), speed.per_token.median_s) for speed in sound]
        slowdown = BatchSlowdown.fit(points)
        if slowdown is None:
            return None
        first_token_s = float(np.median([speed.first_token.median_s for speed in sound]))
        most_streams = max(streams for streams, _ in points)
        return cls(slowdown, first_token_s, most_streams, name, tuple(each.load for each in own))


class _Replies(NamedTuple):
    """The replies under one fixed budget.

    Attributes:
        correct: For each reply, 1 if it is right.
        tokens: For each, all that it wrote.
        weights: For each, its share of the whole, such that every task counts alike.
    """

    correct: Floats
    tokens: Floats
    weights: Floats


class _Setting(NamedTuple):
    """One thing that a strategy can be set to, and how replies then fare."""

    name: str
    choice: Choice
    response: Response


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
        choice: The budget or rule that `setting` names.
    """

    strategy: str
    setting: str | None = None
    requests_per_s: float = 0.0
    streams: float | None = None
    mean_tokens: float | None = None
    is_at_limit: bool = False
    curve: tuple[tuple[float, float], ...] = ()
    choice: Choice | None = None

    def record(self) -> dict[str, Any]:
        """The capacity as JSON, whose key for the strategy is `way`."""
        record = dict(vars(self))
        del record["choice"]
        return {"way": record.pop("strategy"), **record}


def _not_cut(cap: _Replies) -> Response:
    """With no governor, a late reply fails, and its caller disconnects at the deadline."""
    order = cap.tokens.argsort()
    tokens = cap.tokens[order]
    share_within, right_within, tokens_within = (
        np.concatenate([[0], (cap.weights * each)[order].cumsum()])
        for each in (1, cap.correct, cap.tokens)
    )

    def response(allowances: Floats) -> tuple[Floats, Floats]:
        in_time = tokens.searchsorted(allowances, side="right")
        late_share = 1 - share_within[in_time]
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

    def best(self, strategy: str, settings: Iterable[_Setting]) -> Capacity:
        """The highest capacity among a strategy's named settings."""
        found = _capacities(strategy, settings, self)
        return max(found, key=lambda each: each.requests_per_s, default=Capacity(strategy))


@dataclass(frozen=True)
class Capacities:
    """A question of capacity, and its answer under each strategy.

    Attributes:
        question: What was asked.
        by_strategy: The answer under each.
        highest: The highest of those whose setting is within the limits. A tie goes to the later.
        of_budget: The capacity of the budget that a plan on trials chose, as a fixed budget.
        best: The plan's choice on this server, which that is for.
    """

    question: CapacityQuestion
    by_strategy: Sequence[Capacity]
    highest: Capacity
    of_budget: Capacity | None = None
    best: Best | None = None

    @property
    def is_reached(self) -> bool:
        """Whether any setting within the limits reaches the target success, at some load."""
        return any(each and each.choice is not None for each in (self.highest, self.of_budget))

    @classmethod
    def of(
        cls,
        question: CapacityQuestion,
        by_strategy: Sequence[Capacity],
        allowed: Collection[Choice],
    ) -> "Capacities":
        """The answers, given the settings that are within the limits."""
        within = [each for each in reversed(by_strategy) if each.choice in allowed]
        highest = max(within, key=lambda each: each.requests_per_s, default=Capacity("policy"))
        return cls(question, by_strategy, highest)


def _capacities(
    strategy: str, settings: Iterable[_Setting], question: CapacityQuestion
) -> Iterator[Capacity]:
    """The capacity of each setting that reaches the required success at some load."""
    server = question.server
    # Little's law gives the number of other streams that an arriving request finds.
    others = np.geomspace(0.01, max(server.most_streams - 1, 0.01), _LOADS_TRIED)
    token_s = np.array([server.slowdown.token_s(1 + each) for each in others])
    shares = (np.arange(_DEADLINE_QUANTILES) + 0.5) / _DEADLINE_QUANTILES
    time_s = np.maximum(question.deadline.quantile(shares) - server.first_token_s, 0)
    allowances = time_s / token_s[:, None]

    for name, choice, response in settings:
        success, tokens = (each.mean(axis=1) for each in response(allowances))
        stay_s = np.maximum(server.first_token_s + tokens * token_s, math.ulp(1))
        all_rates = others / stay_s
        curve = np.column_stack([all_rates, success])[::_CURVE_STRIDE]
        rates = np.where(success >= question.success - ROUNDING_ERROR, all_rates, 0)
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
                choice=choice,
            )


def capacities_from_probes(stopping: Stopping, question: CapacityQuestion) -> Capacities:
    """The capacity under each strategy, from replaying the stop rules under the deadlines."""
    traces = stopping.traces
    needed = (traces.caps + traces.brief_tokens).astype(np.float64)
    attempts = np.bincount(traces.task_of)
    weights = 1 / (attempts[traces.task_of] * len(attempts))

    def governed(name: str, rule: FittedRule) -> _Setting:
        outcomes = traces.outcomes(rule.threshold)
        within = traces.caps <= rule.cap
        success, tokens = (weights @ each[:, within] for each in outcomes[:2])
        return _Setting(name, rule, _cut_in_time(needed[within], success, tokens))

    plain = traces.outcomes(None)
    fixed = [
        _Setting(f"a budget of {rule.cap:,}", rule, _not_cut(_Replies(correct, tokens, weights)))
        for rule, correct, tokens in zip(
            stopping.fixed, plain.correct.T, plain.tokens.T, strict=True
        )
        if stopping.allows(rule)
    ]
    by_strategy = [
        question.best("fixed", fixed),
        question.best("cut", [governed(_UNCAPPED, stopping.fixed[-1])]),
        question.best("policy", [governed(str(rule), rule) for rule in stopping.frontier]),
    ]
    allowed = [rule for rule in (*stopping.fixed, *stopping.frontier) if stopping.allows(rule)]
    return Capacities.of(question, by_strategy, allowed)


def capacities_from_trials(
    trials: Trials,
    model: str | None,
    best: Budget,
    allowed: Collection[Budget],
    question: CapacityQuestion,
) -> Capacities:
    """The capacity under each strategy, from one model's trials.

    Args:
        trials: The trials. One that ended in an error fails, as it does in a plan.
        model: The model.
        best: Its chosen budget. The strategies that cut thinking keep to that one's ending.
        allowed: Its budgets that are within the limits.
        question: What is asked.
    """
    frame = trials.frame.filter(pl.col("model").eq_missing(model))
    tokens_of_those_that_ran = frame.filter(pl.col("error").is_null())["output_tokens"]
    if tokens_of_those_that_ran.is_empty() or tokens_of_those_that_ran.has_nulls():
        raise InputError('`capacity` needs the "output_tokens" of every trial; add that column.')
    caps = dict(sorted(_caps(frame), key=lambda pair: pair[0]))
    fixed = {each: _Setting(f"a budget of {each}", each, _not_cut(caps[each])) for each in caps}
    by_strategy = [question.best("fixed", [fixed[each] for each in caps if each in allowed])]

    cuttable = [each for each in caps if each.label is None and each.ending is best.ending]
    if len(cuttable) > 1:
        replies = [caps[each] for each in cuttable]
        needed: Floats = np.maximum.accumulate(
            [np.quantile(cap.tokens, _LONG_REPLY_QUANTILE) for cap in replies]
        )
        success = np.array([cap.weights @ cap.correct for cap in replies])
        tokens = np.array([cap.weights @ cap.tokens for cap in replies])
        governed = [
            fixed[each]._replace(response=_cut_in_time(needed[:end], success[:end], tokens[:end]))
            for end, each in enumerate(cuttable, start=1)
        ]
        by_strategy += [
            question.best("cut", governed[-1:]),
            question.best("policy", [each for each in governed if each.choice in allowed]),
        ]
    of_budget = question.best("fixed", [fixed[best]])
    return replace(Capacities.of(question, by_strategy, allowed), of_budget=of_budget)


def _caps(frame: pl.DataFrame) -> Iterator[tuple[Budget, _Replies]]:
    """Group the trials by budget and ending, and yield each budget with its replies."""
    is_right = pl.col("error").is_null() & pl.col("answered").fill_null(True) & pl.col("correct")
    for (amount, ending), rows in frame.group_by("budget", "ending"):
        correct, tokens, weights = rows.select(
            is_right.fill_null(False).cast(pl.Float64),
            pl.col("output_tokens").fill_null(0),
            weight=1 / (pl.len().over(TASK) * pl.struct(TASK).n_unique()),
        )
        budget = Budget.parse(str(amount), "A trial").with_ending(ending)
        yield budget, _Replies(correct.to_numpy(), tokens.to_numpy(), weights.to_numpy())
