"""A policy: from time left and scenario to a budget."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from thinkclock.core.clocks import ModelledWall
from thinkclock.core.units import TOLERANCE_S


@dataclass(frozen=True)
class Step:
    """Use `budget` with `from_s` or more left. Nine in ten of its trials took under `slow_s`."""

    from_s: float
    budget: int | str
    typical_s: float
    slow_s: float


@dataclass(frozen=True)
class Policy:
    """Its times hold at `speed`, which is None if the trials had no token counts.

    `answer_tokens` is the 95th percentile of the answers, and `least_s` the quickest trial.
    `control` and `answer_prefix` say how the trials were held to their budgets, if that is known.
    """

    steps: tuple[Step, ...]
    scenarios: Mapping[str, tuple[Step, ...]] = field(default_factory=dict)
    speed: ModelledWall | None = None
    answer_tokens: int | None = None
    least_s: float = 0.0
    model: str | None = None
    control: str | None = None
    answer_prefix: str = ""

    def steps_of(self, scenario: str | None) -> tuple[Step, ...]:
        return self.scenarios.get(scenario or "", self.steps)

    def step(self, time_left_s: float, scenario: str | None = None) -> Step:
        steps = self.steps_of(scenario)
        return [steps[0], *(s for s in steps if s.from_s <= time_left_s + TOLERANCE_S)][-1]

    @property
    def budgets(self) -> list[int | str]:
        every = (self.steps, *self.scenarios.values())
        return list(dict.fromkeys(step.budget for steps in every for step in steps))
