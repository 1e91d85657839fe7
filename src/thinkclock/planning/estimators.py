"""Unbiased pass^k and pass@k, and their intervals. The task is the unit: attempts are correlated.

`chance` has a row for each task and a column for each attempt: the chance that the attempt is
right and on time. Each estimate is the mean over all k-subsets of the attempts, in closed form.
"""

from functools import cache, lru_cache, reduce

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, ndtri, stdtrit

from thinkclock.core.reply import Floats

ALPHA = 0.05
"""The significance level of every confidence interval and test."""
ROUNDING_ERROR = 1e-12
"""The relative tolerance within which two scores count as equal."""
_Z = float(ndtri(1 - ALPHA / 2))
_ENOUGH_DRAWS = 4_000_000
_FEWEST_RESAMPLES = 20
_COUNTS_AT_ONCE = 2_000_000
"""Resamples are made in batches of about this many numbers, to bound the memory."""
_MOST_EXACT_GAPS = 100
"""With more tasks that differ, the normal approximation stands in for the exact sign-flip test."""
_GAP_LEVELS = 60
"""That test rounds each gap to this many parts of the largest, so that it can count by sums."""


def pass_all(chance: Floats, k: int, *, independent: bool) -> Floats:
    """pass^k for each task: the chance that all of k attempts succeed.

    Attempts that share one deadline are not `independent`: a subset succeeds when its least
    likely member does. With a known deadline every chance is 0 or 1, and both forms come to
    C(c, k) / C(n, k) for c successes in n attempts (Yao et al. 2024, tau-bench).
    """
    attempts = chance.shape[1]
    if attempts < k:
        raise ValueError(f"pass^{k} is undefined for {attempts} attempts")
    if independent:
        return _mean_product(chance, k)
    return _mean_minimum(chance, k)


def pass_any(chance: Floats, k: int, *, independent: bool) -> Floats:
    """pass@k for each task: the chance that not all of k attempts fail."""
    all_fail = pass_all(1 - chance, k, independent=independent)
    return np.clip(1 - all_fail, 0, 1)


def chain(pass_1: float, steps: int) -> float:
    """The chance that `steps` decisions, each on a newly drawn task, all succeed."""
    return pass_1**steps


def _mean_minimum(chance: Floats, k: int) -> Floats:
    """For each row, the mean over its k-subsets of the subset's least member."""
    attempts = chance.shape[1]
    if attempts == k:
        # There is only one subset. This is the usual case, and needs no sorting.
        return np.asarray(reduce(np.minimum, chance.T))
    ascending = np.sort(chance, axis=1)
    return np.asarray((ascending * _share_with_least_rank(attempts, k)).sum(axis=1))


@cache
def _share_with_least_rank(n: int, k: int) -> Floats:
    """For each rank i from 0, the share of the k-subsets of n items whose least member has it.

    The other k - 1 members come from the n - 1 - i above, so the share is
    C(n-1-i, k-1) / C(n, k). That is k / n at rank 0, and each later share follows from the one
    before by a ratio, so that no large binomial is ever formed.
    """
    items_above = np.arange(n - 1, 0, -1)
    ratios = np.maximum(items_above - k + 1, 0) / items_above
    return np.cumprod(np.concatenate([[k / n], ratios]))


def _mean_product(chance: Floats, k: int) -> Floats:
    """For each row, the mean over its k-subsets of the product of the subset's members.

    This is the elementary symmetric polynomial e_k over C(n, k). It is built up one attempt at a
    time, and kept as a mean so that it cannot overflow.
    """
    if chance.shape[1] == k:
        return np.asarray(chance.prod(axis=1))
    # means[j] is the mean product of the j-subsets of the attempts seen so far.
    means = np.zeros((k + 1, len(chance)))
    means[0] = 1
    sizes = np.arange(1, k + 1)[:, None]
    for seen, newest in enumerate(chance.T, start=1):
        # A share j / seen of the j-subsets hold the newest attempt, beside j - 1 earlier ones.
        share_with_newest = np.minimum(sizes / seen, 1)
        mean_with_newest = means[:-1] * newest
        means[1:] += share_with_newest * (mean_with_newest - means[1:])
    return np.asarray(means[k])


def interval(scores: Floats) -> tuple[float, float]:
    """A 95% interval for the mean of task scores in [0, 1] (Agresti and Coull 1998).

    Scores between 0 and 1 vary less than coin flips, so they count as more flips: for n scores
    with mean q and variance v, the effective number is n q (1 - q) / v.
    """
    # One added 0 and one added 1 keep the variance above zero when all tasks agree.
    padded = np.concatenate([scores, [0.0, 1.0]])
    flips = len(scores) * padded.mean() * (1 - padded.mean()) / padded.var()
    adjusted_flips = flips + _Z**2
    centre = (scores.mean() * flips + _Z**2 / 2) / adjusted_flips
    half_width = _Z * np.sqrt(centre * (1 - centre) / adjusted_flips)
    return max(0.0, float(centre - half_width)), min(1.0, float(centre + half_width))


def t_interval(values: Floats) -> tuple[float, float] | None:
    """Student's 95% interval for the mean of some values. None if there are fewer than two."""
    if len(values) < 2:
        return None
    critical_t = stdtrit(len(values) - 1, 1 - ALPHA / 2)
    half_width = critical_t * values.std(ddof=1) / np.sqrt(len(values))
    return float(values.mean() - half_width), float(values.mean() + half_width)


