"""Time: durations from text and back, and the clocks that charge a reply for what it used."""

import asyncio
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import combinations
from statistics import NormalDist, median
from typing import ClassVar, Literal, NamedTuple, TypeVar

import numpy as np

from thinkclock.core.errors import InputError, quoted, suggestion
from thinkclock.core.notices import Note
from thinkclock.core.reply import Floats, Usage, UsageColumns

SECONDS_PER_UNIT = {"us": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0}

TOLERANCE_S = 1e-9
"""Times this close are equal, so that 35 tokens at 20 ms meet a deadline of 0.7 s."""

_DURATION = re.compile(r"(?P<number>(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,2})?)\s*(?P<unit>[a-z]*)")
_LONGEST_DURATION_TEXT = 40
"""With this many characters and a two-digit exponent, a duration cannot overflow a float."""


def parse_duration(text: str, where: str, *, allow_zero: bool = False) -> float:
    """The seconds in a duration that carries its unit. Only 0 needs no unit.

    Args:
        text: A number and a unit, in any letter case.
        where: The setting or the cell that the text came from, for an error.
        allow_zero: Whether a duration of 0 is accepted.

    >>> parse_duration("20ms", "`latency`")
    0.02
    """
    text = str(text)  # so that a caller who gives a bare number is told that it has no unit
    match = _DURATION.fullmatch(text.strip().lower())
    too_long = len(text) > _LONGEST_DURATION_TEXT
    if not match or too_long or match["unit"] not in {"", *SECONDS_PER_UNIT}:
        raise InputError(f"{where}: {quoted(text)} is not a duration; write 20ms, 2.5s or 1m.")

    digits = match["number"]
    number = float(digits)
    if number == 0:
        if allow_zero:
            return 0.0
        raise InputError(f"{where}: {quoted(text)} is no time at all; use a duration above 0.")
    if not match["unit"]:
        raise InputError(f"{where}: {quoted(text)} has no unit; write {digits}ms or {digits}s.")

    seconds = number * SECONDS_PER_UNIT[match["unit"]]
    # Fifteen digits drop the error of the product, so that 700ms is exactly 0.7.
    return float(f"{seconds:.15g}")


def parse_positive(text: str, where: str, meaning: str) -> float:
    """A finite number above 0.

    Args:
        text: The number as it was written.
        where: The setting that the text came from, for an error.
        meaning: What the number stands for, such as "the rate", for an error.
    """
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise InputError(f"{where}: {meaning} is {quoted(text)}; use a number above 0.")
    return number


def format_duration(seconds: float) -> str:
    """A duration as a person reads it, to four significant digits.

    >>> format_duration(0.02), format_duration(2.5), format_duration(86400)
    ('20 ms', '2.5 s', '86400 s')
    """
    if 0 < seconds < 1:
        return f"{seconds * 1000:.4g} ms"
    if seconds < 1000:
        return f"{seconds:.4g} s"
    # Whole seconds, since four digits would soon need an exponent.
    return f"{seconds:.0f} s"


class DeadlineFor(StrEnum):
    """The moment of a reply that has to come before the deadline."""

    LAST_TOKEN = "last-token"
    """End-to-end latency: the whole answer has arrived, as a program that acts on it needs."""
    FIRST_ANSWER = "first-answer"
    """Time to the first answer token, which is what a voice or streamed chat user waits for."""

    @classmethod
    def parse(cls, written: str, where: str) -> "DeadlineFor":
        """Parse `last-token` or `first-answer`. `where` names the source, for an error."""
        word = str(written).strip().lower().replace("_", "-")
        try:
            return cls(word)
        except ValueError:
            raise InputError(
                f"{where}: {quoted(written)} is not known; use {cls.LAST_TOKEN} or "
                f"{cls.FIRST_ANSWER}." + suggestion(word, cls)
            ) from None


Amount = TypeVar("Amount", float, Floats)

DEFAULT_TOKENS_PER_S = 64.0
ALIKE = 1.2
"""Speeds within this factor of each other are taken as the same."""
_TINY = 1e-300
"""Stands in for 0 as a divisor."""
_LEAST_LATENCY_S = 1e-9
"""The floor on a fitted time per token, which callers use as a divisor."""

_Z_99 = NormalDist().inv_cdf(0.99)
"""How many standard deviations the 99th percentile of a normal lies above its median."""

_DISTINCT = 1.25
"""Two loads must differ by this factor for the slope between them to be more than noise."""


