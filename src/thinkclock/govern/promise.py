"""The on-time promise: how wrong forecasts have been, how much risk may be taken, and if it holds.

A reply is late when it needs more time than was kept back for it. So the governor keeps the errors
of its past forecasts, replays them on each new request, and allows for their quantile at the
promised level (split conformal prediction). The misses that really happen then steer that level
(adaptive conformal inference: Gibbs and Candes, 2021).
"""

import logging
import math
from collections import Counter, defaultdict, deque
from enum import StrEnum
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from thinkclock.core.budgets import Ending
from thinkclock.core.chat import Json
from thinkclock.core.notices import Notice
from thinkclock.core.reply import Floats
from thinkclock.govern.latency import ByScenario

Number = TypeVar("Number", float, Floats)

DEFAULT_ON_TIME = 0.95

HISTORY = 2000
"""The errors that are kept: enough to have 20 beyond the 99th percentile."""
_STEERING = 0.15
"""Each miss lowers the logarithm of the risk by this, so five too many halve it."""
_LEAST_RISK = 1 / HISTORY
"""Less would mean nothing: this already allows for the worst error that is kept."""
_MOST_RISK = 0.5
"""Any more, and a reply that goes as forecast would be late."""
_MISSES_TO_JUDGE_BY = 10
"""The promise is judged over the latest requests in which it would allow this many misses."""
_STANDARD_ERRORS = 3
"""It counts as broken at this many standard errors over those, which chance seldom reaches."""

_log = logging.getLogger("thinkclock")


class Residual(NamedTuple, Generic[Number]):
    """The error of a forecast: how a call strayed from it; or with arrays, how each of many did.

    It took `wait_s + extra_wait_s + token_s x (thinking x thinking_ratio + answer_tokens)`. The
    three parts are kept together, so that the margin is a quantile of their sum, and apart, so
    that they can be replayed on a request with another budget, at another speed.

    Attributes:
        extra_wait_s: How much later than forecast its first token came.
        thinking_ratio: How many times as long as forecast its thinking took.
        answer_tokens: Its answer's time, in tokens at the forecast speed.
    """

    extra_wait_s: Number
    thinking_ratio: Number
    answer_tokens: Number


class ErrorHistory:
    """The latest errors of one kind of call, in a ring buffer."""

    def __init__(self) -> None:
        self._columns = np.empty((len(Residual._fields), HISTORY))
        self._added = 0

    def __len__(self) -> int:
        return min(self._added, HISTORY)

    def add(self, error: Residual[float]) -> None:
        """Keep an error, in place of the oldest if the buffer is full."""
        self._columns[:, self._added % HISTORY] = error
        self._added += 1

    def errors(self, *extra: Residual[float]) -> Residual[Floats]:
        """Those that are kept, in no order, and any extra ones."""
        columns = self._columns[:, : len(self)]
        if extra:
            columns = np.column_stack([columns, *extra])
        return Residual(*columns)


class Calibration:
    """One scenario's margin: its forecast errors, and the share of them that may be exceeded.

    Attributes:
        risk: That share. It starts as the share of misses that the promise allows.
    """

    def __init__(self, allowed: float) -> None:
        self.risk = allowed
        self._histories: defaultdict[object, ErrorHistory] = defaultdict(ErrorHistory)

    def history(self, ending: Ending | None, *, is_cut: bool, is_whole: bool) -> ErrorHistory:
        """The errors of one kind of call.

        Args:
            ending: The ending of its answer.
            is_cut: Whether the governor cuts it. If not, its errors span its thinking too.
            is_whole: Whether its whole answer has to come in time, and not only its start.
        """
        return self._histories[ending, is_cut, is_whole]

    def steer(self, allowed: float, *, missed: bool) -> None:
        """Take less risk after a miss, and more after a hit. The steps cancel at `allowed`."""
        self.risk *= math.exp(_STEERING * (allowed - missed))
        self.risk = min(max(self.risk, _LEAST_RISK), _MOST_RISK)


class Cause(StrEnum):
    """Why a request was not on time."""

    ANSWERS = "answers"
    """Its answer was too long for its deadline, on a server that was as quick as planned."""
    SERVER = "server"
    """The model's server was slow."""
    QUEUE = "queue"
    """It waited for a slot, or found the queue full."""
    CPU = "cpu"
    """This process was short of CPU."""


class Promise:
    """Follows how requests end, steers each scenario's margin, and says when it cannot be kept.

    Attributes:
        on_time: The share of requests that is promised to be on time.
        broken_by: The commonest cause of the latest misses, if they are too many; else None.
    """

    def __init__(self, on_time: float) -> None:
        self._calibrations = ByScenario(lambda: Calibration(self._allowed))
        self._latest: deque[Cause | None] = deque()
        self._causes: Counter[Cause] = Counter()
        self.on_time = on_time
        self.broken_by: Cause | None = None

    def change(self, on_time: float) -> None:
        """Promise another share. The errors stay, since they are facts about the server."""
        if on_time != self.on_time:
            self.on_time = on_time
            for calibration in self._calibrations.latest.values():
                calibration.risk = self._allowed

    def calibration(self, scenario: str | None) -> Calibration:
        """A scenario's margin."""
        return self._calibrations[scenario]

    def count(self, scenario: str | None, cause: Cause | None, *, steers: bool) -> None:
        """Count a request that has ended.

        Args:
            scenario: Its scenario.
            cause: Why it was not on time; None if it was.
            steers: Whether it ran, so that a margin could have made a difference.
        """
        if steers:
            self._calibrations[scenario].steer(self._allowed, missed=cause is not None)
        self._latest.append(cause)
        if cause is not None:
            self._causes[cause] += 1
        while len(self._latest) > _MISSES_TO_JUDGE_BY / self._allowed:
            if oldest := self._latest.popleft():
                self._causes[oldest] -= 1
        self._judge()

    @property
    def recent_on_time(self) -> float | None:
        """The share of the latest requests that was on time; None before the first."""
        return 1 - self._causes.total() / len(self._latest) if self._latest else None

    def record(self) -> Json:
        """Its part of /health."""
        return {
            "on_time": self.on_time,
            "recent_on_time": self.recent_on_time,
            "recent_requests": len(self._latest),
            "broken": self.broken_by is not None,
            "cause": self.broken_by,
        }

    @property
    def _allowed(self) -> float:
        """The share of requests that may miss."""
        return min(max(1 - self.on_time, _LEAST_RISK), _MOST_RISK)

    def _judge(self) -> None:
        """Update `broken_by`, and log a change. It clears a standard error lower than it trips."""
        expected = self._allowed * len(self._latest)
        # The 1 keeps the standard error from vanishing among the first few requests.
        excess = (self._causes.total() - expected) / math.sqrt(expected + 1)
        was_broken = self.broken_by is not None
        self.broken_by = None
        if excess > _STANDARD_ERRORS - was_broken:
            [(self.broken_by, _)] = self._causes.most_common(1)
        if self.broken_by is not None and not was_broken:
            figures = {"share": self.recent_on_time, "requests": len(self._latest)}
            code = f"promise_broken_by_{self.broken_by}"
            _log.warning(Notice(code, on_time=self.on_time, **figures))
        elif self.broken_by is None and was_broken:
            _log.info("The on-time promise holds again.")
