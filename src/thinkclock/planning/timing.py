"""Success and reply times under a clock, averaged over the deadline and the jitter.

Attempts at one task may share a random deadline or a random speed, so they succeed or fail
together. The way round that is to fix what they share at each value that it can take, apply the
estimators there, and average. Nothing is sampled.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, ndtri, roots_legendre

from thinkclock.core.deadlines import Deadline, Known, Observed
from thinkclock.core.reply import Floats
from thinkclock.core.time import TOLERANCE_S
from thinkclock.planning.estimators import ROUNDING_ERROR, pass_all, pass_any

_LEAST_SIGMA = 1e-12
"""The floor on sigma, to avoid dividing by 0."""
_LEAST_CHARGE_S = 1e-300
"""The floor on a time, to avoid log(0)."""
_MOST_EXACT_DEADLINES = 2048
"""Up to this many distinct observed deadlines are summed one by one, not integrated."""
_FEWEST_NODES = 96
_MOST_NODES = 1024
_NODES_AT_SIGMA_1 = 16

_LEAST_MEDIAN_S = 1e-12
"""The floor on a median, which bounds the range that a quantile is searched in."""
_LOG_PRECISION = 1e-7


@dataclass(frozen=True)
class Draws:
    """What the attempts at one task have in common.

    Attributes:
        redraw_deadlines: Whether each attempt draws a deadline of its own, not one for the task.
        shared_jitter: Whether the attempts share one draw of the speed, not one each.
    """

    redraw_deadlines: bool = False
    shared_jitter: bool = False


class Situation(NamedTuple):
    """One value of the random deadline or speed that a task's attempts share, to condition on.

    Attributes:
        weight: Its chance. The weights of all situations add up to 1.
        on_time: Each attempt's chance to be on time, given it.
        independent: Whether the attempts are then independent. If not, they still share one
            random number, so that whenever a slower attempt is on time a quicker one is too.
    """

    weight: float
    on_time: Floats
    independent: bool


class Rates(NamedTuple):
    """The rates that depend on the clock, as arrays of one shape with an entry for each task.

    Attributes:
        pass_1: The chance that one attempt is right and on time.
        pass_k: The chance that all of k attempts are.
        pass_at_k: The chance that at least one of k is.
        on_time: The chance that one attempt is on time, right or not.
    """

    pass_1: Floats
    pass_k: Floats
    pass_at_k: Floats
    on_time: Floats


def rates(right: NDArray[np.bool_], timings: Iterator[Situation], k: int) -> Rates:
    """The rates of each task. `right` is tasks by attempts: whether each answer was right."""
    totals = np.zeros((len(Rates._fields), len(right)))
    for weight, on_time, independent in timings:
        chance = np.where(right, on_time, 0.0)
        given_situation = Rates(
            pass_1=chance.mean(axis=1),
            pass_k=pass_all(chance, k, independent=independent),
            pass_at_k=pass_any(chance, k, independent=independent),
            on_time=on_time.mean(axis=1),
        )
        for total, rate in zip(totals, given_situation, strict=True):
            total += weight * rate
    # Rounding can carry a sum of weights just past 1.
    return Rates(*np.minimum(totals, 1))


def situations(
    charge_s: Floats, sigma: Floats | None, deadline: Deadline, draws: Draws
) -> Iterator[Situation]:
    """The situations to average over, for attempts with these charges.

    With jitter, `charge_s` holds the medians of lognormal times and `sigma` their spread.
    Without, `sigma` is None, and one situation is exact.
    """
    # Drawing a known deadline again changes nothing.
    own_deadlines = draws.redraw_deadlines and not isinstance(deadline, Known)
    if sigma is None:
        yield Situation(1.0, deadline.survival(charge_s), independent=own_deadlines)
        return
    sigma = np.maximum(np.nan_to_num(sigma), _LEAST_SIGMA)
    if own_deadlines and draws.shared_jitter:
        yield from _at_each_speed(charge_s, sigma, deadline)
    elif own_deadlines:
        # Nothing is shared.
        yield Situation(1.0, _chance_on_time(charge_s, sigma, deadline), independent=True)
    elif draws.shared_jitter:
        # Both are shared, so the attempts are on time in the order of their charges.
        yield Situation(1.0, _chance_on_time(charge_s, sigma, deadline), independent=False)
    else:
        yield from _at_each_deadline(charge_s, sigma, deadline)


@cache
def unit_nodes(count: int) -> tuple[Floats, Floats]:
    """Gauss-Legendre nodes and weights on (0, 1), to average over a distribution's quantiles."""
    nodes, weights = roots_legendre(count)
    return (nodes + 1) / 2, weights / 2


def _at_each_speed(charge_s: Floats, sigma: Floats, deadline: Deadline) -> Iterator[Situation]:
    """Condition on the shared jitter. Each attempt then draws its own deadline."""
    for quantile, weight in zip(*unit_nodes(_MOST_NODES), strict=True):
        jittered_s = charge_s * np.exp(sigma * ndtri(quantile))
        yield Situation(weight, deadline.survival(jittered_s), independent=True)


def _at_each_deadline(charge_s: Floats, sigma: Floats, deadline: Deadline) -> Iterator[Situation]:
    """Condition on the shared deadline. Each attempt then draws its own lognormal latency."""
    log_charge = np.log(np.maximum(charge_s, _LEAST_CHARGE_S))
    for deadline_s, weight in _deadline_nodes(deadline, float(np.median(sigma))):
        z_score = (np.log(deadline_s + TOLERANCE_S) - log_charge) / sigma
        yield Situation(weight, ndtr(z_score), independent=True)


