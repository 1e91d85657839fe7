"""How a policy's budgets are enforced on one server, and the checks that they still fit it."""

import asyncio
import logging
import math
from collections import deque
from collections.abc import Callable
from enum import StrEnum
from statistics import fmean

from thinkclock.core.budgets import Budget, Ending, most_tokens
from thinkclock.core.notices import Notice
from thinkclock.core.policy import BUDGET_SPENT, Policy, Step, StopReason
from thinkclock.core.reply import Identity
from thinkclock.core.time import loop_time_s
from thinkclock.models.protocol import (
    Control,
    Model,
    ModelError,
    Prefill,
    is_bad_request,
    usable_controls,
)
from thinkclock.thinking.check import Finding, check_forcing
from thinkclock.thinking.forcing import Forcing
from thinkclock.thinking.loop import Limits

_RECHECK_S = 5.0
"""While requests fail because forcing does not work, the check is repeated this often."""
_RETRY_S = 2.0
"""A server that is down is tried this often, so that it is checked before traffic reaches it."""
_SEARCHES_AFTER_ERRORS = 3
"""A 500 may be a template's refusal or a transient fault, so it must recur this many times."""

_LATEST_REPLIES = 100
"""Whether a policy is stale is judged by this many replies."""
_MOST_BUILDS = 8
"""With no policy, so many builds of the model may serve side by side."""
_FAR_MORE_CUTS = 0.25
"""It is if the share that spend their budgets is this much above that of its trials, and is so by
`_STANDARD_ERRORS` too. Live traffic is never quite like the tasks that were measured."""
_STANDARD_ERRORS = 3

_log = logging.getLogger("thinkclock")


class Enforcement:
    """Picks the control, checks that answers can be forced, and falls back if they cannot.

    Args:
        model: The model that is served.
        policy: Its policy.
        asked: The control that the user insists on, if any.
        limits: A run's own settings, for an agent. The run has made its own check.
        tunes: Whether probes are made, whatever the policy says.

    Raises:
        InputError: The model cannot be held to the policy's budgets.

    Attributes:
        control: The control in use.
        failure: Why no request can be served, if that is so.
    """

    def __init__(
        self,
        model: Model,
        policy: Policy,
        asked: Control | None,
        limits: Limits | None,
        *,
        tunes: bool = False,
    ) -> None:
        self._model = model
        self._policy = policy
        self._asked = asked
        self._limits = limits
        self._tunes = tunes
        self.control = _choose_control(model, policy, asked)
        self.failure: str | None = None
        self._check = self._new_check()
        self._recheck_at_s = math.inf

    def for_policy(self, policy: Policy) -> "Enforcement":
        """The enforcement of a new policy on the same server. Findings that still hold are kept."""
        successor = Enforcement(self._model, policy, self._asked, self._limits, tunes=self._tunes)
        successor._check.learn_from(self._check)
        return successor

    def keep_control(self) -> None:
        """Never change to another control, whether forcing fails or a new policy comes."""
        self._asked = self.control

    def start_check(self) -> None:
        """Start the forcing check if it is due. A failed check is repeated: servers get fixed."""
        now_s = loop_time_s()
        if self.failure is not None and self._check.is_settled and now_s >= self._recheck_at_s:
            self._recheck_at_s = now_s + _RECHECK_S
            self._check = self._new_check()
        if self._needs_check:
            self._check.start()

    async def wait_for_check(self, most_s: float) -> None:
        """Begin any check that is due, and wait this long at most for its first try to end."""
        self.start_check()
        await self._check.wait(most_s)

    @property
    def is_checking(self) -> bool:
        """Whether the forcing check is needed and has no result yet."""
        return self._needs_check and not self._check.is_settled

    @property
    def _needs_check(self) -> bool:
        return self.control is Control.CUT and self._limits is None

    def prefill(self) -> Prefill:
        """The prefill to force with, as far as is known now."""
        return self.forcing().prefill

    async def aclose(self) -> None:
        """Stop any check that is running."""
        await self._check.aclose()

    def forcing(self) -> Forcing:
        """How an answer is forced: as it was in the trials, or as the run says."""
        if self._limits is not None:
            return self._limits.forcing
        if self.control is Control.HANDOVER:
            return Forcing(hands_over=True)
        # Having the server end the thinking gives a different answer from a forced call. So it
        # is allowed only if the policy was not measured with forced calls.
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

    def _new_check(self) -> "ForcingCheck":
        policy = self._policy
        prefixes = [policy.answer_prefix]
        if policy.has_brief_prefix or self._tunes:
            prefixes.append(policy.brief_prefix)
        return ForcingCheck(self._model, policy, prefixes, self._take_finding)

    def _take_finding(self, failure: str | None) -> None:
        """The forcing check's callback: clear the failure, or fall back to another control."""
        if failure is None:
            self.failure = None
        else:
            self._do_without_forcing(failure)

    def _do_without_forcing(self, failure: str) -> None:
        """Fall back to a handover, or to a limit that the server enforces; or else fail requests.

        There is no fallback if the user chose the control, or if the policy has brief endings: the
        answers would be of a kind that the policy never measured.
        """
        has_brief = any(budget.ending is Ending.BRIEF for budget in self._policy.budgets)
        # Without a number of tokens to send, a server needs no budget of its own.
        has_numbers = any(budget.tokens is not None for budget in self._policy.budgets)
        other_control = Control.BUDGET if has_numbers else Control.EFFORT
        if self._asked is None and _sets_no_budget(self._policy):
            self.control = Control.HANDOVER
            _log.warning(Notice("serving_by_handover", cause=failure))
        elif (
            other_control in self._model.capabilities.controls
            and self._asked is None
            and not has_brief
        ):
            self.control = other_control
            _log.warning(Notice("serving_without_forcing", cause=failure))
        else:
            self.failure = f"Forcing an answer is unsupported on this server: {failure}."
            self._recheck_at_s = loop_time_s() + _RECHECK_S
            if has_brief:
                _log.error(Notice("brief_endings_unservable", cause=failure))
            else:
                _log.error(Notice("control_unservable", cause=failure))


