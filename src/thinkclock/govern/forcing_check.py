"""The governor's own check that answers can be forced, on a server that may not be up yet."""

import asyncio
import logging
from collections.abc import Callable

from thinkclock.core.policy import Policy
from thinkclock.models.errors import ModelError, is_bad_request
from thinkclock.models.protocol import Model, Prefill
from thinkclock.thinking.prefill_search import UNVERIFIED, find_prefill, has_switch

_RETRY_S = 2.0
"""A server that is down is tried this often, so that it is checked before traffic reaches it."""
_SEARCHES_AFTER_ERRORS = 3
"""A 500 may be a template's refusal or a passing fault. Only one that recurs is believed."""

_log = logging.getLogger("thinkclock")


class ForcingCheck:
    """Finds how this server takes a thought. A policy may have been measured on another.

    Args:
        model: The model that is served.
        policy: Its policy, whose own way is tried first, and used until the check has ended.
        on_finding: Is told why no way works; or None, if one does.

    Attributes:
        prefill: The way to use.
        has_switch: Whether to turn thinking off by the model's own switch.
        is_settled: Whether it has reached a finding.
    """

    def __init__(
        self, model: Model, policy: Policy, on_finding: Callable[[str | None], None]
    ) -> None:
        self._model = model
        self._policy = policy
        self._on_finding = on_finding
        self._measured = next((way for way in model.prefills if way == policy.prefill), None)
        self.has_switch = policy.has_switch
        self.prefill = self._measured or Prefill.CONTENT
        self.is_settled = not model.prefills and not policy.has_switch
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
        """All that its finding depends on, apart from the server."""
        return self._prefixes, self._measured, self._policy.has_switch

    @property
    def _prefixes(self) -> list[str]:
        prefixes = [self._policy.answer_prefix]
        if self._policy.has_brief_prefix:
            prefixes.append(self._policy.brief_prefix)
        return prefixes

    def start(self) -> None:
        """Run it in the background, unless it is running or has a finding."""
        if not self.is_settled and (self._running is None or self._running.done()):
            self._running = asyncio.create_task(self._run())

    async def wait(self, most_s: float) -> None:
        """Wait for the try that is running. If the server is down, that ends with no finding."""
        if self._running is not None:
            await asyncio.wait([self._running], timeout=most_s)

    async def aclose(self) -> None:
        """Stop it."""
        if self._retry is not None:
            self._retry.cancel()
        if self._running is not None:
            self._running.cancel()
            await asyncio.wait([self._running])

    async def _run(self) -> None:
        try:
            if self._model.prefills:
                await self._check_prefill()
            if self.has_switch:
                await self._check_switch()
        except ModelError as error:
            if not is_bad_request(error):
                self._try_again_later(error)
                return
            _log.warning("Forcing is not verified: the server refuses the check (%s).", error)
        self.is_settled = True

    def _try_again_later(self, error: ModelError) -> None:
        if self._retry is None:
            _log.info("Forcing cannot be checked yet (%s); the check goes on trying.", error)
        else:
            self._retry.cancel()
        # A refused key or a wrong name does not mend itself, so then only a request tries again.
        if error.retryable:
            self._retry = asyncio.get_running_loop().call_later(_RETRY_S, self.start)

    async def _check_prefill(self) -> None:
        finding = await find_prefill(self._model, self._prefixes, self._measured)
        if finding.prefill is None:
            self._failed_searches += 1
            if finding.saw_server_error and self._failed_searches < _SEARCHES_AFTER_ERRORS:
                raise ModelError(finding.obstacle, 500)
            self._has_failed = True
            self._on_finding(finding.obstacle)
            return
        self.prefill = finding.prefill
        self._on_finding(None)
        if not finding.is_verified:
            _log.warning(UNVERIFIED)

    async def _check_switch(self) -> None:
        self.has_switch = await has_switch(self._model, self._policy.brief_prefix)
        if not self.has_switch:
            _log.warning(
                "The policy's budget of 0 was measured with the model's own switch, which does "
                "not work on this server. An empty thought stands in, and may answer otherwise."
            )
