"""The choice of budget for a stated curve of accuracy against budget: integrated, never sampled."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import numpy as np
from scipy.special import ndtri

from thinkclock.core.budgets import MAX_BUDGET, Budget
from thinkclock.core.deadlines import Deadline, Known
from thinkclock.core.errors import InputError, check_range, quoted
from thinkclock.core.reply import Floats, UsageColumns
from thinkclock.core.time import Clock, Paused, RecordedWall, parse_positive
from thinkclock.planning.estimators import ROUNDING_ERROR, chain, first_best
from thinkclock.planning.results import (
    Best,
    Comparison,
    Constraints,
    Plan,
    Question,
    Row,
    with_dominated_marked,
)
from thinkclock.planning.sweep import Mask, needs_deadline
from thinkclock.planning.timing import Situation, Times, situations, times_of, unit_nodes

FORMS = (
    "saturating:192, plateau:192,0.6, overthinking:192,512, table:64=0.2,256=0.6, "
    "or a file with the columns budget and accuracy"
)
MAX_SEARCHED = 131_072
"""The largest budget that is tried on a formula, which has no end of its own."""
_PARAMETER_COUNTS = {"saturating": 1, "plateau": 2, "overthinking": 2}

_DIFFICULTY_NODES = 256
"""The number of quadrature nodes used to integrate over task difficulty."""
_SMALLEST_BATCH = 256
_LARGEST_BATCH = 4096
_LONG_SEARCH = 2048
"""A search that gets this far is worth a look at the whole curve, to see if it can end."""
_SHOWN_BELOW = 8
_SHOWN_ABOVE = 4
"""A search shows the budgets from best / _SHOWN_BELOW to best * _SHOWN_ABOVE."""
_LEAST_SHOWN_END = 8
"""The budgets shown reach at least this far, so that a best of 0 has neighbours."""
_POWERS_OF_TWO = [2**exponent for exponent in range(MAX_BUDGET.bit_length() + 1)]


class Curve(ABC):
    """How the chance of a right answer depends on the tokens spent thinking."""

    @abstractmethod
    def accuracy(self, budget: Floats) -> Floats:
        """The chance of a right answer after thinking for each number of tokens."""

    @property
    def span(self) -> tuple[int, int]:
        """The smallest and largest budget that a search may try."""
        return 0, MAX_SEARCHED


@dataclass(frozen=True)
class Saturating(Curve):
    """B / (B + half): more thinking always helps, by less and less.

    Attributes:
        half: The budget at which half of the answers are right.
    """

    half: float

    def accuracy(self, budget: Floats) -> Floats:
        return budget / (budget + self.half)


@dataclass(frozen=True)
class Plateau(Saturating):
    """The saturating curve, cut off at a ceiling.

    Attributes:
        top: The accuracy that no budget exceeds.
    """

    top: float

    def accuracy(self, budget: Floats) -> Floats:
        return np.minimum(super().accuracy(budget), self.top)


@dataclass(frozen=True)
class Overthinking(Saturating):
    """The saturating curve, where every token also risks spoiling a right answer.

    Attributes:
        peak: The budget after which accuracy falls.
    """

    peak: float

    def accuracy(self, budget: Floats) -> Floats:
        # The slope of log(B / (B + half)) at the peak, which the risk has to cancel there.
        risk_per_token = self.half / (self.peak * (self.peak + self.half))
        return super().accuracy(budget) * np.exp(-risk_per_token * budget)


@dataclass(frozen=True)
class Tabulated(Curve):
    """Linear interpolation between stated points.

    Attributes:
        points: Pairs of budget and accuracy, in order of budget.
    """

    points: tuple[tuple[int, float], ...]

    def __post_init__(self) -> None:
        budgets = [budget for budget, _ in self.points]
        if len(budgets) < 2 or len(set(budgets)) < len(budgets):
            raise InputError("`curve`: a table needs two or more budgets, each listed once.")
        for budget, accuracy in self.points:
            check_range(f"`curve`: the accuracy at {budget}", accuracy, 0, 1)

    def accuracy(self, budget: Floats) -> Floats:
        budgets, accuracies = np.transpose(self.points)
        return np.asarray(np.interp(budget, budgets, accuracies))

    @property
    def span(self) -> tuple[int, int]:
        smallest, _ = self.points[0]
        largest, _ = self.points[-1]
        return smallest, largest


def parse_curve(text: str) -> Curve:
    """The curve that a user wrote, in any form but a file.

    >>> parse_curve("plateau:192,0.6")
    Plateau(half=192.0, top=0.6)
    """
    kind, _, arguments = text.strip().lower().partition(":")
    parts = arguments.split(",")
    if kind == "table" and all(part.count("=") == 1 for part in parts):
        return Tabulated(tuple(sorted(_parse_point(part) for part in parts)))
    if _PARAMETER_COUNTS.get(kind) != len(parts):
        raise InputError(f"`curve`: {quoted(text)} is not a curve or a file; use {FORMS}.")
    parameters = [parse_positive(part, "`curve`", f"a parameter of {kind}") for part in parts]
    if kind == "plateau":
        half, top = parameters
        check_range("`curve`: the top of the plateau", top, 0, 1)
        return Plateau(half, top)
    if kind == "overthinking":
        return Overthinking(*parameters)
    return Saturating(*parameters)


def _parse_point(text: str) -> tuple[int, float]:
    """The tokens and the accuracy of a table's point, written as 256=0.6."""
    budget, _, accuracy = text.partition("=")
    not_a_point = InputError(f"`curve`: {quoted(text)} is not a point; write one as 256=0.6.")
    tokens = Budget.parse(budget, "`curve`").tokens
    if tokens is None:
        raise not_a_point
    try:
        return tokens, float(accuracy)
    except ValueError:
        raise not_a_point from None


