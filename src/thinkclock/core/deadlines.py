"""Deadlines: known, or drawn from a distribution.

No deadline is ever sampled. Each gives the exact chance of being met, which the planner averages.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr as normal_cdf
from scipy.special import ndtri as normal_quantile

from thinkclock.core.errors import InputError, quoted
from thinkclock.core.notices import Note
from thinkclock.core.reply import Floats
from thinkclock.core.time import TOLERANCE_S, format_duration, parse_duration, parse_positive

FORMS = "5s, 2s..12s, exponential:5s, lognormal:5s,0.6, or a file of observed deadlines"
_SETTING = "`deadline`"


class Deadline(ABC):
    """The seconds allowed from seeing a task to having acted, which may vary between requests.

    A reply that takes exactly as long as its deadline is on time.
    """

    @abstractmethod
    def survival(self, charge_s: Floats) -> Floats:
        """The survival function: P(deadline >= t), for each charged time t in `charge_s`."""

    @abstractmethod
    def quantile(self, share: Floats) -> Floats:
        """The quantile function (inverse CDF), at each probability in `share`."""

    @abstractmethod
    def scaled(self, factor: float) -> "Deadline":
        """A copy of this distribution in which every deadline is `factor` times as long."""


@dataclass(frozen=True)
class Known(Deadline):
    """A fixed deadline, with no randomness.

    Attributes:
        seconds: One deadline for all trials, or an array that holds each trial's own.
    """

    seconds: float | Floats

    def survival(self, charge_s: Floats) -> Floats:
        return (charge_s <= self.seconds + TOLERANCE_S).astype(np.float64)

    def quantile(self, share: Floats) -> Floats:
        # Where each trial has its own deadline, the median stands for them all.
        return np.full_like(share, np.median(self.seconds))

    def scaled(self, factor: float) -> "Known":
        return Known(self.seconds * factor)

    def __str__(self) -> str:
        return format_duration(float(self.seconds))


@dataclass(frozen=True)
class Uniform(Deadline):
    """A deadline that is uniformly distributed over a range.

    Attributes:
        low_s: The shortest deadline.
        high_s: The longest, which is above the shortest.
    """

    low_s: float
    high_s: float

    def survival(self, charge_s: Floats) -> Floats:
        return np.clip((self.high_s - charge_s) / (self.high_s - self.low_s), 0, 1)

    def quantile(self, share: Floats) -> Floats:
        return self.low_s + share * (self.high_s - self.low_s)

    def scaled(self, factor: float) -> "Uniform":
        return Uniform(self.low_s * factor, self.high_s * factor)

    def __str__(self) -> str:
        return f"{format_duration(self.low_s)} to {format_duration(self.high_s)}"


@dataclass(frozen=True)
class Exponential(Deadline):
    """An exponentially distributed (memoryless) deadline.

    Attributes:
        mean_s: The mean deadline.
    """

    mean_s: float

    def survival(self, charge_s: Floats) -> Floats:
        return np.exp(-charge_s / self.mean_s)

    def quantile(self, share: Floats) -> Floats:
        # The solution of 1 - exp(-deadline / mean) = share.
        return -self.mean_s * np.log1p(-share)

    def scaled(self, factor: float) -> "Exponential":
        return Exponential(self.mean_s * factor)

    def __str__(self) -> str:
        return f"exponential deadlines (mean {format_duration(self.mean_s)})"


@dataclass(frozen=True)
class Lognormal(Deadline):
    """A deadline whose logarithm is normal: most are near the median, and a few far longer.

    Attributes:
        median_s: The median deadline.
        sigma: The standard deviation of its logarithm.
    """

    median_s: float
    sigma: float

    def survival(self, charge_s: Floats) -> Floats:
        # A charge of 0 gives an infinite z, and so rightly a chance of 1.
        with np.errstate(divide="ignore"):
            z = np.log(self.median_s / charge_s) / self.sigma
        return np.asarray(normal_cdf(z))

    def quantile(self, share: Floats) -> Floats:
        return np.asarray(self.median_s * np.exp(self.sigma * normal_quantile(share)))

    def scaled(self, factor: float) -> "Lognormal":
        return Lognormal(self.median_s * factor, self.sigma)

    def __str__(self) -> str:
        median = format_duration(self.median_s)
        return f"lognormal deadlines (median {median}, sigma {self.sigma:g})"


class Observed(Deadline):
    """The empirical distribution of a list of observed deadlines.

    Attributes:
        seconds: The observed deadlines, shortest first.
    """

    def __init__(self, seconds: ArrayLike) -> None:
        self.seconds: Floats = np.sort(np.asarray(seconds, dtype=np.float64))

    def survival(self, charge_s: Floats) -> Floats:
        count = len(self.seconds)
        missed = self.seconds.searchsorted(charge_s - TOLERANCE_S)
        return (count - missed) / count

    def quantile(self, share: Floats) -> Floats:
        # This method gives only deadlines that were observed, never one between two.
        return np.quantile(self.seconds, share, method="inverted_cdf")

    def scaled(self, factor: float) -> "Observed":
        return Observed(self.seconds * factor)

    def __str__(self) -> str:
        median = format_duration(float(np.median(self.seconds)))
        return f"{len(self.seconds):,} observed deadlines (median {median})"


@dataclass(frozen=True)
class Deadlines:
    """Which deadline each task gets: its scenario's, else the default, else the task's own.

    The object is falsy if the user stated no deadline.

    Attributes:
        default: The deadline of every scenario that has none in `by_scenario`.
        by_scenario: The deadlines that were stated for single scenarios.
        own_factor: What the tasks' own deadlines are multiplied by, to ask "what if".
        logged: Each scenario's observed deadlines, if the default came from a request log. Unlike
            `by_scenario`, this may name scenarios that no trial has.
        notes: Notes for the user on where the deadlines came from.
    """

    default: Deadline | None = None
    by_scenario: Mapping[str, Deadline] = field(default_factory=dict)
    own_factor: float = 1.0
    logged: Mapping[str, Deadline] = field(default_factory=dict)
    notes: tuple[Note, ...] = ()

    def of(self, scenario: str | None) -> Deadline | None:
        """The stated deadline of a scenario; None leaves each task its own."""
        if scenario is None:
            return self.default
        return self.by_scenario.get(scenario, self.logged.get(scenario, self.default))

    def scaled(self, factor: float) -> "Deadlines":
        """Every deadline, the tasks' own included, made `factor` times as long."""
        default = None if self.default is None else self.default.scaled(factor)
        by_scenario = {name: deadline.scaled(factor) for name, deadline in self.by_scenario.items()}
        logged = {name: deadline.scaled(factor) for name, deadline in self.logged.items()}
        return Deadlines(default, by_scenario, self.own_factor * factor, logged, self.notes)

    @property
    def stated(self) -> list[Deadline]:
        """The default deadline, if any, and each scenario's. Tasks' own deadlines are left out."""
        return [each for each in (self.default, *self.by_scenario.values()) if each is not None]

    def __bool__(self) -> bool:
        return self.default is not None or bool(self.by_scenario)

    def __str__(self) -> str:
        if self.by_scenario:
            parts = [f"{deadline} for {name}" for name, deadline in self.by_scenario.items()]
            if self.default is not None:
                parts.append(f"{self.default} otherwise")
            return ", ".join(parts)
        if self.default is not None:
            return str(self.default)
        if self.own_factor == 1:
            return "each task's own deadline"
        return f"{self.own_factor:.3g} times each task's own deadline"


