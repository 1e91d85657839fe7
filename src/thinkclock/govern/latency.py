"""The latency model: what the governor has observed of a server, and what it predicts from that.

    a call's time = time to first token (by the prompt's length) + tokens x (a + b x streams)

Every prediction is a median. How far calls stray from it is the subject of `govern.promise`.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from thinkclock.core.budgets import Ending
from thinkclock.core.chat import Json
from thinkclock.core.policy import Policy, Step
from thinkclock.core.time import BatchSlowdown, ModelledWall
from thinkclock.thinking.calls import Transcript

Value = TypeVar("Value")

RECENT = 5
"""The samples behind a median: two outliers do not move it, and a change shows in three calls."""
_MAJORITY = RECENT // 2 + 1
"""With fewer samples than this, an estimate is still mostly the policy's."""
TAIL = 60
"""The samples behind a 95th percentile: the fewest whose largest exceeds it 19 times in 20."""

PATIENCE = 7
"""An estimate is first forgotten after so many silent requests: with `_MAJORITY` more to measure
it anew, a server that has recovered is used in full within ten."""
_MOST_PATIENCE = 400
"""Exploring may make a request late. Once in so many takes a quarter of a 99% promise's misses."""

MOST_SCENARIOS = 64
"""Callers name the scenarios, so only this many of the latest keep figures of their own."""
LONGEST_SCENARIO = 200
"""And only this many characters of a name are kept."""
_SHORT_PROMPT = 512
"""Up to this many characters, the time to first token hardly depends on the prompt."""
_LEAST_GAPS = 2
"""One gap between tokens is too little to tell a speed from."""
_TINY = 1e-6
"""The floor for divisors."""
# For a policy whose trials had no token counts: a mid-sized model on one GPU, and a sentence.
_UNKNOWN_SPEED = ModelledWall(latency_s=0.02)
_UNKNOWN_ANSWER_TOKENS = 32


class Window(Generic[Value]):
    """The latest samples of one estimate, under the governor's one rule for exploring.

    An estimate can prevent its own correction: a server that is thought to be slow is given no
    thinking, and so never shows that it has recovered. So after PATIENCE requests in a row with no
    sample, the window is emptied, and the policy's figure is tried. The patience then doubles, so
    that a server which really is slow costs ever fewer such tries.

    Attributes:
        values: The samples, oldest first.
    """

    def __init__(self, size: int = RECENT) -> None:
        self.values: deque[Value] = deque(maxlen=size)
        self._patience = PATIENCE
        self._silent_requests = 0
        self._samples_in_a_row = 0

    def add(self, value: Value | None) -> None:
        """Add one request's sample; None if it gave none."""
        if value is not None:
            self.values.append(value)
            self._silent_requests = 0
            self._samples_in_a_row += 1
            if self._samples_in_a_row > RECENT:
                self._patience = PATIENCE
            return
        self._samples_in_a_row = 0
        self._silent_requests += 1
        if self.values and self._silent_requests >= self._patience:
            self.values.clear()
            self._patience = min(2 * self._patience, _MOST_PATIENCE)


class ByScenario(Generic[Value]):
    """A value for each of the latest MOST_SCENARIOS scenarios, made when it is first asked for."""

    def __init__(self, make: Callable[[], Value]) -> None:
        self._make = make
        self.latest: dict[str | None, Value] = {}

    def __getitem__(self, scenario: str | None) -> Value:
        scenario = scenario and scenario[:LONGEST_SCENARIO]
        value = self.latest.pop(scenario) if scenario in self.latest else self._make()
        self.latest[scenario] = value
        if len(self.latest) > MOST_SCENARIOS:
            del self.latest[next(iter(self.latest))]
        return value


class Traffic(NamedTuple):
    """What a request's latency depends on, apart from the load.

    Attributes:
        scenario: The class of traffic that its caller named.
        characters: The length of its prompt.
    """

    scenario: str | None
    characters: int

    @property
    def length_class(self) -> int:
        """Its characters, rounded to a power of two: its bucket for times to first token."""
        return 1 << round(math.log2(max(self.characters, _SHORT_PROMPT)))


