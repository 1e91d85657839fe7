"""Governed requests against the control: how far their means differ, with 95% intervals.

Arms are compared only within a stratum, which is one model under one `share`. Otherwise a share
that was raised on a busy day would make the governed arm look like that day. The variance is a
jackknife over clusters of sessions, since one user's requests are not independent.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy.special import stdtrit

from thinkclock.core.notices import Notice
from thinkclock.core.records import Arm
from thinkclock.core.reply import Floats
from thinkclock.planning.estimators import ALPHA

TOLERANCE = 0.02
"""A loss of accuracy that is shown to be under this counts as none."""
_FEWEST_CLUSTERS = 3
"""An arm with fewer sessions than this in a stratum shows nothing of how sessions vary."""
_WIDE_GAP = 0.1
_ARMS = (Arm.GOVERNED, Arm.CONTROL)


@dataclass(frozen=True)
class Difference:
    """The governed arm's mean minus the control's.

    Attributes:
        governed, control: The two means, with the strata weighted by their governed requests.
        difference: The first minus the second.
        low, high: The 95% interval of that.
        requests: The governed requests in the strata that could be compared. For tokens and
            dollars, that leaves out those that failed, which saved nothing.
    """

    governed: float
    control: float
    difference: float
    low: float
    high: float
    requests: int

    @property
    def is_clear(self) -> bool:
        """Whether its interval leaves out 0."""
        return self.low > 0 or self.high < 0

    def times_more_needed(self) -> float:
        """How many times as much data again would narrow its interval to TOLERANCE each way."""
        return max(0.0, ((self.high - self.low) / 2 / TOLERANCE) ** 2 - 1)


def difference(
    clusters: pl.DataFrame, total: str, count: str, *, is_rate: bool = False
) -> Difference | None:
    """Compare the arms on the mean `total / count`. None if no stratum has enough of both.

    Args:
        clusters: A row for each `model`, `share`, `arm` and `cluster`, with its `requests`,
            and how many of them `ran` without failing.
        total: The column with the sum of what is compared.
        count: The column with the number of requests in that sum.
        is_rate: Whether each request gives from 0 to 1.
    """
    width = int(clusters.select(pl.col("cluster").max()).item()) + 1
    weights, totals, counts = [], [], []
    for _, stratum in clusters.group_by("model", "share", maintain_order=True):
        stratum_counts = _by_arm_and_cluster(stratum, count, width)
        if np.count_nonzero(stratum_counts, axis=1).min() >= _FEWEST_CLUSTERS:
            governed = stratum.filter(arm=Arm.GOVERNED.value)
            weights.append(governed["requests" if is_rate else "ran"].sum())
            totals.append(_by_arm_and_cluster(stratum, total, width))
            counts.append(stratum_counts)
    if not any(weights):
        return None
    return _compare(np.array(weights, float), np.array(totals), np.array(counts), is_rate)


def losing_scenarios(cells: pl.DataFrame) -> Iterator[Notice]:
    """A warning for each scenario in which the governed arm does far worse than the control.

    The whole can hide that, if the scenario is small. Its sessions are not kept apart, and many
    scenarios are looked at, so it takes a wide gap and four standard errors.
    """
    rates = {"on time": ("on_time", "timed"), "right": ("correct", "feedback")}
    for (scenario,), rows in cells.drop_nulls("scenario").group_by("scenario", maintain_order=True):
        arms = [rows.filter(arm=arm.value) for arm in _ARMS]
        for what, (total, count) in rates.items():
            totals, counts = (
                np.array([arm[name].sum() for arm in arms]) for name in (total, count)
            )
            if not counts.all():
                continue
            governed, control = totals / counts
            pooled = totals.sum() / counts.sum()
            standard_error = math.sqrt(pooled * (1 - pooled) * (1 / counts).sum())
            if control - governed > max(_WIDE_GAP, 4 * standard_error):
                shares = {"governed": float(governed), "control": float(control)}
                yield Notice("scenario_loses", scenario=scenario, what=what, **shares)


def _by_arm_and_cluster(stratum: pl.DataFrame, column: str, width: int) -> Floats:
    values = np.zeros((len(_ARMS), width))
    for row, arm in zip(values, _ARMS, strict=True):
        of_arm = stratum.filter(arm=arm.value)
        row[of_arm["cluster"].to_numpy()] = of_arm[column].to_numpy()
    return values


def _compare(requests: Floats, totals: Floats, counts: Floats, is_rate: bool) -> Difference:
    """The difference, from arrays of strata by arms by clusters, and each stratum's weight."""
    weights = requests / requests.sum()
    arm_totals, arm_counts = totals.sum(axis=2), counts.sum(axis=2)
    governed, control = weights @ (arm_totals / arm_counts)

    without_each = (arm_totals[..., None] - totals) / (arm_counts[..., None] - counts)
    gaps = weights @ (without_each[:, 0] - without_each[:, 1])
    variance = float(((gaps - (governed - control)) ** 2).sum())
    if is_rate:
        # Where every answer is right the jackknife gives 0, so one right and one wrong answer are
        # added to each arm (Agresti and Caffo, 2000), and the larger variance counts.
        rates = (arm_totals + 1) / (arm_counts + 2)
        binomial = (rates * (1 - rates) / (arm_counts + 2)).sum(axis=1)
        variance = max(variance, float(weights**2 @ binomial))

    # A few large sessions are worth fewer clusters than they number (Kish's effective size).
    sizes = np.tensordot(weights, counts / arm_counts[..., None], axes=1)
    effective_clusters = (1 / (sizes**2).sum(axis=1)).min()
    margin = float(stdtrit(max(1.0, effective_clusters - 1), 1 - ALPHA / 2)) * math.sqrt(variance)
    gap = float(governed - control)
    low, high = gap - margin, gap + margin
    if is_rate:
        low, high = max(low, -1.0), min(high, 1.0)
    return Difference(float(governed), float(control), gap, low, high, int(requests.sum()))
