"""The latency model: what the governor has observed of a server, and what it predicts from that."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from thinkclock.core.budgets import Ending
from thinkclock.core.chat import Json, Request
from thinkclock.core.policy import Policy
from thinkclock.core.time import BatchSlowdown, DeadlineFor, ModelledWall
from thinkclock.thinking.calls import ProbeCall, Transcript

Value = TypeVar("Value")

RECENT = 5
"""The window for medians: one outlier does not move the median, and three slow calls do."""
TAIL = 60
"""The window for p95 estimates."""
LIFETIME_S = 600.0
"""A sample expires after this long."""
PATIENCE = 7
"""A window is cleared after this many requests in a row that gave it no sample.

The estimate itself may be what prevents new samples: a server that is thought to be slow is given
no thinking, and so never shows that it has recovered.
"""
_OTHER_REGIME = 1.5
"""A sample over this many times the largest recent one is an outlier from before a recovery."""

MARGIN_S = 0.04
"""The time reserved for closing the stream and delivering the reply."""

_MOST_FORCING_SLOWDOWN = 2
"""A slow stream scales its forced answer's time to first token by at most this factor."""

_SHORT_PROMPT = 512
"""Up to this many characters, the time to first token hardly depends on the prompt."""
_CALLS_TO_REFUSE_ON = 3
"""The samples needed before a measured time to first token may cause a request's refusal."""

MOST_SCENARIOS = 64
"""Callers name the scenarios, so only this many of the latest keep estimates of their own."""

_BATCH_SLOWDOWN_LIFETIME_S = 3600.0
"""Samples of speed against concurrency live longer: they change slowly, and need a burst."""
_SHARED_STREAMS = 1.5
"""A call counts as concurrent with others if its mean concurrency is above this."""
_TINY = 1e-6
"""The floor for divisors."""
# Defaults for a policy whose trials had no token counts.
_UNKNOWN_SPEED = ModelledWall(latency_s=0.02)
_UNKNOWN_ANSWER_TOKENS = 32

UNFINISHED_SLOWDOWN = 1.25
"""The factor by which an unfinished call raises a latency estimate, at least.

Such a call gives only a lower bound on the latency. About three of them double the estimate.
"""
_LEAST_GAPS = 2
"""One gap between tokens is too little to tell a speed from."""


class Window(Generic[Value]):
    """A sliding window of up to `size` samples, oldest first, which expire after `lifetime_s`."""

    def __init__(self, size: int = RECENT, lifetime_s: float = LIFETIME_S) -> None:
        self._entries: deque[tuple[float, Value]] = deque(maxlen=size)
        self._lifetime_s = lifetime_s
        self._silent_requests = 0

    def add(self, value: Value | None, now_s: float) -> None:
        """Add one request's sample; None if it gave none, which counts towards PATIENCE."""
        if value is not None:
            self._entries.append((now_s, value))
            self._silent_requests = 0
            return
        self._silent_requests += 1
        if self._silent_requests >= PATIENCE:
            self._entries.clear()

    def mapped(self, change: Callable[[Value], Value]) -> "Window[Value]":
        """A window of the same observations, each changed by a function."""
        window: Window[Value] = Window(self._entries.maxlen or RECENT, self._lifetime_s)
        for at_s, value in self._entries:
            window.add(change(value), at_s)
        return window

    def values(self, now_s: float) -> list[Value]:
        """The values that have not expired, oldest first."""
        return [value for at_s, value in self._entries if now_s - at_s < self._lifetime_s]


def recent_p95(values: Sequence[float]) -> float:
    """The 95th percentile by nearest rank, without outliers from before the server recovered.

    A sample is dropped if it is over 1.5 times the largest of the last 8.

    >>> recent_p95([1, 2, 500]), recent_p95([500, 1, 2, 1, 2, 1, 2, 1, 2])
    (500, 2)
    """
    ceiling = _OTHER_REGIME * max(values[-(PATIENCE + 1) :])
    ordered = sorted(value for value in values if value <= ceiling)
    return ordered[math.ceil(0.95 * len(ordered)) - 1]