class Clock(ABC):
    """A rule for how many seconds a reply is charged against its deadline."""

    needs: ClassVar[Literal["tokens", "seconds"] | None] = None
    """Which usage figure this clock needs in order to charge a reply, if any."""

    @property
    @abstractmethod
    def name(self) -> str:
        """`paused`, `wall` or `token:RATE`."""

    @property
    def label(self) -> str:
        """A short name that tells this clock from the others of a comparison."""
        return self.name

    def charge(self, usage: Usage) -> float:
        """The seconds that one reply costs; NaN if the usage lacks what this clock needs."""
        tokens = math.nan if usage.output_tokens is None else float(usage.output_tokens)
        seconds = math.nan if usage.seconds is None else usage.seconds
        return self._charge(tokens, seconds)

    def charge_all(self, usages: UsageColumns) -> Floats:
        """The seconds that each of many trials costs; their medians where there is jitter."""
        return self._charge(usages.output_tokens, usages.seconds)

    def spread(self, usages: UsageColumns) -> Floats | None:
        """The lognormal sigma of each charge, or None where charges are certain."""
        return None

    @abstractmethod
    def _charge(self, tokens: Amount, seconds: Amount) -> Amount:
        """The clock's formula, for one number or an array of them."""


@dataclass(frozen=True)
class Paused(Clock):
    """The world waits while the model thinks."""

    @property
    def name(self) -> str:
        return "paused"

    def _charge(self, tokens: Amount, seconds: Amount) -> Amount:
        return np.zeros_like(tokens) if isinstance(tokens, np.ndarray) else 0.0


@dataclass(frozen=True)
class TokenClock(Clock):
    """Every token costs the same, however fast it was served."""

    tokens_per_s: float = DEFAULT_TOKENS_PER_S
    needs = "tokens"

    @property
    def name(self) -> str:
        return f"token:{self.tokens_per_s:.12g}"

    def _charge(self, tokens: Amount, seconds: Amount) -> Amount:
        return tokens / self.tokens_per_s


@dataclass(frozen=True)
class RecordedWall(Clock):
    """Charges the wall-clock latency that was measured."""

    needs = "seconds"

    @property
    def name(self) -> str:
        return "wall"

    def _charge(self, tokens: Amount, seconds: Amount) -> Amount:
        return seconds


class Throughput(NamedTuple):
    """What a server carried under one load of a benchmark.

    Attributes:
        requests_per_s: The requests that it finished each second.
        reply_tokens: Their mean output tokens.
    """

    requests_per_s: float
    reply_tokens: float

    def requests_per_s_of(self, reply_tokens: float) -> float:
        """The rate of other replies that loads the server as much: as many tokens a second.

        Shorter replies get no higher a rate, since each still needs its prefill.
        """
        return self.requests_per_s * self.reply_tokens / max(reply_tokens, self.reply_tokens)


@dataclass(frozen=True)
class ModelledWall(Clock):
    """Models latency from a serving speed: time to first token + tokens * time per token.

    Attributes:
        latency_s: The time per output token (TPOT).
        first_token_s: The time to first token (TTFT).
        jitter: The lognormal sigma of the time per token.
        first_token_jitter: The lognormal sigma of the time to first token.
        load: The load at which a benchmark measured this speed, if one did.
        throughput: What the server carried then, if the benchmark tells.
        run_label: The words of `load` that only label the benchmark's run, and name no server.
    """

    latency_s: float
    first_token_s: float = 0.0
    jitter: float = 0.0
    first_token_jitter: float = 0.0
    load: str | None = None
    throughput: Throughput | None = None
    run_label: str = ""
    needs = "tokens"

    @property
    def name(self) -> str:
        return "wall"

    @property
    def label(self) -> str:
        return f"wall {self.load or format_duration(self.latency_s)}"

    def seconds_for(self, tokens: Amount) -> Amount:
        """The median time to write this many tokens."""
        return self.first_token_s + tokens * self.latency_s

    def spread(self, usages: UsageColumns) -> Floats | None:
        if not (self.jitter or self.first_token_jitter):
            return None
        # TTFT and decode time are assumed perfectly correlated. The sigma of their sum is then the
        # time-weighted mean of their sigmas: exact if those are equal, first order otherwise.
        waiting_share = self.first_token_s / np.maximum(self.charge_all(usages), _TINY)
        return waiting_share * self.first_token_jitter + (1 - waiting_share) * self.jitter

    def _charge(self, tokens: Amount, seconds: Amount) -> Amount:
        return self.seconds_for(tokens)


def parse_clock(text: str) -> Clock:
    """The clock that a user's word names.

    >>> parse_clock("token").name
    'token:64'
    """
    word = text.strip().lower()
    if word == "paused":
        return Paused()
    if word == "wall":
        return RecordedWall()
    if word == "token":
        return TokenClock()
    kind, _, rate = word.partition(":")
    if kind == "token":
        return TokenClock(parse_positive(rate, "`clock`", "the rate"))
    raise InputError(
        f"`clock`: {quoted(text)} is not a clock; use paused, wall, token or token:RATE."
        + suggestion(kind, ["paused", "wall", "token"])
    )


