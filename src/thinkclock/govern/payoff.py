"""Whether probes pay. Where they cannot, self-tuning has to find that out cheaply, and stop."""

from collections import deque
from collections.abc import Sequence
from statistics import fmean

from thinkclock.core.policy import Unprobed
from thinkclock.formats.state import ModelState
from thinkclock.govern.audit import Audit

_FEWEST_TO_JUDGE = 30
_MOST_TO_JUDGE = 60
"""Probes are judged by the latest audits that made any: at least and at most so many."""
_MOST_WITHOUT_CONFIDENCE = 5
"""So many requests in a row whose probes had no confidence show that the server gives none."""
_FEWEST_CACHE_CHECKS = 20
_MOSTLY = 0.8
"""There is no prefix cache if this share of the audits say so. Noise in timing gives a half."""
_MOST_WASTE = 6
"""Trying probes out may lose as many tokens as this many requests write."""
_WASTE_A_REQUEST = 0.003
"""And this much more for each request that is served."""


class Payoff:
    """What probes have gained in the latest audits of one segment."""

    def __init__(self) -> None:
        self._latest: deque[Audit] = deque(maxlen=_MOST_TO_JUDGE)
        self._without_confidence = 0

    def saw_probes(self, *, had_confidence: bool) -> None:
        """Take in any request that made probes, be it an audit or not."""
        self._without_confidence = 0 if had_confidence else self._without_confidence + 1

    @property
    def lacks_logprobs(self) -> bool:
        """Whether probes have lately all failed, or come with no confidence."""
        return self._without_confidence >= _MOST_WITHOUT_CONFIDENCE

    def add(self, audit: Audit) -> None:
        """Take in an audit that made probes."""
        self._latest.append(audit)

    @property
    def mean_tokens(self) -> float:
        """What those audits wrote on average, apart from their probes."""
        return fmean(audit.tokens for audit in self._latest) if self._latest else 0.0

    def best_gain(self, thresholds: Sequence[float]) -> int:
        """The tokens that the best of some thresholds would have saved them all."""

        def gain(threshold: float) -> int:
            what_ifs = (audit.what_ifs.get(threshold) for audit in self._latest)
            return sum(each.harmless_gain for each in what_ifs if each is not None)

        return max(map(gain, thresholds), default=0)

    def why_not(self, thresholds: Sequence[float]) -> Unprobed | None:
        """Why probes do not pay, at any threshold that may keep the promise; None if they may."""
        misses = [each.missed_cache for each in self._latest if each.missed_cache is not None]
        if len(misses) >= _FEWEST_CACHE_CHECKS and fmean(misses) >= _MOSTLY:
            return Unprobed.NO_PREFIX_CACHE

        gain = self.best_gain(thresholds)
        has_had_its_chance = len(self._latest) >= _FEWEST_TO_JUDGE and gain <= 0
        if not thresholds or has_had_its_chance or gain < -_MOST_WASTE * self.mean_tokens:
            return Unprobed.NO_GAIN
        return None


class WasteBudget:
    """Limits what all of a model's segments together may lose by trying probes out.

    Each segment has to find out for itself, so ten of open prose would else lose ten times as much.

    Args:
        state: Keeps the waste so far, in requests' worth of tokens. It is changed in place.
    """

    def __init__(self, state: ModelState) -> None:
        self._state = state

    @property
    def is_spent(self) -> bool:
        """Whether segments in which probes have yet to gain anything must wait."""
        return self._state.waste > _MOST_WASTE

    def saw_request(self) -> None:
        """Allow a little more."""
        self._state.waste = max(0.0, self._state.waste - _WASTE_A_REQUEST)

    def charge(self, audit: Audit) -> None:
        """Count what an audit lost, at the threshold that did best on it."""
        gain = max((each.harmless_gain for each in audit.what_ifs.values()), default=0)
        self._state.waste += max(0, -gain) / max(1, audit.tokens)