def _sets_no_budget(policy: Policy) -> bool:
    """Whether a policy is that of a governor which was given none: think until the deadline."""
    return policy.control is None and all(budget == Budget() for budget in policy.budgets)


def _choose_control(model: Model, policy: Policy, asked: Control | None) -> Control:
    """The control that the user asks for; or the policy's own; or else the model's best."""
    only_unlimited = all(budget.is_unlimited for budget in policy.budgets)
    if asked is None and policy.control == Control.HANDOVER:
        asked = Control.HANDOVER
    if asked is None and only_unlimited and Control.CUT in model.capabilities.controls:
        return Control.CUT  # an unlimited budget needs no control, but the deadline needs a cut
    capabilities = model.capabilities
    has_no_other_rescue = capabilities.is_hosted or capabilities.controls == (Control.EFFORT,)
    if asked is None and _sets_no_budget(policy) and has_no_other_rescue:
        return Control.HANDOVER
    usable = usable_controls(model.capabilities.controls, policy.budgets, asked, "`policy`")
    for control in usable:
        if control == policy.control:
            return control
    return usable[0]


class ForcingCheck:
    """Finds which prefill works on this server. The policy may have been measured on another.

    Args:
        model: The model that is served.
        policy: Its policy, whose own prefill is tried first, and used until the check has ended.
        prefixes: The answer prefixes that a prefill has to work with.
        on_finding: Is told why no prefill works; or None, if one does.

    Attributes:
        prefill: The prefill to force with.
        has_switch: Whether to turn thinking off by the model's own switch.
        is_settled: Whether it has reached a finding.
    """

    def __init__(
        self,
        model: Model,
        policy: Policy,
        prefixes: list[str],
        on_finding: Callable[[str | None], None],
    ) -> None:
        self._model = model
        self._policy = policy
        self._prefixes = prefixes
        self._on_finding = on_finding
        prefills = model.capabilities.prefills
        self._measured = next((each for each in prefills if each == policy.prefill), None)
        self.has_switch = policy.has_switch
        self.prefill = self._measured or Prefill.CONTENT
        self.is_settled = not prefills and not policy.has_switch
        self._has_failed = False
        self._failed_searches = 0
        self._running: asyncio.Task[None] | None = None
        self._retry: asyncio.TimerHandle | None = None

    def learn_from(self, earlier: "ForcingCheck") -> None:
        """Start from what a check of the same server has found, under an earlier policy."""
        if not earlier.is_settled or earlier._has_failed:
            return
        if self._measured in (None, earlier._measured):
            self.prefill = earlier.prefill
        if self._question == earlier._question:
            self.has_switch = earlier.has_switch
            self.is_settled = True

    @property
    def _question(self) -> tuple[object, ...]:
        """The check's inputs, apart from the server. Equal inputs can share a result."""
        return self._prefixes, self._measured, self._policy.has_switch

    def start(self) -> None:
        """Run the check in the background, unless it is running or has a result."""
        if not self.is_settled and (self._running is None or self._running.done()):
            self._running = asyncio.create_task(self._run())

    async def wait(self, most_s: float) -> None:
        """Wait for the try that is running. If the server is down, that ends with no finding."""
        if self._running is not None:
            await asyncio.wait([self._running], timeout=most_s)

    async def aclose(self) -> None:
        """Cancel the check and any scheduled retry."""
        if self._retry is not None:
            self._retry.cancel()
        if self._running is not None:
            self._running.cancel()
            await asyncio.wait([self._running])

    async def _run(self) -> None:
        """Try the check once. It stays unsettled if the server is down, or refuses the key."""
        try:
            switch_prefix = self._policy.brief_prefix if self._policy.has_switch else None
            finding = await check_forcing(
                self._model, self._prefixes, first=self._measured, switch_prefix=switch_prefix
            )
            self._take(finding)
        except ModelError as error:
            if not is_bad_request(error):
                self._try_again_later(error)
                return
            _log.warning(Notice("forcing_check_refused", error=str(error)))
        except Exception as error:  # from a user's own model; its requests raise it to them
            _log.warning(Notice("forcing_check_refused", error=repr(error)))
        self.is_settled = True

    def _try_again_later(self, error: ModelError) -> None:
        if self._retry is None:
            _log.info("Forcing cannot be checked yet (%s); the check goes on trying.", error)
        else:
            self._retry.cancel()
        # A bad key or model name is not transient: set no timer, and let the next request retry.
        if error.retryable:
            self._retry = asyncio.get_running_loop().call_later(_RETRY_S, self.start)

    def _take(self, finding: Finding) -> None:
        """Apply a result. A failure that may be a transient 500 is raised, to be retried."""
        if finding.failure is not None:
            self._failed_searches += 1
            if finding.saw_server_error and self._failed_searches < _SEARCHES_AFTER_ERRORS:
                raise ModelError(finding.failure, 500)
            self._has_failed = True
        else:
            self.prefill = next(iter(finding.capabilities.prefills), self.prefill)
            self.has_switch = self._policy.has_switch and finding.capabilities.has_switch
        self._on_finding(finding.failure)

        if not finding.is_verified:
            _log.warning(Notice("forcing_unverified"))
        if self._policy.has_switch and not self.has_switch:
            _log.warning(Notice("switch_unsupported"))