class Traffic(NamedTuple):
    """What a request's latency estimates are keyed by.

    Attributes:
        scenario: The class of traffic that its caller named.
        length: Its prompt's `length_class`.
    """

    scenario: str | None
    length: int


@dataclass(frozen=True)
class AnswerTime:
    """The p95 latency and length of a forced answer, from recent requests.

    Attributes:
        tokens: How much of the answer has to come before the deadline.
        forcing_s: Its time to first token. None until an answer has been forced.
        usual_token_s: The server's time for each token when these were seen.
    """

    tokens: int
    forcing_s: float | None
    usual_token_s: float

    def reserve_s(self, token_s: float, first_token_s: float) -> float:
        """The time to keep back for the answer, given how one stream is going.

        Args:
            token_s: That stream's time for each token.
            first_token_s: Its time to first token, which stands in for an unknown `forcing_s`.
        """
        forcing_s = first_token_s if self.forcing_s is None else self.forcing_s
        slowdown = min(max(token_s / self.usual_token_s, 1), _MOST_FORCING_SLOWDOWN)
        # One token more, for the one that is under way when the thinking is cut.
        return forcing_s * slowdown + (self.tokens + 1) * token_s + MARGIN_S


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """The server's latency, for one request under the present load.

    Attributes:
        first_token_s: The median time to first token for a prompt of its length.
        token_s: The median time per token.
        best_token_s: The best-case time per token, with no concurrent requests.
        is_guess: Whether neither the policy nor any call has told those times.
        forcing_s: A forced answer's p95 time to first token, if one has been measured.
        slowdown: How many times as long as the policy's trials a call takes.
        extra_wait_s: How much longer than in those trials the first token takes.
        answer_tokens: For each ending, the 95th percentile of its answers' lengths.
        times_whole_answer: Whether the deadline is for the answer's end, and not its start.
    """

    first_token_s: float
    token_s: float
    best_token_s: float
    is_guess: bool
    forcing_s: float | None
    slowdown: float
    extra_wait_s: float
    answer_tokens: Mapping[Ending | None, int]
    times_whole_answer: bool

    def slowed(self, factor: float) -> "Forecast":
        """A copy of this forecast in which each token takes `factor` times as long."""
        return replace(self, token_s=self.token_s * factor, slowdown=self.slowdown * factor)

    def policy_time_s(self, time_left_s: float) -> float:
        """The time left, rescaled to the speed at which the policy's trials were measured."""
        return (time_left_s - self.extra_wait_s) / self.slowdown

    def answer_time(self, ending: Ending | None) -> AnswerTime:
        """What to expect of a forced answer with an ending."""
        tokens = self.answer_tokens[ending] if self.times_whole_answer else 0
        return AnswerTime(tokens, self.forcing_s, self.token_s)

    def tokens_in_one_call(self, time_left_s: float, ending: Ending | None) -> float:
        """The thinking that leaves time for the answer in the same call, at the usual speed."""
        answer_s = self.answer_time(ending).tokens * self.token_s
        return max(0.0, (time_left_s - self.first_token_s - answer_s) / self.token_s)

    def tokens_before_forcing(self, time_left_s: float, ending: Ending | None) -> float:
        """The thinking that leaves time for a second call, at the best speed.

        The best speed is safe to assume, since the stream is watched, and cut sooner if it lags.
        A second call that has never been seen is taken as free, or it might never be tried.
        """
        reserve_s = self.answer_time(ending).reserve_s(self.best_token_s, first_token_s=0.0)
        tokens = max(0.0, (time_left_s - self.first_token_s - reserve_s) / self.best_token_s)
        return math.inf if self.is_guess and tokens > 0 else tokens


