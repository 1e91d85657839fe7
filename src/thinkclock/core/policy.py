"""A policy: from time left and scenario to a budget, with any fitted stop rules."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from thinkclock.core.budgets import LINE_PREFIX, Budget, Ending
from thinkclock.core.chat import Form
from thinkclock.core.time import TOLERANCE_S, DeadlineFor, ModelledWall

BUDGET_SPENT = 0.95
"""Thinking that used this share of its budget was stopped by it: servers count tags too."""
UNNAMED_SCENARIO = "(none)"
"""What requests without a scenario are called, in a log where others have one."""


@dataclass(frozen=True)
class FittedRule:
    """A cap and a threshold, with what they gave on the traces that they were fitted to.

    Attributes:
        cap: The most tokens of thinking.
        threshold: Thinking stops at the first probe whose confidence is above this. With None,
            no probe is made.
        success: The share of right answers, with no deadline.
        mean_tokens: The tokens that a request writes on average, probes and answer included.
    """

    cap: int
    threshold: float | None
    success: float
    mean_tokens: float

    def __str__(self) -> str:
        if self.threshold is None:
            return f"a cap of {self.cap:,} tokens"
        return f"a confidence above {self.threshold:g}, or {self.cap:,} tokens"


class Segment(NamedTuple):
    """The requests that share a threshold: those of one scenario, with one kind of answer."""

    scenario: str | None
    form: Form


class Unprobed(StrEnum):
    """Why self-tuning makes no probes for some requests."""

    NO_GAIN = "no_gain"
    """They saved nothing, as on open prose."""
    NO_LOGPROBS = "no_logprobs"
    """They failed, or came with no confidence."""
    NO_PREFIX_CACHE = "no_prefix_cache"
    """Each read the prompt and the thinking anew."""
    NO_FORCING = "no_forcing"
    """No answer can be forced on this server."""
    TOO_MANY_SCENARIOS = "too_many_scenarios"
    """There is no room for their scenario."""


class StopReason(StrEnum):
    """Why a reply's thinking ended."""

    MODEL = "model"
    """The model ended it by itself."""
    BUDGET = "budget"
    """It spent the policy's budget, or what the caller's own limit left."""
    DEADLINE = "deadline"
    """The rest of the time was needed for the answer."""
    SURE = "sure"
    """A probe showed that the model was sure of its answer."""
    LOAD = "load"
    """Other requests had more use for the server."""


@dataclass(frozen=True)
class Step:
    """One rule of a policy: the budget to use when at least some time is left.

    Attributes:
        from_s: The least time left at which this step applies.
        budget: The budget to use then, with its ending if the trials had one.
        typical_s: The median time of that budget's trials.
        slow_s: Their p90 time.
        answer_tokens: If it has an ending, the 95th percentile of its answers' lengths.
        spent_share: The share of its trials that thought until the budget was spent.
    """

    from_s: float
    budget: Budget
    typical_s: float
    slow_s: float
    answer_tokens: int | None = None
    spent_share: float | None = None


@dataclass(frozen=True)
class Policy:
    """The budget to give a request, for each amount of time that it may have left.

    `plan --save` fits one to trials, and the governor follows it.

    Attributes:
        steps: The steps for any request, in rising order of `from_s`.
        scenarios: Steps of their own, for the scenarios that have them.
        speed: The serving speed at which the steps' times hold. None if the trials had no
            token counts.
        answer_tokens: The 95th percentile of the answers' lengths.
        least_s: The time of the quickest trial.
        model: The model that the trials measured.
        load: The load on the server at which its times hold, such as "10/s", if that is known.
        deadline_for: The moment of a reply that has to come before the deadline: `last-token` or
            `first-answer`. The steps' times run up to it.
        control: How the trials were held to their budgets, if that is known.
        answer_prefix: The words with which their forced answers began.
        prefill: How their thoughts were handed to the server for that, if it is known.
        brief_prefix: The words with which their brief answers began.
        has_switch: Whether the model's own switch turned its thinking off, under an ending.
        frontier: Stop rules that were fitted to probes, cheapest first. An idle server follows
            the last, and a busy one an earlier one. Each holds beside the step's own budget.
        probed_forms: The kinds of answer that those rules were fitted to. No other is probed.
        thresholds: The confidence above which thinking stops, for each scenario and kind of answer
            that has learnt one from audits. These take the place of the frontier's.
        upstream_model: What the server itself called the model when it was measured.
        fingerprint: That server's `system_fingerprint`.
        on_time: The share of requests that it was planned to have on time, if it was.
    """

    steps: tuple[Step, ...]
    scenarios: Mapping[str, tuple[Step, ...]] = field(default_factory=dict)
    speed: ModelledWall | None = None
    answer_tokens: int | None = None
    least_s: float = 0.0
    model: str | None = None
    load: str | None = None
    deadline_for: DeadlineFor = DeadlineFor.LAST_TOKEN
    control: str | None = None
    answer_prefix: str = ""
    prefill: str | None = None
    brief_prefix: str = LINE_PREFIX
    has_switch: bool = False
    frontier: tuple[FittedRule, ...] = ()
    on_time: float | None = None
    probed_forms: frozenset[Form] = frozenset({Form.PROSE})
    thresholds: Mapping[Segment, float] = field(default_factory=dict)
    upstream_model: str | None = None
    fingerprint: str | None = None

    def steps_of(self, scenario: str | None) -> tuple[Step, ...]:
        """A scenario's own steps, or else those for any request."""
        return self.scenarios.get(UNNAMED_SCENARIO if scenario is None else scenario, self.steps)

    def step(self, time_left_s: float, scenario: str | None = None) -> Step:
        """The last step that there is time for; the first, if there is time for none."""
        steps = self.steps_of(scenario)
        for step in reversed(steps):
            if step.from_s <= time_left_s + TOLERANCE_S:
                return step
        return steps[0]

    @property
    def budgets(self) -> tuple[Budget, ...]:
        """Every budget that some step uses, smallest first."""
        return tuple(sorted({step.budget for step in self._all_steps}))

    @property
    def has_endings(self) -> bool:
        """Whether any step chooses an ending."""
        return any(budget.ending is not None for budget in self.budgets)

    @property
    def stops_when_sure(self) -> bool:
        """Whether any of its rules makes probes."""
        return bool(self.thresholds) or any(rule.threshold is not None for rule in self.frontier)

    @property
    def has_brief_prefix(self) -> bool:
        """Whether `brief_prefix` may be needed: for an ending, or for a probe."""
        return self.has_endings or self.stops_when_sure

    def answer_tokens_of(self, ending: Ending | None) -> int | None:
        """The largest p95 answer length among the steps with an ending; or else the policy's."""
        lengths = [step.answer_tokens for step in self._all_steps if step.budget.ending is ending]
        return max(filter(None, lengths), default=self.answer_tokens)

    @property
    def _all_steps(self) -> list[Step]:
        return [step for steps in (self.steps, *self.scenarios.values()) for step in steps]