class Stale(StrEnum):
    """Why a policy no longer fits its server."""

    IDENTITY = "identity"
    """The server's model is not the one that was measured, or that it first had."""
    CUTS = "cuts"
    """Far more requests spend their whole budgets than the trials did."""


class Staleness:
    """Watches for signs that the model which is served is not the one that was planned for.

    Args:
        name: The model's name, for messages.
        is_hosted: Whether it is a hosted one, whose fingerprint says little.
        policy: The policy, if a user gave one.

    Attributes:
        latest: What the server has last called its model.
    """

    def __init__(self, name: str, is_hosted: bool, policy: Policy | None) -> None:
        self._name = name
        self._is_hosted = is_hosted
        self.latest = Identity()
        self.adopt(policy)

    def adopt(self, policy: Policy | None) -> None:
        """Compare with a new policy. One that names no model accepts the server as it now is."""
        self._has_policy = policy is not None
        self._expected = (
            Identity(policy.upstream_model, policy.fingerprint) if policy else Identity()
        )
        self._accepted: deque[Identity] = deque(maxlen=_MOST_BUILDS)
        self._differed: deque[bool] = deque(maxlen=_LATEST_REPLIES)
        self._spent: deque[tuple[bool, float]] = deque(maxlen=_LATEST_REPLIES)
        self._has_many_cuts = False

    @property
    def cause(self) -> Stale | None:
        """Why the policy is stale; None if nothing says that it is."""
        if any(self._differed):
            return Stale.IDENTITY
        return Stale.CUTS if self._has_many_cuts else None

    def saw_identity(self, identity: Identity) -> None:
        """Take in what the server called its model in one request."""
        if not any(identity):
            return
        self.latest = self.latest.updated(*identity)
        differs = self.latest.differs_from(self._expected, is_hosted=self._is_hosted)
        differs = differs and self.latest not in self._accepted
        if differs and self.cause is not Stale.IDENTITY:
            names = {"earlier": str(self._expected), "now": str(self.latest)}
            _log.warning(Notice("upstream_changed", model=self._name, **names))
        self._differed.append(differs)
        # Any part that the policy does not name is expected to stay as it first was.
        self._expected = self.latest.updated(*self._expected)
        if differs and not self._has_policy:
            self._accepted.append(self.latest)  # there is nothing to refit, so the alarm passes

    def saw_thinking(self, step: Step, thinking_tokens: int, stopped_by: str) -> None:
        """Take in an answer. One that was stopped short of its step's budget shows nothing."""
        if step.spent_share is None:
            return
        is_spent = thinking_tokens >= BUDGET_SPENT * most_tokens(step.budget)
        if not is_spent and stopped_by != StopReason.MODEL:
            return
        self._spent.append((is_spent, step.spent_share))
        share, expected = map(fmean, zip(*self._spent, strict=True))
        # A share's standard error is at most 0.5 / sqrt(n). It clears at half the limit.
        limit = max(_FAR_MORE_CUTS, _STANDARD_ERRORS * 0.5 / math.sqrt(len(self._spent)))
        had_many_cuts = self._has_many_cuts
        self._has_many_cuts = share - expected > (limit / 2 if had_many_cuts else limit)
        if self._has_many_cuts and not had_many_cuts:
            _log.warning(Notice("too_many_cuts", model=self._name, share=share, expected=expected))