def length_class(request: Request) -> int:
    """A prompt's characters, rounded to a power of two: its bucket for time to first token."""
    return 1 << round(math.log2(max(request.characters, _SHORT_PROMPT)))


class FirstTokenWaits:
    """Samples of time to first token, for a request's first call and for its forced answer.

    They are kept apart by `length`, which is the prompt's `length_class`.

    Args:
        expected_s: The policy's time to first token, used until a call has been measured.
    """

    def __init__(self, expected_s: float) -> None:
        self.expected_s = expected_s
        self._first_s: defaultdict[int, Window[float]] = defaultdict(Window)
        self._forcing_s: defaultdict[int, Window[float]] = defaultdict(lambda: Window(TAIL))

    def saw_first(self, length: int, first_s: float | None, now_s: float) -> None:
        """Add the time to first token of a request's first call; None if no token came."""
        self._first_s[length].add(first_s, now_s)

    def saw_forcing(self, length: int, forcing_s: float | None, now_s: float) -> None:
        """Add the time to first token of a request's forced call; None if it made none."""
        self._forcing_s[length].add(forcing_s, now_s)

    def checked_forcing(self, length: int, forcing_s: float, now_s: float) -> None:
        """Replace the samples of a forced call's wait by the one that a check has just timed."""
        self._forcing_s.pop(length, None)
        self.saw_forcing(length, forcing_s, now_s)

    def by_length(self, now_s: float) -> dict[int, float]:
        """The median time to first token of each recent length class, shortest prompts first."""
        seen = {length: self._first_s[length].values(now_s) for length in sorted(self._first_s)}
        return {length: median(waits_s) for length, waits_s in seen.items() if waits_s}

    def first_s(self, length: int, now_s: float) -> float:
        """The median time to first token. For a new length, it is interpolated from the others."""
        known = self.by_length(now_s)
        if length in known:
            return known[length]
        if not known or length < min(known):
            # A longer prompt's time to first token is only an upper bound on this one's.
            return min([self.expected_s, *known.values()])
        lengths = list(known)
        waits_s = list(known.values())
        if length < lengths[-1] or len(known) == 1:
            return float(np.interp(length, lengths, waits_s))
        per_character_s = max(0.0, (waits_s[-1] - waits_s[0]) / (lengths[-1] - lengths[0]))
        return waits_s[-1] + per_character_s * (length - lengths[-1])

    def least_first_s(self, length: int, now_s: float) -> float:
        """The best case for the time to first token. It exceeds the policy's only after 3 calls."""
        waits_s = self._first_s[length].values(now_s)
        if len(waits_s) < _CALLS_TO_REFUSE_ON:
            waits_s.append(self.expected_s)
        return min(waits_s)

    def forcing_s(self, length: int, now_s: float) -> float | None:
        """The p95 wait for a forced answer's first token; None if none has been forced lately."""
        waits_s = self._forcing_s[length].values(now_s)
        return recent_p95(waits_s) if waits_s else None


@dataclass(frozen=True, kw_only=True)
class LatencySample:
    """The latency that one request measured. What it could not measure is None.

    Attributes:
        streams: How many requests ran at once while it did, on average.
        first_token_s: The time to first token of its first call.
        token_s: The time per token after that.
        slowdown: Its latency divided by its step's, where time per token cannot be compared.
        forcing_s: The time to first token of its forced call.
        avoided_forcing: Whether it made no such call because that is thought too slow.
        ending: The ending of its answer.
        answer_tokens: That answer's length.
    """

    streams: float = 1.0
    first_token_s: float | None = None
    token_s: float | None = None
    slowdown: float | None = None
    forcing_s: float | None = None
    avoided_forcing: bool = False
    ending: Ending | None = None
    answer_tokens: int | None = None


class _AtLoad(NamedTuple):
    """A sample that depends on the load, with the concurrency at which it was measured."""

    streams: float
    value: float


