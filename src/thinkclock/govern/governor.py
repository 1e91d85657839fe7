"""The choice of a budget for each request, and the count of how they ended."""

import asyncio
import logging
import math
from collections import Counter
from dataclasses import replace

from thinkclock.core.budgets import UNLIMITED
from thinkclock.core.policy import Policy, Step
from thinkclock.core.units import format_duration
from thinkclock.govern.pace import Pace
from thinkclock.govern.turn import DeadlineError, Emit, GovernedReply, Order, Turn
from thinkclock.models.controls import candidates
from thinkclock.models.protocol import Control, Model, ModelError, Request

DRIFT = 1.5
OUTCOMES = ("on_time", "late", "missed", "refused", "error")

_log = logging.getLogger("thinkclock")


class AsyncGovernor:
    """For one event loop. `outcomes` counts requests: `late` has an answer, `missed` has none."""

    def __init__(
        self, model: Model, policy: Policy, control: Control | None = None, fallback: bool = False
    ) -> None:
        self.model, self.policy, self.pace = model, policy, Pace(policy)
        if not control and policy.budgets == [UNLIMITED] and Control.CUT in model.controls:
            control = Control.CUT  # it takes no control to be unlimited, but a cut to be on time
        usable = candidates(model.controls, policy.budgets, control, "--policy")
        self.control = next((each for each in usable if each == policy.control), usable[0])
        self.outcomes: Counter[str] = Counter()
        self.drifted = False
        self._fallback = fallback

    @property
    def miss_rate(self) -> float | None:
        """The share of the requests that ran which had no whole answer in time."""
        misses = self.outcomes["late"] + self.outcomes["missed"]
        return misses / ran if (ran := misses + self.outcomes["on_time"]) else None

    def accept(
        self, request: Request, deadline_s: float, scenario: str | None, arrived_s: float
    ) -> Order:
        """Pick the budget, or refuse. Time since `arrived_s`, on the loop's clock, is spent."""
        now_s = asyncio.get_running_loop().time()
        left_s, steps = arrived_s + deadline_s - now_s, self.policy.steps_of(scenario)
        if left_s < (least_s := self.pace.least_s(now_s, labels=self.control is Control.EFFORT)):
            self.outcomes["refused"] += 1
            raise DeadlineError(
                f"{format_duration(max(0, left_s))} is left, and the quickest reply takes about "
                f"{format_duration(least_s)}.",
                refused=True,
            )
        step = self.policy.step(left_s / self.pace.slowdown, scenario)
        budget, cut = step.budget, False
        if self.control is not Control.EFFORT and (isinstance(budget, int) or budget == UNLIMITED):
            cut = self.control is Control.CUT
            # A stream that is watched can use the time between one step and the next.
            aim = steps[min(steps.index(step) + cut, len(steps) - 1)]
            budget = self._tokens(aim, left_s, request.max_tokens, cut)
        cheaper = steps[0] if self._fallback and step != steps[0] and left_s < math.inf else None
        if not request.extra.keys() & {"tools", "response_format"}:
            request = replace(request, answer_prefix=self.policy.answer_prefix)
        return Order(request, budget, step, cut, cheaper, arrived_s, deadline_s)

    async def carry_out(self, order: Order, emit: Emit | None = None) -> GovernedReply:
        try:
            reply = await Turn(self.model, self.pace, order, emit).run()
        except (DeadlineError, ModelError) as error:
            self.outcomes["error" if isinstance(error, ModelError) else "missed"] += 1
            raise
        finally:
            self._watch_drift()
        self.outcomes["late" if reply.late else "on_time"] += 1
        return reply

    def _tokens(self, step: Step, left_s: float, max_tokens: int | None, cut: bool) -> int | str:
        """The step's budget, within the time and the caller's own limit; or none at all."""
        most = step.budget if isinstance(step.budget, int) else math.inf
        # The policy has already weighed the time for a step that it moved up to.
        if cut or not step.from_s:
            most = min(most, self.pace.affordable(left_s, hopeful=cut))
        if max_tokens:
            most = min(
                most, max_tokens - min(max(self.pace.answer_tokens, max_tokens // 4), max_tokens)
            )
        if most == math.inf:
            return UNLIMITED
        return int(most) if most >= self.model.least_budget else 0

    def _watch_drift(self) -> None:
        slowdown = self.pace.slowdown
        # It clears nearer to the policy's speed than it trips, so that it does not flap.
        limit = DRIFT**0.5 if self.drifted else DRIFT
        drifted = self.pace.settled and not 1 / limit <= slowdown <= limit
        if drifted and not self.drifted:
            _log.warning(
                "Live speed has drifted: calls take %.2g times as long as the policy's trials. "
                "Budgets follow the live speed; measure and plan again to refit the policy.",
                slowdown,
            )
        self.drifted = drifted
