"""How one policy's budgets are enforced on one server."""

import asyncio
import logging
import math

from thinkclock.core.endings import Ending
from thinkclock.core.policy import Policy
from thinkclock.govern.forcing_check import ForcingCheck
from thinkclock.models.controls import usable_controls
from thinkclock.models.protocol import Control, Model, Prefill
from thinkclock.thinking.forcing import Forcing
from thinkclock.thinking.limits import Limits

_RECHECK_S = 5.0
"""While every request fails for want of forcing, the server is checked again this often."""

_log = logging.getLogger("thinkclock")


class Enforcement:
    """Picks the control, checks that answers can be forced, and does without if they cannot.

    Args:
        model: The model that is served.
        policy: Its policy.
        asked: The control that the user insists on, if any.
        limits: A run's own settings, for an agent. The run has made its own check.

    Raises:
        InputError: The model cannot be held to the policy's budgets.

    Attributes:
        control: The control in use.
        obstacle: Why no request can be served, if that is so.
    """

    def __init__(
        self, model: Model, policy: Policy, asked: Control | None, limits: Limits | None
    ) -> None:
        self._model = model
        self._policy = policy
        self._asked = asked
        self._limits = limits
        self.control = _choose_control(model, policy, asked)
        self.obstacle: str | None = None
        self._check = ForcingCheck(model, policy, self._take_finding)
        self._recheck_at_s = math.inf

    def for_policy(self, policy: Policy) -> "Enforcement":
        """That of a new policy for the same server. It keeps any finding that still holds."""
        successor = Enforcement(self._model, policy, self._asked, self._limits)
        successor._check.learn_from(self._check)
        return successor

    def start_check(self) -> None:
        """Begin any check that is due. A server that failed it may have been mended since."""
        if asyncio.get_running_loop().time() >= self._recheck_at_s:
            self._recheck_at_s = math.inf
            self._check = ForcingCheck(self._model, self._policy, self._take_finding)
        if self._needs_check:
            self._check.start()

    async def wait_for_check(self, most_s: float) -> None:
        """Begin it likewise, and wait this long at most. No request ever does."""
        self.start_check()
        await self._check.wait(most_s)

    @property
    def is_checking(self) -> bool:
        """Whether the check has yet to reach a finding."""
        return self._needs_check and not self._check.is_settled

    @property
    def _needs_check(self) -> bool:
        return self.control is Control.CUT and self._limits is None

    def prefill(self) -> Prefill:
        """The way to hand a thought over, as far as is known now."""
        return self.forcing().prefill

    async def aclose(self) -> None:
        """Stop any check that is running."""
        await self._check.aclose()

    def forcing(self) -> Forcing:
        """How an answer is forced: as it was in the trials, or as the run says."""
        if self._limits is not None:
            return self._limits.forcing
        # A server's own stop gives another answer than a second call does. It is used only where
        # the policy does not rest on what a second call gave.
        policy = self._policy
        measured_by_forcing = (
            policy.control == Control.CUT or bool(policy.answer_prefix) or policy.has_endings
        )
        return Forcing(
            answer_prefix=policy.answer_prefix,
            has_switch=self._check.has_switch,
            prefill=self._check.prefill,
            server_may_stop=not measured_by_forcing,
        )

    def _take_finding(self, obstacle: str | None) -> None:
        if obstacle is None:
            self.obstacle = None
        else:
            self._do_without_forcing(obstacle)

    def _do_without_forcing(self, obstacle: str) -> None:
        """Turn to the server's own budget; or else fail, and not serve what was never measured."""
        problem = f"Forcing an answer is unsupported on this server: {obstacle}."
        has_brief = any(budget.ending is Ending.BRIEF for budget in self._policy.budgets)
        # Without a number of tokens to send, a server needs no budget of its own.
        has_numbers = any(budget.tokens is not None for budget in self._policy.budgets)
        other_control = Control.BUDGET if has_numbers else Control.EFFORT
        if other_control in self._model.controls and self._asked is None and not has_brief:
            self.control = other_control
            _log.warning("%s Its own budget is used, which a deadline cannot cut short.", problem)
        else:
            self.obstacle = problem
            self._recheck_at_s = asyncio.get_running_loop().time() + _RECHECK_S
            remedy = "plan without brief endings" if has_brief else "choose another control"
            _log.error("%s This policy cannot be served; mend the server, or %s.", problem, remedy)


def _choose_control(model: Model, policy: Policy, asked: Control | None) -> Control:
    """The control that the user asks for; or the policy's own; or else the model's best."""
    only_unlimited = all(budget.is_unlimited for budget in policy.budgets)
    if asked is None and only_unlimited and Control.CUT in model.controls:
        return Control.CUT  # it takes no control to be unlimited, but a cut to be on time
    usable = usable_controls(model.controls, policy.budgets, asked, "`policy`")
    for control in usable:
        if control == policy.control:
            return control
    return usable[0]