@dataclass
class _Scenario:
    """What differs from one class of traffic to the next."""

    answer_tokens: defaultdict[Ending | None, Window[float]] = field(
        default_factory=lambda: defaultdict(lambda: Window(TAIL))
    )
    slowdowns: Window[_AtLoad] = field(default_factory=Window)


class LatencyModel:
    """A running estimate of one server's latency. The policy is its prior, and calls correct it.

    Times are passed in, on the event loop's clock.

    Attributes:
        waits: The samples of time to first token.
        slowdown: How many times as long as the policy's trials the latest calls have taken.
        settled: Whether `slowdown` rests on a full window of samples.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._policy_speed = policy.speed or _UNKNOWN_SPEED
        self.waits = FirstTokenWaits(self._policy_speed.first_token_s)
        self._token_s: Window[_AtLoad] = Window()
        self._token_s_by_load: defaultdict[int, Window[_AtLoad]] = defaultdict(
            lambda: Window(lifetime_s=_BATCH_SLOWDOWN_LIFETIME_S)
        )
        self._shared_calls: Window[bool] = Window(TAIL, _BATCH_SLOWDOWN_LIFETIME_S)
        """For each call that shared the server, whether it showed a speed."""
        self._slowdowns: Window[_AtLoad] = Window()
        self._scenarios: dict[str | None, _Scenario] = {}
        self.slowdown = 1.0
        self.settled = False

    def adopt(self, policy: Policy) -> None:
        """Compare with a new policy from now on. What is known of the server itself stays."""
        self._policy = policy
        self._policy_speed = policy.speed or _UNKNOWN_SPEED
        self.waits.expected_s = self._policy_speed.first_token_s
        self._slowdowns = Window()
        for scenario in self._scenarios.values():
            scenario.slowdowns = Window()
        if self.compares_tokens:
            self._slowdowns = self._token_s.mapped(
                lambda each: _AtLoad(each.streams, each.value / self._policy_speed.latency_s)
            )
        self.slowdown = 1.0
        self.settled = False

    @property
    def compares_tokens(self) -> bool:
        """Whether the policy has a speed per token. If not, only whole times can be compared."""
        return self._policy.speed is not None

    def learn(self, traffic: Traffic, sample: LatencySample, now_s: float) -> None:
        """Update the estimates with a request's sample. An empty sample still ages them."""
        self.waits.saw_first(traffic.length, sample.first_token_s, now_s)
        if not sample.avoided_forcing:  # SecondCallCheck measures it instead
            self.waits.saw_forcing(traffic.length, sample.forcing_s, now_s)
        answers = self._scenario(traffic.scenario).answer_tokens
        for ending in {sample.ending, *answers}:
            answers[ending].add(sample.answer_tokens if ending is sample.ending else None, now_s)
        if sample.streams > _SHARED_STREAMS:
            shows_speed = sample.token_s is not None or sample.slowdown is not None
            self._shared_calls.add(shows_speed, now_s)

        slowdown = sample.slowdown
        speed = None
        if sample.token_s is not None:
            speed = _AtLoad(sample.streams, max(sample.token_s, _TINY))
            if slowdown is None and self.compares_tokens:
                slowdown = speed.value / self._policy_speed.latency_s
        self._token_s.add(speed, now_s)
        # Two buckets per doubling of concurrency, so a steady load does not evict other loads.
        self._token_s_by_load[round(2 * math.log2(sample.streams))].add(speed, now_s)

        slowdowns = self._slowdowns_of(traffic.scenario)
        slowdowns.add(None if slowdown is None else _AtLoad(sample.streams, slowdown), now_s)
        latest = [each.value for each in slowdowns.values(now_s)]
        self.slowdown = max(median(latest or [1.0]), _TINY)
        self.settled = len(latest) == RECENT

    def batch_slowdown(self, now_s: float) -> BatchSlowdown:
        """Time per token against concurrency: an hour's fit, scaled to match the latest calls."""
        shape = self._shape(now_s)
        level = median(self._levels(shape, now_s))
        return BatchSlowdown(shape.alone_s * level, shape.per_stream_s * level)

    def worst_case_slowdown(self, streams: int, now_s: float) -> float:
        """The slowdown to assume under load, until a call has measured the real one.

        Assume the worst case: n concurrent streams each run n times slower. That can leave
        requests too little thinking to measure a speed from. So once it has, assume the square
        root of n: the geometric mean of the worst case and of no slowdown at all.
        """
        showed_speed = self._shared_calls.values(now_s)
        if any(showed_speed):
            return 1.0
        return math.sqrt(streams) if showed_speed else streams

    def forecast(self, traffic: Traffic, streams: float, now_s: float) -> Forecast:
        """What to expect for a request that runs among so many streams, itself included."""
        shape = self._shape(now_s)
        levels = self._levels(shape, now_s)
        slowdowns = [
            each.value * shape.token_s(streams) / shape.token_s(each.streams)
            for each in self._slowdowns_of(traffic.scenario).values(now_s)
        ]
        first_token_s = self.waits.first_s(traffic.length, now_s)
        extra_wait_s = first_token_s - self._policy_speed.first_token_s
        return Forecast(
            first_token_s=first_token_s,
            token_s=median(levels) * shape.token_s(streams),
            best_token_s=min(levels) * shape.alone_s,
            is_guess=not self.compares_tokens and not self._token_s.values(now_s),
            forcing_s=self.waits.forcing_s(traffic.length, now_s),
            slowdown=max(median(slowdowns or [shape.token_s(streams) / shape.alone_s]), _TINY),
            extra_wait_s=max(0.0, extra_wait_s) if self.compares_tokens else 0.0,
            answer_tokens={
                ending: self._answer_tokens(traffic.scenario, ending, now_s)
                for ending in {budget.ending for budget in self._policy.budgets}
            },
            times_whole_answer=self._policy.deadline_for is DeadlineFor.LAST_TOKEN,
        )

    def quickest_reply_s(self, traffic: Traffic, now_s: float, *, by_labels: bool) -> float:
        """The least time that any reply could take, below which a request is refused.

        Args:
            traffic: The request's kind.
            now_s: The time now.
            by_labels: Whether budgets are effort labels, so that even the least one thinks.
        """
        if not by_labels:
            shape = self._shape(now_s)
            token_s = min(self._levels(shape, now_s)) * shape.alone_s
            return self.waits.least_first_s(traffic.length, now_s) + token_s
        slowdowns = [each.value for each in self._slowdowns_of(traffic.scenario).values(now_s)]
        if len(slowdowns) < RECENT:
            slowdowns.append(1.0)
        return min(slowdowns) * self._policy.least_s

    def estimates(self, now_s: float) -> Json:
        """The figures that budgets rest on now, for a person to read."""
        batch_slowdown = self.batch_slowdown(now_s)
        scenarios = [
            {
                "scenario": name,
                "ending": ending,
                "answer_tokens": self._answer_tokens(name, ending, now_s),
                "answers_seen": len(lengths.values(now_s)),
            }
            for name, scenario in list(self._scenarios.items())
            for ending, lengths in list(scenario.answer_tokens.items())
            if lengths.values(now_s)
        ]
        prompts = [
            {
                "characters": length,
                "first_token_s": first_token_s,
                "second_call_s": self.waits.forcing_s(length, now_s),
            }
            for length, first_token_s in self.waits.by_length(now_s).items()
        ]
        return {
            "token_s": batch_slowdown.alone_s,
            "per_stream_s": batch_slowdown.per_stream_s,
            "calls_seen": len(self._token_s.values(now_s)),
            "prompts": prompts,
            "scenarios": scenarios,
        }

    def _shape(self, now_s: float) -> BatchSlowdown:
        """A line fitted to the median time per token at each concurrency that has been seen."""
        points = []
        for window in self._token_s_by_load.values():
            seen = window.values(now_s)
            if seen:
                streams, times_s = zip(*seen, strict=True)
                points.append((median(streams), median(times_s)))
        fitted = BatchSlowdown.fit(points)
        if fitted is None and self.compares_tokens:
            fitted = BatchSlowdown.fit([(1.0, self._policy_speed.latency_s), *points])
        return fitted or BatchSlowdown(self._policy_speed.latency_s)

    def _levels(self, shape: BatchSlowdown, now_s: float) -> list[float]:
        """For each of the latest calls, its time per token over what the fitted line predicts."""
        levels = [each.value / shape.token_s(each.streams) for each in self._token_s.values(now_s)]
        if not levels or (len(levels) < RECENT and self.compares_tokens):
            levels.append(self._policy_speed.latency_s / shape.alone_s)
        return levels

    def _slowdowns_of(self, scenario: str | None) -> Window[_AtLoad]:
        """A scenario's slowdown samples: shared by all if per token, its own if per whole call."""
        return self._slowdowns if self.compares_tokens else self._scenario(scenario).slowdowns

    def _answer_tokens(self, scenario: str | None, ending: Ending | None, now_s: float) -> int:
        """The p95 length of a scenario's recent answers with an ending. The policy is the prior."""
        known = self._scenarios.get(scenario) or _Scenario()
        lengths = known.answer_tokens[ending].values(now_s)
        if len(lengths) < RECENT:
            lengths.append(self._policy.answer_tokens_of(ending) or _UNKNOWN_ANSWER_TOKENS)
        return int(recent_p95(lengths))

    def _scenario(self, name: str | None) -> _Scenario:
        """A scenario's estimates. If it is new, it may push out the least recently used."""
        scenario = self._scenarios.pop(name, None) or _Scenario()
        self._scenarios[name] = scenario
        if len(self._scenarios) > MOST_SCENARIOS:
            del self._scenarios[next(iter(self._scenarios))]
        return scenario