class AnswerLength(NamedTuple):
    """The tokens of an answer: the median, and the 95th percentile."""

    typical: float
    long: int


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """The server's median latency, for one request under the present load.

    Attributes:
        first_token_s: The time to first token for a prompt of its length.
        forcing_s: The same for a forced answer; None if none has been seen at that length.
        token_s: The time per token.
        best_token_s: The best-case time per token, with no concurrent requests.
        slowdown: How many times as long as the policy's trials a call takes.
        extra_wait_s: How much longer than in those trials the first token takes.
        answers: The length of an answer with each ending.
        is_wait_measured: Whether `first_token_s` rests on calls, and not on the policy.
        is_speed_measured: Whether `token_s` does.
        is_guess: Whether neither the policy nor any call has told a speed.
    """

    first_token_s: float
    forcing_s: float | None
    token_s: float
    best_token_s: float
    slowdown: float
    extra_wait_s: float
    answers: Mapping[Ending | None, AnswerLength]
    is_wait_measured: bool
    is_speed_measured: bool
    is_guess: bool

    def policy_time_s(self, time_left_s: float) -> float:
        """The time left, rescaled to the speed at which the policy's trials were measured."""
        return (time_left_s - self.extra_wait_s) / self.slowdown

    def thinking_tokens_of(self, step: Step) -> float:
        """The thinking that a step's effort label leads to, worked out from its trials' time."""
        writing_s = self.extra_wait_s + step.typical_s * self.slowdown - self.first_token_s
        return max(0.0, writing_s / self.token_s - self.answers[step.budget.ending].typical)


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


class _Point(NamedTuple):
    """A sample, with the concurrency or the prompt's length at which it was measured."""

    at: float
    value: float


def _medians(buckets: Mapping[int, Window[_Point]]) -> list[_Point]:
    """The median point of each bucket that has samples, in rising order."""
    samples = (buckets[bucket].values for bucket in sorted(buckets))
    return [
        _Point(median(each.at for each in points), median(each.value for each in points))
        for points in samples
        if points
    ]


@dataclass
class _Scenario:
    """What differs from one class of traffic to the next."""

    answer_tokens: defaultdict[Ending | None, deque[int]] = field(
        default_factory=lambda: defaultdict(lambda: deque(maxlen=TAIL))
    )
    slowdowns: Window[_Point] = field(default_factory=Window)