@dataclass(frozen=True)
class Simulator:
    """Answers questions about tasks that follow a curve and spend their whole budget.

    Attributes:
        curve: The accuracy of a task of median difficulty, at each budget.
        difficulty: A task needs a lognormal multiple of the curve's tokens, with this sigma.
        budgets: The numbers of tokens to compare. None searches every whole number.
    """

    curve: Curve
    difficulty: float = 0.0
    budgets: Sequence[int] | None = None

    def solve(self, question: Question) -> Plan:
        """Compare the budgets under each of the question's clocks."""
        if RecordedWall() in question.clocks:
            raise InputError(
                'A curve has no recorded times; add `latency="20ms"` for the wall clock.'
            )
        budgets = self.budgets
        if not budgets:
            bests = [self._search(clock, question) for clock in question.clocks]
            if question.constraints:
                # The best without the limits shows what meeting them costs.
                free = replace(question, constraints=Constraints())
                bests += [self._search(clock, free) for clock in question.clocks]
            budgets = self._budgets_around(bests)
        comparisons = tuple(self._compare(budgets, clock, question) for clock in question.clocks)
        return Plan(question, comparisons)

    def pass_k(self, budgets: Floats, clock: Clock, question: Question, k: int) -> Floats:
        """pass^k at each budget. Being right and being on time are independent, so multiply."""
        return self.all_right(budgets, k) * _all_on_time(budgets, clock, question, k)

    def all_right(self, budgets: Floats, k: int) -> Floats:
        """At each budget, the chance that all of k attempts at one task are right."""
        if not self.difficulty:
            return self.curve.accuracy(budgets) ** k
        # The attempts share their task's difficulty, so the power comes before the mean.
        accuracy, weights = self._accuracy_by_difficulty(budgets)
        return accuracy**k @ weights

    def _accuracy_by_difficulty(self, budgets: Floats) -> tuple[Floats, Floats]:
        """Accuracy as a matrix of budgets by levels of difficulty, and the weight of each level."""
        quantiles, weights = unit_nodes(_DIFFICULTY_NODES if self.difficulty else 1)
        multiple_needed = np.exp(self.difficulty * ndtri(quantiles))
        return self.curve.accuracy(budgets[:, None] / multiple_needed), weights

    def _pass_at_k(self, budgets: Floats, clock: Clock, question: Question) -> Floats:
        """At each budget, the chance that at least one of k attempts is right and on time."""
        accuracy, level_weights = self._accuracy_by_difficulty(budgets)
        total = np.zeros(len(budgets))
        for weight, on_time, independent in _situations(budgets, clock, question):
            if independent:
                any_passes = 1 - (1 - accuracy * on_time[:, None]) ** question.k
                total += (weight * any_passes) @ level_weights
            else:
                # The attempts take the same time, so they are all on time or all late.
                any_right = 1 - (1 - accuracy) ** question.k
                total += weight * on_time * (any_right @ level_weights)
        return total

    def _search(self, clock: Clock, question: Question) -> int:
        """The integer budget with the highest pass^k, by linear search from the smallest."""
        start, last = self.curve.span
        best_budget = start
        best_score = -1.0
        while start <= last:
            # Batches grow, since most searches end early and a long one must still be quick.
            batch_size = min(max(_SMALLEST_BATCH, start), _LARGEST_BATCH)
            budgets = np.arange(start, min(start + batch_size, last + 1), dtype=np.float64)
            on_time = _all_on_time(budgets, clock, question, question.k)
            scores = self.all_right(budgets, question.k) * on_time
            qualifies = _qualifies(budgets, clock, question)
            scores[~qualifies] = 0
            if scores.max() > best_score * (1 + ROUNDING_ERROR):
                best_budget = start + int(first_best(scores))
                best_score = scores.max()
            start += batch_size
            # A larger budget is on time less often still, so could not win even at its most right.
            if not qualifies[-1] or on_time[-1] <= best_score:
                break
            if _LONG_SEARCH <= start <= last <= MAX_SEARCHED:
                most_right = _right_by_budget(self, question.k)[start:].max()
                if on_time[-1] * most_right <= best_score:
                    break
        return best_budget

    def _budgets_around(self, bests: list[int]) -> list[int]:
        """The best budgets, among enough powers of two to show the shape around them."""
        smallest, largest = self.curve.span
        first = max(smallest, min(bests) // _SHOWN_BELOW)
        last = min(largest, max(_LEAST_SHOWN_END, max(bests) * _SHOWN_ABOVE))
        candidates = [*_POWERS_OF_TWO, smallest, largest]
        nearby = [budget for budget in candidates if first <= budget <= last]
        return sorted({*bests, *nearby})

    def _compare(self, budgets: Sequence[int], clock: Clock, question: Question) -> Comparison:
        """A row for each budget under one clock, and the best. Only equal scores are ties."""
        tokens = np.array(budgets, dtype=np.float64)
        right = self.all_right(tokens, 1)
        on_time = _all_on_time(tokens, clock, question, 1)
        pass_1 = right * on_time
        pass_k = self.pass_k(tokens, clock, question, question.k)
        pass_at_k = self._pass_at_k(tokens, clock, question)
        times = [_times(budget, clock) for budget in budgets]
        qualifies = _qualifies(tokens, clock, question)
        rows = [
            Row(
                budget=Budget(budget),
                pass_1=float(pass_1[index]),
                pass_k=float(pass_k[index]),
                pass_at_k=float(pass_at_k[index]),
                wrong=float(1 - right[index]),
                late=float(right[index] - pass_1[index]),
                on_time=float(on_time[index]),
                chain=chain(float(pass_1[index]), question.steps) if question.steps else None,
                mean_tokens=budget,
                p50_seconds=times[index].p50_s,
                p95_seconds=times[index].p95_s,
                qualifies=bool(qualifies[index]),
            )
            for index, budget in enumerate(budgets)
        ]
        # If none qualifies, this is the smallest budget, which is the nearest.
        top = rows[first_best(np.where(qualifies, pass_k, 0))]
        ties = tuple(
            row.arm
            for row in rows
            if row.qualifies and math.isclose(row.pass_k, top.pass_k, rel_tol=ROUNDING_ERROR)
        )
        best = Best(
            arm=top.arm, pass_k=top.pass_k, pass_1=top.pass_1, ties=ties, qualifies=top.qualifies
        )
        curve = partial(self.pass_k, clock=clock, question=question, k=question.k)
        return Comparison(clock, None, with_dominated_marked(rows), best, curve=curve)


@lru_cache(maxsize=2)
def _right_by_budget(simulator: Simulator, k: int) -> Floats:
    """The chance that all of k attempts are right, at every whole budget up to a curve's last."""
    _, last = simulator.curve.span
    batches = np.array_split(np.arange(last + 1.0), last // _LARGEST_BATCH + 1)
    return np.concatenate([simulator.all_right(budgets, k) for budgets in batches])


def _times(budget: int, clock: Clock) -> Times:
    """The mean, p50 and p95 latency of a task that spends this budget. Unknown if paused."""
    if isinstance(clock, Paused):
        return Times()
    usage = UsageColumns.of_tokens(np.array([float(budget)]))
    return times_of(clock.charge_all(usage), clock.spread(usage), np.ones(1))


def _qualifies(budgets: Floats, clock: Clock, question: Question) -> Mask:
    """For each budget, whether it is on time as often as the question asks."""
    if question.constraints.on_time is None:
        return np.ones(len(budgets), dtype=bool)
    return question.constraints.is_often_on_time(_all_on_time(budgets, clock, question, 1))


def _deadline(clock: Clock, question: Question) -> Deadline:
    """The deadline of every simulated task. A paused clock needs none."""
    if isinstance(clock, Paused):
        return Known(math.inf)
    if question.deadlines.default is None:
        raise needs_deadline(clock)
    return question.deadlines.default


def _situations(budgets: Floats, clock: Clock, question: Question) -> Iterator[Situation]:
    """The situations to average over, for one attempt that spends each budget in full."""
    usage = UsageColumns.of_tokens(budgets)
    deadline = _deadline(clock, question)
    return situations(clock.charge_all(usage), clock.spread(usage), deadline, question.draws)


def _all_on_time(budgets: Floats, clock: Clock, question: Question, k: int) -> Floats:
    """At each budget, the chance that all of k attempts at one task are on time."""
    total = np.zeros(len(budgets))
    for weight, on_time, independent in _situations(budgets, clock, question):
        # Attempts that are not independent take the same time, so all are on time or none is.
        total += weight * (on_time**k if independent else on_time)
    # Rounding can carry a sum of weights just past 1.
    return np.minimum(total, 1)
