"""Learning a threshold from audits, with no gold answers. This is statistics, with no I/O.

An audit is a request that thinks on, with probes beside it. It shows for every threshold whether
stopping there would have changed its answer. The thresholds are tested from the strictest down,
and the first that fails ends the search, so that all the tests together risk only as much as one
(Learn then Test: Angelopoulos et al., 2021). Each test is a confidence sequence, which holds
however often it is looked at. A CUSUM watches for traffic that has changed since (Page, 1954).
"""

import logging
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from random import Random

from scipy.optimize import brentq
from scipy.special import bdtrc, betainc, betaln

from thinkclock.core.notices import Notice
from thinkclock.core.policy import Unprobed
from thinkclock.core.records import Tuning
from thinkclock.formats.state import SegmentState, Tally
from thinkclock.govern.audit import Audit, WhatIf
from thinkclock.govern.payoff import Payoff
from thinkclock.thinking.calls import ProbeCall

THRESHOLDS = (0.99999, 0.9999, 0.999, 0.995, 0.99, 0.98, 0.95, 0.9, 0.8, 0.7, 0.5)
"""Strictest first. They are spaced by their distance from 1, where those that matter lie."""
RISK = 0.05
"""The chance that the promise is false."""

_HOPELESS = 1e-3
"""A threshold is no longer tried once one that just keeps the promise would do as badly as it
with less than this chance. Trying it takes calls."""
_CHANGES_TO_SETTLE = 25
"""Learning takes up to as many audits as the promise allows this many changes in. That is enough
to show a threshold which changes half as many answers as it may."""
_WORTH_LEARNING = 0.01
"""A threshold has settled once no looser one could save this share of the tokens more."""

_FEARED_EXCESS = 3
"""The CUSUM looks for a share of changes that is this many times the promised one."""
_ALARM = math.log(1000)
"""The CUSUM at which the rule is given up: a likelihood ratio of 1,000."""

_UNPROBED_PER_AUDIT = 50
_LEAST_UNPROBED = 1000
"""Probes that did not pay are tried again after so many requests for each audit that was spent on
them, and at least these."""

_AUDITS_AT_FIRST = 32
"""So many audits may run at once, and one more for each that has ended. Otherwise a first burst
would be probed whole, before it is known whether probes pay."""
_MOST_UNCOUNTED = 1000
"""The limit on audits that wait to be counted behind an earlier one, which may have stalled."""

_log = logging.getLogger("thinkclock")


@lru_cache(maxsize=4096)  # most thresholds have the same counts as their neighbours
def upper_bound(changed: int, audits: int) -> float:
    """An upper bound on the share changed, which with chance 1 - RISK holds at every look.

    For a share q, take the audits' likelihood, averaged over all shares below q, over their
    likelihood at q. If the true share is q or more, that ratio reaches 1 / RISK with a chance of
    at most RISK, ever (Ville's inequality; Robbins, 1970). The bound is the q at which it does.

    >>> round(upper_bound(0, 90), 3), round(upper_bound(10, 500), 3)
    (0.049, 0.043)
    """
    same = audits - changed

    def log_ratio_over_limit(share: float) -> float:
        below = betaln(changed + 1, same + 1) + math.log(betainc(changed + 1, same + 1, share))
        at_share = changed * math.log(share) + same * math.log1p(-share)
        return float(below - math.log(share) - at_share + math.log(RISK))

    lowest, highest = (changed + 0.5) / (audits + 1), 1 - 1e-9
    if log_ratio_over_limit(highest) < 0:
        return 1.0
    return float(brentq(log_ratio_over_limit, lowest, highest))


@dataclass(eq=False)
class Ticket:
    """An audit's place in the order of counting.

    Short requests end first, and are the easy ones. So audits are counted in the order in which
    they began, or the first few would flatter every threshold.

    Attributes:
        thresholds: Those to try on it.
        audit: What it showed; None until it has been read.
    """

    thresholds: Sequence[float]
    audit: Audit | None = None