def sign_flip_p(gaps: Floats) -> float:
    """The one-sided p-value of paired gaps: the chance of so high a sum, were each sign a coin's.

    This is Fisher's exact randomisation test. On gaps of 1 and -1 it is McNemar's exact test.

    >>> sign_flip_p(np.array([1.0] * 4 + [0.0] * 26))
    0.0625
    """
    gaps = gaps[np.abs(gaps) > ROUNDING_ERROR]
    if not len(gaps):
        return 1.0
    if len(gaps) > _MOST_EXACT_GAPS:
        return float(ndtr(-gaps.sum() / np.sqrt(np.square(gaps).sum())))
    sizes = np.rint(np.abs(gaps) / np.abs(gaps).max() * _GAP_LEVELS).astype(int).clip(1)
    # ways[s] counts the choices of signs whose negative sizes add up to s, up to the sum seen.
    ways = np.zeros(sizes[gaps < 0].sum() + 1)
    ways[0] = 1
    for size in sizes:
        ways[size:] = ways[size:] + ways[:-size]
    return float(ways.sum() / 2.0 ** len(sizes))


def gain_interval(gaps: Floats) -> tuple[float, float]:
    """A 95% interval for the mean of paired gaps between rates.

    It is Student's, which is too narrow when few tasks differ. So it is widened to hold 0 unless
    the exact test rules that out too.
    """
    low, high = t_interval(gaps) or (-1.0, 1.0)
    if low > 0 and sign_flip_p(gaps) > ALPHA / 2:
        low = 0.0
    if high < 0 and sign_flip_p(-gaps) > ALPHA / 2:
        high = 0.0
    return max(low, -1.0), min(high, 1.0)


def first_best(values: Floats) -> NDArray[np.intp]:
    """The argmax along the last axis. A tie, to within rounding error, goes to the first."""
    peak = values.max(axis=-1, keepdims=True)
    at_peak = values >= peak * (1 - ROUNDING_ERROR)
    return np.asarray(at_peak.argmax(axis=-1))


def indistinguishable(scores: Floats, best: int, alpha: float = ALPHA) -> NDArray[np.bool_]:
    """Which columns of `scores`, tasks by budgets, are not significantly worse than `best`.

    To be worse, a column has to fail both a one-sided paired t test and the exact sign-flip test,
    with Bonferroni's correction for the number of columns.
    """
    tasks, budgets = scores.shape
    if tasks < 2 or budgets < 2:
        return np.ones(budgets, dtype=bool)
    gaps = scores[:, [best]] - scores
    # A few identical gaps prove little, so floor the variance at what one task with a gap that
    # differs by 1 would give.
    variance = np.maximum(gaps.var(axis=0, ddof=1), 1 / tasks)
    rivals = budgets - 1
    critical_t = stdtrit(tasks - 1, 1 - alpha / rivals)
    margin = critical_t * np.sqrt(variance / tasks)
    is_tied = np.asarray(gaps.mean(axis=0) <= margin)
    for column in np.flatnonzero(~is_tied):
        is_tied[column] = sign_flip_p(gaps[:, column]) > alpha / rivals
    return is_tied


def out_of_bag(scores: Floats, resamples: int, seed: int) -> float | None:
    """The out-of-bag score of picking the best column of `scores`, tasks by budgets.

    Each bootstrap resample chooses on the tasks that it drew, and is scored on the rest. None if
    no task was ever left out.
    """
    tasks = len(scores)
    # The estimate's noise falls with the tasks as it does with the resamples.
    resamples = min(resamples, max(_FEWEST_RESAMPLES, _ENOUGH_DRAWS // tasks))
    unseen_score = 0.0
    unseen_tasks = 0.0
    for times_drawn in _batches_of_resamples(tasks, resamples, seed):
        chosen = first_best(times_drawn @ scores)
        unseen = times_drawn == 0
        unseen_by_budget = unseen @ scores
        unseen_score += unseen_by_budget[np.arange(len(chosen)), chosen].sum()
        unseen_tasks += np.count_nonzero(unseen)
    if not unseen_tasks:
        return None
    return float(unseen_score / unseen_tasks)


@lru_cache(maxsize=1)
def _batches_of_resamples(tasks: int, resamples: int, seed: int) -> list[NDArray[np.uint8]]:
    """All the resamples of a seed. They are kept, as each plan of a report draws the same."""
    rng = np.random.default_rng(seed)
    size = max(1, _COUNTS_AT_ONCE // tasks)
    return [_resample(rng, tasks, min(size, resamples - at)) for at in range(0, resamples, size)]


def _resample(rng: np.random.Generator, tasks: int, resamples: int) -> NDArray[np.uint8]:
    """Resamples by tasks: how often each task comes up in `tasks` draws with replacement."""
    draws = rng.integers(tasks, size=(resamples, tasks))
    # Offset each resample into its own range of bins, so that one bincount covers them all.
    draws += tasks * np.arange(resamples)[:, None]
    counts = np.bincount(draws.ravel(), minlength=resamples * tasks)
    return counts.reshape(resamples, tasks).astype(np.uint8)