def first_token_s(call: Transcript) -> float | None:
    """The time to first token of a request's first call; 0 if hidden thinking masks it."""
    if call.first_token_s is None:
        return None
    # Hidden thinking comes before the first token, so that wait was spent writing.
    is_hidden = bool(call.thinking_tokens) and not call.trace.chunks
    return 0.0 if is_hidden else call.first_token_s


def token_s(call: Transcript, *, is_cut: bool) -> float | None:
    """A call's time for each token after its first chunk."""
    waited_s = first_token_s(call)
    # Chunks can be trusted as a count only where the thinking is streamed in full.
    if waited_s is None or not (call.counted or is_cut):
        return None
    first_chunk_tokens = call.trace.chunks[0].tokens if call.trace.chunks else 1
    later_tokens = call.output_tokens - first_chunk_tokens
    if later_tokens < _LEAST_GAPS:
        return None
    return (call.last_token_s - waited_s) / later_tokens


def forcing_s(
    calls: Sequence[Transcript], probes: Sequence[ProbeCall], elapsed_s: float
) -> float | None:
    """The time to first token of a request's forced call, or else of its slowest probe.

    Args:
        calls: The request's calls, without any answer that a probe gave.
        probes: Its probes, each of which is such a call.
        elapsed_s: The time since the first call.
    """
    last = calls[-1]
    if not last.call.thought:
        waits_s = [probe.transcript.first_token_s for probe in probes]
        return max(filter(None, waits_s), default=None)
    if last.first_token_s is None:
        return (elapsed_s - last.started_s) * UNFINISHED_SLOWDOWN
    return last.first_token_s


def answer_tokens(call: Transcript) -> int:
    """The length of the answer that a call gave."""
    return max(1, call.output_tokens - (call.thinking_tokens or 0))
