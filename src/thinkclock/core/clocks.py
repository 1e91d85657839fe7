"""Clocks: pure functions from what a trial used to the seconds that the world charges."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, Literal, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from thinkclock.core.errors import InputError, quoted, suggestion
from thinkclock.core.units import format_duration, parse_positive

Floats: TypeAlias = NDArray[np.float64]
Amount = TypeVar("Amount", float, Floats)

DEFAULT_TOKENS_PER_S = 64.0


class Clock(ABC):
    """Charges one trial, or an array of them. An unknown amount is NaN, and so is its charge."""

    needs: ClassVar[Literal["tokens", "seconds"] | None] = None

    @property
    @abstractmethod
    def name(self) -> str:
        """`paused`, `wall` or `token:RATE`."""

    @property
    def label(self) -> str:
        """A short name that tells this clock from the others of a comparison."""
        return self.name

    @abstractmethod
    def charge(self, tokens: Amount, seconds: Amount) -> Amount:
        """The seconds charged; their median where the clock has jitter."""

    def spread(self, tokens: Floats) -> Floats | None:
        """The lognormal sigma of each charge, or None where charges are certain."""
        return None


@dataclass(frozen=True)
class Paused(Clock):
    """The world waits."""

    @property
    def name(self) -> str:
        return "paused"

    def charge(self, tokens: Amount, seconds: Amount) -> Amount:
        return np.zeros_like(tokens) if isinstance(tokens, np.ndarray) else 0.0


@dataclass(frozen=True)
class TokenClock(Clock):
    """Every token costs the same, however fast it was served."""

    tokens_per_s: float = DEFAULT_TOKENS_PER_S
    needs = "tokens"

    @property
    def name(self) -> str:
        return f"token:{self.tokens_per_s:.12g}"

    def charge(self, tokens: Amount, seconds: Amount) -> Amount:
        return tokens / self.tokens_per_s


@dataclass(frozen=True)
class RecordedWall(Clock):
    """The time that really passed."""

    needs = "seconds"

    @property
    def name(self) -> str:
        return "wall"

    def charge(self, tokens: Amount, seconds: Amount) -> Amount:
        return seconds


@dataclass(frozen=True)
class ModelledWall(Clock):
    """The time that would pass at a stated serving speed. Jitters are lognormal sigmas."""

    latency_s: float
    first_token_s: float = 0.0
    jitter: float = 0.0
    first_token_jitter: float = 0.0
    load: str | None = None
    needs = "tokens"

    @property
    def name(self) -> str:
        return "wall"

    @property
    def label(self) -> str:
        return f"wall {self.load or format_duration(self.latency_s)}"

    def charge(self, tokens: Amount, seconds: Amount) -> Amount:
        return self.first_token_s + tokens * self.latency_s

    def spread(self, tokens: Floats) -> Floats | None:
        if not (self.jitter or self.first_token_jitter):
            return None
        # A slow moment is taken to slow both parts. The sigma of their sum is then the mean of
        # their sigmas, weighted by time: exact when the two are equal, first order otherwise.
        share = self.first_token_s / np.maximum(self.charge(tokens, tokens), 1e-300)
        return share * self.first_token_jitter + (1 - share) * self.jitter


def parse_clock(text: str) -> Clock:
    """
    >>> parse_clock("token").name
    'token:64'
    """
    kind, colon, rate = text.strip().lower().partition(":")
    if kind == "token":
        return TokenClock(parse_positive(rate, "--clock", "the rate")) if colon else TokenClock()
    if kind in {"paused", "wall"} and not colon:
        return Paused() if kind == "paused" else RecordedWall()
    raise InputError(
        f"--clock: {quoted(text)} is not a clock; use paused, wall, token or token:RATE."
        + suggestion(kind, ["paused", "wall", "token"])
    )


def fit_wall(
    calls: Iterable[tuple[float | None, float | None, float | None]],
) -> ModelledWall | None:
    """The speed of calls, each given as its tokens, its seconds to the first, and its seconds."""
    known = [(tokens, first or 0.0, total) for tokens, first, total in calls if tokens and total]
    if not known:
        return None
    tokens, first_s, total_s = np.array(known).T
    latency_s = max(float((total_s - first_s).sum() / tokens.sum()), 1e-9)
    return ModelledWall(latency_s, float(np.median(first_s)))