def _chance_on_time(charge_s: Floats, sigma: Floats, deadline: Deadline) -> Floats:
    """Each attempt's chance to be on time, over both the deadline and the jitter."""
    chance = np.zeros_like(sigma)
    for situation in _at_each_deadline(charge_s, sigma, deadline):
        chance += situation.weight * situation.on_time
    return chance


def chance_on_time_between(
    charge_s: Floats, sigma: Floats | None, deadline: Deadline, from_s: Floats, until_s: Floats
) -> Floats:
    """Each attempt's chance that it is on time, and that its deadline falls in its window."""
    if sigma is None:
        needed_s = np.maximum(charge_s, from_s)
        return (deadline.survival(needed_s) - deadline.survival(until_s)).clip(0)
    sigma = np.maximum(np.nan_to_num(sigma), _LEAST_SIGMA)
    chance = np.zeros_like(sigma)
    nodes = _deadline_nodes(deadline, float(np.median(sigma)))
    at_nodes = _at_each_deadline(charge_s, sigma, deadline)
    for (deadline_s, weight), situation in zip(nodes, at_nodes, strict=True):
        left_s = deadline_s + TOLERANCE_S
        chance += weight * situation.on_time * ((from_s <= left_s) & (left_s < until_s))
    return chance


def _deadline_nodes(deadline: Deadline, sigma: float) -> Iterator[tuple[float | Floats, float]]:
    """Quadrature nodes and weights for integrating over the deadline, at this jitter."""
    if isinstance(deadline, Known):
        return iter([(deadline.seconds, 1.0)])
    if isinstance(deadline, Observed):
        seconds, counts = np.unique(deadline.seconds, return_counts=True)
        if len(seconds) <= _MOST_EXACT_DEADLINES:
            return zip(seconds, counts / counts.sum(), strict=True)
    # Less jitter makes a sharper step in the integrand, which takes more nodes.
    count = int(np.clip(_NODES_AT_SIGMA_1 / sigma, _FEWEST_NODES, _MOST_NODES))
    quantiles, weights = unit_nodes(count)
    return zip(deadline.quantile(quantiles), weights, strict=True)


class Times(NamedTuple):
    """The latency of one budget's replies, in seconds.

    Attributes:
        mean_s: The mean of the times that are known, if any is.
        p50_s, p95_s: The median and p95; None if too many replies have no known time.
    """

    mean_s: float | None = None
    p50_s: float | None = None
    p95_s: float | None = None


def times_of(seconds: Floats, sigma: Floats | None, weights: Floats) -> Times:
    """The mean and percentiles of some times. See `time_within` for the arguments."""
    known = ~np.isnan(seconds)
    if not known.any():
        return Times()
    expected_s = seconds if sigma is None else seconds * np.exp(sigma**2 / 2)
    return Times(
        mean_s=float(np.average(expected_s[known], weights=weights[known])),
        p50_s=time_within(0.5, seconds, sigma, weights),
        p95_s=time_within(0.95, seconds, sigma, weights),
    )


def time_within(
    share: float, seconds: Floats, sigma: Floats | None, weights: Floats
) -> float | None:
    """The weighted `share` quantile of some latencies; None if too many are unknown.

    It is not interpolated, so it is within a deadline exactly when that share of replies is on
    time.

    Args:
        share: From 0 to 1.
        seconds: Each reply's time; with jitter, the median of a lognormal time. One that is NaN
            is on time for no deadline, and so comes after all the others.
        sigma: The spread of each, or None if there is no jitter.
        weights: How much each reply counts.

    >>> time_within(0.5, np.array([4.0, 1.0, np.nan, 2.0]), None, np.ones(4))
    2.0
    """
    known = ~np.isnan(seconds)
    if not known.any():
        return None
    share_of_known = share * weights.sum() / weights[known].sum()
    if sigma is not None:
        if share_of_known >= 1:
            return None
        shares = weights[known] / weights[known].sum()
        return _jittered_quantile(seconds[known], sigma[known], shares, share_of_known)
    # The weights are summed in floating point, so a share that is met exactly may fall short.
    rank = share_of_known * (1 - ROUNDING_ERROR * len(seconds))
    if rank > 1:
        return None
    return float(np.quantile(seconds[known], rank, weights=weights[known], method="inverted_cdf"))


def _jittered_quantile(medians_s: Floats, sigma: Floats, shares: Floats, share: float) -> float:
    """The `share` quantile of a mixture of lognormals, by root-finding on its CDF."""
    from scipy.optimize import brentq  # slow to load, and needed only with jitter

    log_medians = np.log(np.maximum(medians_s, _LEAST_MEDIAN_S))
    sigma = np.maximum(sigma, _LEAST_SIGMA)

    def excess_share(log_seconds: float) -> float:
        return float(shares @ ndtr((log_seconds - log_medians) / sigma)) - share

    # The mixture's quantile lies between the least and the greatest of its parts'.
    of_parts = log_medians + sigma * ndtri(share)
    root = brentq(excess_share, of_parts.min() - 1, of_parts.max() + 1, xtol=_LOG_PRECISION)
    # Rounded up, so that the share is really reached by then.
    return float(np.exp(root + 2 * _LOG_PRECISION))
