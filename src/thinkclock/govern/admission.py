"""What the governor decides for a request that it admits."""

from collections.abc import Callable
from dataclasses import dataclass

from thinkclock.core.budgets import Budget
from thinkclock.core.deadline_for import DeadlineFor
from thinkclock.core.policy import Step
from thinkclock.core.requests import Request
from thinkclock.core.stopping import StopReason
from thinkclock.govern.forecast import Forecast, Traffic
from thinkclock.govern.line import Place
from thinkclock.govern.terms import Terms
from thinkclock.models.protocol import Prefill
from thinkclock.thinking.forcing import Forcing


@dataclass(frozen=True, kw_only=True)
class Admission:
    """A request, with the budget and the deadline that it will be held to.

    Attributes:
        request: What the caller sent.
        terms: Its deadline.
        ceiling: The caller's own limit on thinking, if there is one.
        traffic: Its kind.
        place: Its place among the requests that run.
        forecast: The pace that it can expect.
        deadline_for: The moment of its reply that has to come by the deadline.
        step: The policy's step for its time left.
        budget: That step's budget, fitted to the live speed and the caller's own limit.
        limited_by: What holds that budget down, to be given as the reason if it is spent.
        cut: Whether the governor enforces the budget itself, and not the server.
        forcing: How its answer is forced then.
        latest_prefill: Gives the way to hand its thought over, which a running check may change.
        avoids_second_call: Whether it makes one call because a second is thought too slow.
        fallback_step: A cheaper step to start as well, if the call looks like being late.
    """

    request: Request
    terms: Terms
    ceiling: Budget | None
    traffic: Traffic
    place: Place
    forecast: Forecast
    deadline_for: DeadlineFor
    step: Step
    budget: Budget
    limited_by: StopReason
    cut: bool
    forcing: Forcing
    latest_prefill: Callable[[], Prefill]
    avoids_second_call: bool
    fallback_step: Step | None