def fit_wall(
    calls: Iterable[tuple[float | None, float | None, float | None]],
) -> ModelledWall | None:
    """Fit TTFT and time per token to some calls. None if no call has both tokens and a time.

    Each call is given as its output tokens, its seconds to the first token, and its seconds.
    """
    known = [
        (tokens, first_token_s or 0.0, seconds)
        for tokens, first_token_s, seconds in calls
        if tokens and seconds
    ]
    if not known:
        return None
    tokens, first_token_s, seconds = np.array(known).T
    latency_s = float((seconds - first_token_s).sum() / tokens.sum())
    return ModelledWall(max(latency_s, _LEAST_LATENCY_S), float(np.median(first_token_s)))


class Spread(NamedTuple):
    """The mean, median and p99 of a latency over the requests of a benchmark.

    Attributes:
        mean_s: The mean.
        median_s: The median.
        p99_s: The 99th percentile, if the benchmark reports it.
    """

    mean_s: float
    median_s: float
    p99_s: float | None

    @property
    def sigma(self) -> float:
        """The sigma of the lognormal that has this median and this 99th percentile, or 0."""
        if not self.p99_s or not self.median_s:
            return 0.0
        # A lognormal's 99th percentile is its median times exp(sigma * z).
        return max(0.0, math.log(self.p99_s / self.median_s) / _Z_99)


class Speed(NamedTuple):
    """How fast a server answered under one load, in the requests that completed.

    Attributes:
        load: The load in a few words, such as "10/s" or "8 at once".
        first_token: The time to first token (TTFT).
        per_token: The time per output token after the first (TPOT).
        failed: The share of requests that failed or gave no output.
        caveat: What a reader should know of how these times were taken, if anything.
        streams: The mean number of requests decoding concurrently, if the benchmark tells.
        model: The model whose speed it is, if it comes from a request log.
        notes: What had to be left out of that log.
        throughput: What the server carried, if the benchmark tells.
        server: What tells its server from the others of the file, such as "vllm".
        run_label: The words of `load` that only label its run, such as "rate10".
    """

    load: str
    first_token: Spread
    per_token: Spread
    failed: float = 0.0
    caveat: str = ""
    streams: float | None = None
    model: str | None = None
    notes: tuple[Note, ...] = ()
    throughput: Throughput | None = None
    server: str = ""
    run_label: str = ""

    @property
    def wall(self) -> ModelledWall:
        """The wall clock that runs at this speed, with this much jitter."""
        return ModelledWall(
            latency_s=self.per_token.median_s,
            first_token_s=self.first_token.median_s,
            jitter=self.per_token.sigma,
            first_token_jitter=self.first_token.sigma,
            load=self.load,
            throughput=self.throughput,
            run_label=self.run_label,
        )

    def record(self) -> dict[str, object]:
        """The speed as a result's JSON gives it."""
        return {
            "load": self.load,
            "first_token": self.first_token._asdict(),
            "per_token": self.per_token._asdict(),
            "failed": self.failed,
        }


@dataclass(frozen=True)
class BatchSlowdown:
    """The time per output token, as a linear function of the number of concurrent streams.

    A batched decode step reads the weights once, then does about equal work for each stream.

    Attributes:
        alone_s: The time for each token of a stream that has the server to itself.
        per_stream_s: What each other stream adds to that.
    """

    alone_s: float
    per_stream_s: float = 0.0

    @classmethod
    def fit(cls, points: Sequence[tuple[float, float]]) -> "BatchSlowdown | None":
        """Fit the line to (streams, seconds per token) points; None if the loads are too close.

        This is the Theil-Sen estimator, the median of the pairwise slopes, which is robust to an
        outlier.

        >>> BatchSlowdown.fit([(1, 2.0), (5, 4.0), (9, 6.0)])
        BatchSlowdown(alone_s=2.0, per_stream_s=0.5)
        """
        slopes = [
            (more_s - fewer_s) / (more - fewer)
            for (fewer, fewer_s), (more, more_s) in combinations(sorted(points), 2)
            if more >= fewer * _DISTINCT
        ]
        if not slopes:
            return None
        per_stream_s = max(0.0, median(slopes))
        alone_s = median(token_s - per_stream_s * (streams - 1) for streams, token_s in points)
        # At worst, n streams each run n times slower. Noisy points can suggest a steeper line, so
        # keep alone_s >= per_stream_s.
        return cls(max(alone_s, per_stream_s), per_stream_s)

    def token_s(self, streams: float) -> float:
        """The time per token of each stream, when `streams` of them run at once."""
        return self.alone_s + self.per_stream_s * max(0.0, streams - 1)


def loop_time_s() -> float:
    """The time on the running event loop's clock, which may be virtual."""
    return asyncio.get_running_loop().time()