class LatencyModel:
    """A running estimate of one server's latency. The policy is its prior, and calls correct it.

    Attributes:
        slowdown: How many times as long as the policy's trials the latest calls have taken.
        settled: Whether `slowdown` rests on a full window of samples.
    """

    def __init__(self, policy: Policy) -> None:
        self._first_token_s: defaultdict[int, Window[_Point]] = defaultdict(Window)
        self._forcing_s: defaultdict[int, Window[float]] = defaultdict(Window)
        self._token_s: Window[_Point] = Window()
        self._token_s_by_load: defaultdict[int, Window[_Point]] = defaultdict(Window)
        self._scenarios = ByScenario(_Scenario)
        self.adopt(policy)

    def adopt(self, policy: Policy) -> None:
        """Compare with a new policy from now on. What is known of the server itself stays."""
        self._policy = policy
        self._policy_speed = policy.speed or _UNKNOWN_SPEED
        self._endings = {budget.ending for budget in policy.budgets}
        self._slowdowns: Window[_Point] = Window()
        for scenario in self._scenarios.latest.values():
            scenario.slowdowns = Window()
        for streams, token_s in self._token_s.values if self.compares_tokens else ():
            self._slowdowns.add(_Point(streams, token_s / self._policy_speed.latency_s))
        self.slowdown = 1.0
        self.settled = False
        self._fit()

    @property
    def compares_tokens(self) -> bool:
        """Whether the policy has a speed per token. If not, only whole times can be compared."""
        return self._policy.speed is not None

    def learn(self, traffic: Traffic, sample: LatencySample) -> None:
        """Update the estimates with a request's sample. An empty one counts towards PATIENCE."""
        wait = None
        if sample.first_token_s is not None:
            wait = _Point(traffic.characters, sample.first_token_s)
        self._first_token_s[traffic.length_class].add(wait)
        if sample.forcing_s is not None or sample.avoided_forcing:
            self._forcing_s[traffic.length_class].add(sample.forcing_s)
        if sample.answer_tokens is not None:
            answers = self._scenarios[traffic.scenario].answer_tokens
            answers[sample.ending].append(sample.answer_tokens)

        slowdown = sample.slowdown
        speed = None
        if sample.token_s is not None:
            speed = _Point(sample.streams, max(sample.token_s, _TINY))
            if slowdown is None and self.compares_tokens:
                slowdown = speed.value / self._policy_speed.latency_s
        self._token_s.add(speed)
        # Two buckets per doubling of concurrency, so a steady load does not evict other loads.
        self._token_s_by_load[round(2 * math.log2(sample.streams))].add(speed)

        slowdowns = self._slowdowns_of(traffic.scenario)
        slowdowns.add(None if slowdown is None else _Point(sample.streams, slowdown))
        self.slowdown = max(median([each.value for each in slowdowns.values] or [1.0]), _TINY)
        self.settled = len(slowdowns.values) == RECENT
        self._fit()

    def forecast(self, traffic: Traffic, streams: float, *, guesses_load: bool = False) -> Forecast:
        """What to expect for a request that runs among so many streams, itself included.

        Args:
            traffic: The request's kind.
            streams: The load.
            guesses_load: Whether to assume that streams slow each other, until that is measured.
                n streams are then taken to run sqrt(n) times slower: the geometric mean of not at
                all, and of taking turns.
        """
        shape = self._shape
        guessed_slowdown = math.sqrt(streams) if guesses_load and not self._has_seen_load else 1.0
        slowdowns = [
            each.value * shape.token_s(streams) / shape.token_s(each.at)
            for each in self._slowdowns_of(traffic.scenario).values
        ]
        slowdown = median(slowdowns or [shape.token_s(streams) / shape.alone_s])
        first_token_s = self._first_token_s_at(traffic.characters)
        extra_wait_s = max(0.0, first_token_s - self._policy_speed.first_token_s)
        return Forecast(
            first_token_s=first_token_s,
            forcing_s=self._forcing_s_of(traffic.length_class),
            token_s=median(self._levels) * shape.token_s(streams) * guessed_slowdown,
            best_token_s=min(self._levels) * shape.alone_s,
            slowdown=max(slowdown * guessed_slowdown, _TINY),
            extra_wait_s=extra_wait_s if self.compares_tokens else 0.0,
            answers={each: self._answer_length(traffic.scenario, each) for each in self._endings},
            is_wait_measured=bool(self._first_token_s[traffic.length_class].values),
            is_speed_measured=len(self._token_s.values) >= _MAJORITY and guessed_slowdown == 1,
            is_guess=not self.compares_tokens and not self._token_s.values,
        )

    @property
    def batch_slowdown(self) -> BatchSlowdown:
        """Time per token against concurrency, scaled to match the latest calls."""
        level = median(self._levels)
        return BatchSlowdown(self._shape.alone_s * level, self._shape.per_stream_s * level)

    @property
    def planned_quickest_s(self) -> float:
        """The least time that a reply could take on the server that the policy was measured on."""
        return max(self._policy.least_s, self._policy_speed.seconds_for(1.0))

    def quickest_reply_s(self, traffic: Traffic, *, by_labels: bool) -> float:
        """The least time that any reply could take, below which a request is refused.

        Args:
            traffic: The request's kind.
            by_labels: Whether budgets are effort labels, so that even the least one thinks.
        """
        if by_labels:
            slowdowns = [each.value for each in self._slowdowns_of(traffic.scenario).values]
            if len(slowdowns) < RECENT:
                slowdowns.append(1.0)
            return min(slowdowns) * self._policy.least_s
        waits_s = [each.value for each in self._first_token_s[traffic.length_class].values]
        if len(waits_s) < _MAJORITY:
            waits_s.append(self._policy_speed.first_token_s)
        return min(waits_s) + min(self._levels) * self._shape.alone_s

    def as_prior_of(self, policy: Policy) -> Policy:
        """A policy with the speed and the answers' length that have been seen, if it lacks them."""
        if policy.speed is None and self._token_s.values:
            speed = ModelledWall(self.batch_slowdown.alone_s, self._first_token_s_at(_SHORT_PROMPT))
            policy = replace(policy, speed=speed)
        lengths = [each["answer_tokens"] for each in self.estimates()["scenarios"]]
        if policy.answer_tokens is None and lengths:
            policy = replace(policy, answer_tokens=max(lengths))
        return policy

    def estimates(self) -> Json:
        """The figures that budgets rest on now, for a person to read."""
        scenarios = [
            {
                "scenario": name,
                "ending": ending,
                "answer_tokens": self._answer_length(name, ending).long,
                "answers_seen": len(lengths),
            }
            for name, scenario in list(self._scenarios.latest.items())
            for ending, lengths in scenario.answer_tokens.items()
            if lengths
        ]
        prompts = [
            {
                "characters": length_class,
                "first_token_s": median(each.value for each in window.values),
                "second_call_s": self._forcing_s_of(length_class),
            }
            for length_class, window in sorted(self._first_token_s.items())
            if window.values
        ]
        return {
            "token_s": self.batch_slowdown.alone_s,
            "per_stream_s": self.batch_slowdown.per_stream_s,
            "calls_seen": len(self._token_s.values),
            "prompts": prompts,
            "scenarios": scenarios,
        }

    def _fit(self) -> None:
        """Refit the model to its samples.

        The time per token has a shape, which is a line through all the loads that have been seen,
        and levels, which are the latest calls' times over what that line predicts. So a server
        that slows at one load is known to have slowed at every load.
        """
        self._waits = _medians(self._first_token_s)
        points = _medians(self._token_s_by_load)
        policy_token_s = self._policy_speed.latency_s
        shape = BatchSlowdown.fit(points)
        if shape is None and self.compares_tokens:
            shape = BatchSlowdown.fit([(1.0, policy_token_s), *points])
        self._has_seen_load = shape is not None or any(round(each.at) > 1 for each in points)
        self._shape = shape or BatchSlowdown(policy_token_s)
        self._levels = [each.value / self._shape.token_s(each.at) for each in self._token_s.values]
        if not self._levels or (len(self._levels) < RECENT and self.compares_tokens):
            self._levels.append(policy_token_s / self._shape.alone_s)

    def _first_token_s_at(self, characters: int) -> float:
        """The time to first token, on a line between those of the lengths that have been seen."""
        if not self._waits:
            return self._policy_speed.first_token_s
        shortest, longest = self._waits[0], self._waits[-1]
        if Traffic(None, characters).length_class < Traffic(None, round(shortest.at)).length_class:
            # A much longer prompt's time to first token is only an upper bound on this one's.
            return min(self._policy_speed.first_token_s, shortest.value)
        if characters <= longest.at or shortest is longest:
            lengths, waits_s = zip(*self._waits, strict=True)
            return float(np.interp(characters, lengths, waits_s))
        per_character_s = max(0.0, (longest.value - shortest.value) / (longest.at - shortest.at))
        return longest.value + per_character_s * (characters - longest.at)

    def _forcing_s_of(self, length_class: int) -> float | None:
        waits_s = self._forcing_s[length_class].values
        return median(waits_s) if waits_s else None

    def _slowdowns_of(self, scenario: str | None) -> Window[_Point]:
        """A scenario's slowdown samples: shared by all if per token, its own if per whole call."""
        return self._slowdowns if self.compares_tokens else self._scenarios[scenario].slowdowns

    def _answer_length(self, scenario: str | None, ending: Ending | None) -> AnswerLength:
        """The length of a scenario's recent answers with an ending. The policy is the prior."""
        lengths = list(self._scenarios[scenario].answer_tokens[ending])
        if len(lengths) < RECENT:
            lengths.append(planned_answer_tokens(self._policy, ending))
        lengths.sort()
        return AnswerLength(median(lengths), lengths[math.ceil(0.95 * len(lengths)) - 1])


def planned_answer_tokens(policy: Policy, ending: Ending | None) -> int:
    """The length of a long answer with an ending, as the policy has it."""
    return policy.answer_tokens_of(ending) or _UNKNOWN_ANSWER_TOKENS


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
    # Uncounted chunks may be only a summary of the thinking, unless it is one that can be cut.
    is_counted = call.counted or (call.trace.chunks and not call.trace.estimated)
    if waited_s is None or not (is_counted or is_cut):
        return None
    first_chunk_tokens = call.trace.chunks[0].tokens if call.trace.chunks else 1
    later_tokens = call.output_tokens - first_chunk_tokens
    if later_tokens < _LEAST_GAPS:
        return None
    return (call.last_token_s - waited_s) / later_tokens


def answer_tokens(call: Transcript) -> int:
    """The length of the answer that a call gave."""
    return max(1, call.output_tokens - (call.thinking_tokens or 0))
