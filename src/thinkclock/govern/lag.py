"""The lag of the governor's own event loop, which shows when this process is short of CPU."""

import asyncio
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

from thinkclock.govern.latency import RECENT

_EVERY_S = 0.05
"""How often the lag is measured: a shortage then shows within a quarter of a second."""
_MOST_LAG_S = 0.025
"""Load is shed above this lag, at which streams no longer get their tokens as they are written."""
_UNSEEN_TURNS = 6
"""The turns of the event loop that a request spends before its arrival is noted and after its
reply is, each as long as the lag: accept, read, start its task; wake it, write, flush."""
_SHED = 0.95
"""Each measurement above `_MOST_LAG_S` keeps this much of the thinking: half in about a second."""
_RESTORED = 0.005
"""Each one below gives this much back, slowly enough for requests of 10 s to show the effect."""
_LEAST_SHARE = 0.01
"""Below this a request does no thinking anyway, and more shedding would only delay the recovery."""


class LoopLag:
    """Measures how late timers fire while requests run, and sheds thinking while that is long.

    Most of the CPU goes on tokens of thinking, so less thinking keeps more requests on time than
    refusing some would. The share follows additive increase and multiplicative decrease, as TCP's
    window does.

    Attributes:
        lag_s: The median of the latest measurements, so that a single pause does not count.
        thinking_share: The share of its time that a request may use.
    """

    def __init__(self) -> None:
        self.lag_s = 0.0
        self.thinking_share = 1.0
        self._lags_s: deque[float] = deque([0.0] * RECENT, maxlen=RECENT)
        self._requests = 0
        self._timer: asyncio.TimerHandle | None = None

    @property
    def unseen_s(self) -> float:
        """An estimate of the time that a request loses in this process, outside the governor."""
        return _UNSEEN_TURNS * self.lag_s

    @property
    def is_short_of_cpu(self) -> bool:
        """Whether load is being shed."""
        return self.thinking_share < 1

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Measure within the block, and afterwards until any shortage is over."""
        self._requests += 1
        if self._timer is None:
            self._set_timer()
        try:
            yield
        finally:
            self._requests -= 1

    def close(self) -> None:
        """Stop measuring."""
        if self._timer is not None:
            self._timer.cancel()

    def _set_timer(self) -> None:
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(_EVERY_S, self._measure, loop.time() + _EVERY_S)

    def _measure(self, due_s: float) -> None:
        self._lags_s.append(max(0.0, asyncio.get_running_loop().time() - due_s))
        self.lag_s = median(self._lags_s)
        if self.lag_s > _MOST_LAG_S:
            self.thinking_share = max(self.thinking_share * _SHED, _LEAST_SHARE)
        else:
            self.thinking_share = min(self.thinking_share + _RESTORED, 1.0)
        self._timer = None
        if self._requests or self.is_short_of_cpu:
            self._set_timer()