def parse_deadline(text: str) -> Deadline:
    """The deadline that a user wrote, in any of FORMS but a file.

    >>> parse_deadline("2s..12s")
    Uniform(low_s=2.0, high_s=12.0)
    """
    written = text.strip().lower()
    if written.startswith("exponential:"):
        mean = written.removeprefix("exponential:")
        return Exponential(parse_duration(mean, _SETTING))
    if written.startswith("lognormal:"):
        median, _, sigma = written.removeprefix("lognormal:").partition(",")
        return Lognormal(parse_duration(median, _SETTING), parse_positive(sigma, _SETTING, "sigma"))

    starts_with_number = re.match(r"\.?\d", written)
    if ":" in written or not starts_with_number:
        raise InputError(f"{_SETTING}: {quoted(text)} is not a deadline or a file; use {FORMS}.")
    if ".." in written:
        return _parse_range(text)
    return Known(parse_duration(written, _SETTING))


def _parse_range(text: str) -> Deadline:
    """A range such as 2s..12s. One whose ends are equal is a known deadline."""
    low, _, high = text.strip().lower().partition("..")
    low_s = parse_duration(low, _SETTING, allow_zero=True)
    high_s = parse_duration(high, _SETTING)
    if low_s > high_s:
        raise InputError(f"{_SETTING}: the range {quoted(text)} is reversed; write {high}..{low}.")
    if low_s == high_s:
        return Known(high_s)
    return Uniform(low_s, high_s)