class Tuner:
    """Finds the loosest threshold that keeps the promise, for one segment of the traffic.

    Args:
        state: What is known so far. It is changed in place.
        max_changed: The share of answers that stopping early may change.
        audit_share: The share of requests that are audits once the threshold has settled.
        model: The model's name, for messages.
    """

    def __init__(
        self, state: SegmentState, max_changed: float, audit_share: float, model: str
    ) -> None:
        self.state = state
        self._max_changed = max_changed
        self._audit_share = audit_share
        self._about = {"model": model, "scenario": state.scenario, "form": state.form}
        self._tickets: deque[Ticket] = deque()
        self._payoff = Payoff()
        self._gains = False
        self._in_force: Tally | None = None
        self._is_settled = False
        if tuple(each.threshold for each in state.tallies) != THRESHOLDS:
            self.start_again()
        elif state.unprobed in (Unprobed.NO_LOGPROBS, Unprobed.NO_PREFIX_CACHE):
            self._resume()  # the server may have been mended before this restart
        else:
            self._choose()

    @property
    def threshold(self) -> float | None:
        """The confidence above which requests stop; None while nothing may stop early."""
        return None if self._in_force is None else self._in_force.threshold

    @property
    def audit_share(self) -> float:
        """The chance that the next request is an audit."""
        if self._in_force is None:
            return 1.0
        # It falls in a straight line, so on the way half of the requests are audits.
        settling = 1 - self.state.requests / (2 * self._audits_to_settle)
        share = self._audit_share if self._is_settled else max(self._audit_share, settling)
        # One changed answer is to be expected. Each more in a short time multiplies the audits.
        return min(1.0, share * max(1.0, math.exp(self.state.suspicion) / _FEARED_EXCESS))

    @property
    def has_gained(self) -> bool:
        """Whether probes would have saved anything in its latest audits."""
        return self._in_force is not None or self._gains

    def draw(self, chance: Random, *, may_audit: bool = True) -> Ticket | None:
        """Count a request that may be probed, and draw whether it is an audit."""
        state = self.state
        if state.unprobed is not None:
            if state.retry_in > 0:
                state.retry_in -= 1
                return None
            self._resume()
        state.requests += 1
        if len(self._tickets) >= _MOST_UNCOUNTED:
            self._give_up_on(self._tickets[0])
        if state.unprobed or not may_audit:
            return None
        if chance.random() >= self.audit_share or not self._has_room:
            return None
        self._tickets.append(Ticket([each.threshold for each in self._hopeful()]))
        return self._tickets[-1]

    def close(self, ticket: Ticket, audit: Audit) -> None:
        """Take in an audit that has been read. One from before a fresh start is ignored."""
        if ticket.audit is not None or ticket not in self._tickets:
            return
        ticket.audit = audit
        self._watch(audit)  # at once, since an alarm must not wait behind a slow audit
        while self._tickets and (oldest := self._tickets[0].audit):
            self._tickets.popleft()
            self._count(oldest)

    def saw_probes(self, probes: Sequence[ProbeCall]) -> None:
        """Learn from any request's probes whether the server gives a confidence."""
        ended = [probe for probe in probes if probe.has_ended]
        if not ended or self.state.unprobed:
            return
        self._payoff.saw_probes(had_confidence=any(each.confidence is not None for each in ended))
        if self._payoff.lacks_logprobs:
            error = ended[-1].error
            self._pause(Unprobed.NO_LOGPROBS, status=error.status if error else None)

    def count_stop(self, threshold: float) -> None:
        """Credit a request that stopped early with what such a stop saves in the audits."""
        tally = self.state.tallies[THRESHOLDS.index(threshold)]
        if tally.stops:
            self.state.tokens_saved += round(tally.skipped_tokens / tally.stops)

    def start_again(self) -> None:
        """Forget all that was learnt, and the audits that are running. Nothing stops early now."""
        self.state.tallies = [Tally(threshold=each) for each in THRESHOLDS]
        self.state.requests = 0
        self.state.suspicion = 0.0
        self._tickets.clear()
        self._resume()

    def status(self, *, is_audit: bool = False) -> Tuning:
        """Where it stands. While it is learning, the figures are the strictest threshold's."""
        state = self.state
        tally = self._in_force or state.tallies[0]
        return Tuning(
            learning=self._in_force is None and state.unprobed is None,
            audit=is_audit,
            threshold=self.threshold,
            audits=state.tallies[0].audits,
            changed=_share_changed(tally) if tally.audits else None,
            changed_bound=max(tally.bound, _share_changed(tally)) if tally.audits else None,
            tokens_saved=state.tokens_saved,
            unprobed=state.unprobed,
        )

    @property
    def _audits_to_settle(self) -> float:
        return _CHANGES_TO_SETTLE / self._max_changed

    @property
    def _has_room(self) -> bool:
        """Whether another audit may begin. That depends on nothing about the request."""
        running = sum(ticket.audit is None for ticket in self._tickets)
        return running < _AUDITS_AT_FIRST + self.state.tallies[0].audits

    def _give_up_on(self, ticket: Ticket) -> None:
        """Count an audit that has stalled as changed, so that those behind it can be counted."""
        what_ifs = dict.fromkeys(ticket.thresholds, WhatIf(True, True, 0, 0))
        self.close(ticket, Audit(what_ifs=what_ifs, tokens=0, probes=0))

    def _watch(self, audit: Audit) -> None:
        """Add an audit's log-likelihood ratio to the CUSUM, which never falls below 0."""
        if self._in_force is None or self._in_force.threshold not in audit.what_ifs:
            return
        promised = self._max_changed
        feared = min(_FEARED_EXCESS * promised, (1 + promised) / 2)
        has_changed = audit.what_ifs[self._in_force.threshold].changes
        ratio = feared / promised if has_changed else (1 - feared) / (1 - promised)
        self.state.suspicion = max(0.0, self.state.suspicion + math.log(ratio))
        if self.state.suspicion >= _ALARM:
            self._contradicted(self._in_force)

    def _count(self, audit: Audit) -> None:
        """Add an audit to the tallies, and act on what they now show."""
        earlier = self._in_force
        for tally in self.state.tallies:
            if tally.threshold in audit.what_ifs:
                _add(tally, audit.what_ifs[tally.threshold])
        if earlier is not None and earlier not in self._supported():
            self._contradicted(earlier)
            return
        if audit.probes:
            self._payoff.add(audit)
        self._choose()
        if audit.probes:
            self._judge_probes()
        if self._in_force is not None and self._in_force is not earlier:
            now = self._in_force
            figures = {"changed": now.changed, "audits": now.audits, "bound": now.bound}
            _log.info(Notice("threshold_learnt", threshold=now.threshold, **figures, **self._about))

    def _contradicted(self, tally: Tally) -> None:
        """Start again. A stricter threshold is no refuge: its evidence is as old as this one's."""
        _log.warning(Notice("threshold_contradicted", threshold=tally.threshold, **self._about))
        self.start_again()

    def _choose(self) -> None:
        """Put the loosest supported threshold in force, if it saves anything."""
        supported = self._supported()
        if self.state.unprobed or not supported or _gain(supported[-1]) <= 0:
            self._in_force = None
            return
        self._in_force = supported[-1]
        may_pass = [each for each in self._hopeful() if _share_changed(each) < self._max_changed]
        still_to_gain = max(map(_gain, may_pass), default=0.0) - _gain(self._in_force)
        self._is_settled = still_to_gain <= _WORTH_LEARNING * self._payoff.mean_tokens

    def _supported(self) -> list[Tally]:
        """The thresholds that are shown to keep the promise, and that have kept it since."""

        def is_supported(tally: Tally) -> bool:
            return max(tally.bound, _share_changed(tally)) <= self._max_changed

        return list(takewhile(is_supported, self.state.tallies))

    def _hopeful(self) -> list[Tally]:
        """The thresholds that may yet be shown to keep it."""

        def has_hope(tally: Tally) -> bool:
            return bool(bdtrc(tally.changed - 1, tally.audits, self._max_changed) >= _HOPELESS)

        return list(takewhile(has_hope, self.state.tallies))

    def _judge_probes(self) -> None:
        """Stop making probes if they do not pay, or if no threshold ever passes."""
        state = self.state
        state.fruitless_audits = 0 if self._in_force else state.fruitless_audits + 1
        hopeful = [each.threshold for each in self._hopeful()]
        self._gains = self._payoff.best_gain(hopeful) > 0
        if reason := self._payoff.why_not(hopeful):
            self._pause(reason)
        elif state.fruitless_audits > self._audits_to_settle:
            self._pause(Unprobed.NO_GAIN)

    def _pause(self, reason: Unprobed, status: int | None = None) -> None:
        """Let requests think on unprobed for a long while. `status` is that of a failed probe."""
        strictest = self.state.tallies[0]
        figures = {"audits": strictest.audits, "changed": strictest.changed, "status": status}
        requests = max(_LEAST_UNPROBED, _UNPROBED_PER_AUDIT * self.state.fruitless_audits)
        if reason is Unprobed.NO_GAIN:
            self.start_again()  # it will take other traffic for probes to pay
        self.state.unprobed = reason
        self.state.retry_in = requests
        self._tickets.clear()
        self._choose()
        _log.warning(Notice(f"unprobed_for_{reason}", requests=requests, **figures, **self._about))

    def _resume(self) -> None:
        """Make probes, and judge them afresh."""
        self.state.unprobed = None
        self.state.retry_in = 0
        self.state.fruitless_audits = 0
        self._payoff = Payoff()
        self._gains = False
        self._choose()


def _add(tally: Tally, what_if: WhatIf) -> None:
    tally.audits += 1
    tally.stops += what_if.stops
    tally.changed += what_if.changes
    tally.skipped_tokens += what_if.skipped_tokens
    tally.probe_tokens += what_if.probe_tokens
    # Each bound holds at every look, so the lowest holds too.
    tally.bound = min(tally.bound, upper_bound(tally.changed, tally.audits))


def _share_changed(tally: Tally) -> float:
    return tally.changed / max(1, tally.audits)


def _gain(tally: Tally) -> float:
    """The tokens that a threshold saves a request on average, net of its probes."""
    return (tally.skipped_tokens - tally.probe_tokens) / max(1, tally.audits)
