"""The load on a governor: its earliest-deadline queue, and the lag of its own event loop.

Either may call for a request to end before its deadline, so that others meet theirs.
"""

import asyncio
import math
from bisect import insort
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from statistics import median

from thinkclock.core.time import loop_time_s
from thinkclock.govern.latency import RECENT
from thinkclock.govern.outcome import DeadlineError, OverloadedError

_QUIET_S = 0.01
"""A burst has ended once no request has come for this long. One client's calls come closer."""
_ARRIVALS_AFTER_BURST = 100
"""Bursts are expected until so many requests have come alone. Rarer ones fit in a 99% promise."""
_SHARE_FOR_GATHERING = 0.05
"""The largest share of its time left that a request spends waiting for a burst to end, since that
time is lost to thinking."""

_EVERY_S = 0.05
"""How often the lag is measured: a shortage then shows within a quarter of a second."""
_MOST_LAG_S = 0.1
"""Load is shed above this lag, at which a request loses over half a second to it."""
_UNSEEN_TURNS = 6
"""The turns of the event loop that a request spends before its arrival is noted and after its
reply is, each as long as the lag: accept, read, start its task; wake it, write, flush."""
_SHED = 0.95
"""Each measurement above `_MOST_LAG_S` keeps this much of the thinking: half in about a second."""
_RESTORED = 0.005
"""Each one below gives this much back, slowly enough for requests of 10 s to show the effect."""
_LEAST_SHARE = 0.01
"""Below this a request does no thinking anyway, and more shedding would only delay the recovery."""


@dataclass(eq=False)
class QueueEntry:
    """One request in the queue. Its moments are on the event loop's clock.

    Attributes:
        due_s: When its deadline falls.
        started_s: When it got a slot.
        leave_by_s: When it must free the slot, so that queued requests get as long as it had.
        has_slot: Is set once it may run.
    """

    due_s: float
    started_s: float = math.nan
    leave_by_s: float = math.inf
    has_slot: asyncio.Event = field(default_factory=asyncio.Event)


class DeadlineQueue:
    """Lets some requests run at once, and gives each free slot to the one that is due first.

    Args:
        slots: How many may run; any number, if None.
        most_present: How many may run and wait together.
        shares_time: Whether running requests are cut short, to leave time for queued ones.
    """

    def __init__(self, slots: int | None, most_present: int | None, *, shares_time: bool) -> None:
        self._slots = slots
        self._most_present = most_present
        self._shares_time = shares_time
        self._running: list[QueueEntry] = []
        """In the order in which they started."""
        self._waiting: list[QueueEntry] = []
        """In the order in which they are due."""
        self._last_arrival_s = -math.inf
        self._arrivals_since_burst = math.inf
        self._stream_seconds = 0.0
        self._counted_until_s = 0.0

    @property
    def running(self) -> int:
        """How many requests have a slot."""
        return len(self._running)

    @property
    def waiting(self) -> int:
        """How many requests are queued for a slot."""
        return len(self._waiting)

    def resize(self, slots: int | None) -> None:
        """Change how many may run. Any that are running past that number finish."""
        self._slots = slots
        self._fill_free_slots()

    def stream_seconds(self) -> float:
        """The running time of all requests so far: the integral of `running` over time."""
        now_s = loop_time_s()
        self._stream_seconds += self.running * (now_s - self._counted_until_s)
        self._counted_until_s = now_s
        return self._stream_seconds

    @asynccontextmanager
    async def hold(self, due_s: float) -> AsyncIterator[QueueEntry]:
        """Wait for a slot until `due_s`, and keep it within the block."""
        if self._most_present is not None and self.running + self.waiting >= self._most_present:
            raise OverloadedError
        entry = QueueEntry(due_s)
        self._note_arrival()
        insort(self._waiting, entry, key=lambda each: each.due_s)
        try:
            self._fill_free_slots()
            await _wait_for_slot(entry)
            yield entry
        finally:
            self.stream_seconds()
            (self._running if entry.has_slot.is_set() else self._waiting).remove(entry)
            self._fill_free_slots()

    async def let_burst_arrive(self, aim_s: float) -> None:
        """Wait a moment for requests that were sent with this one, if that has happened lately."""
        await asyncio.sleep(0)  # for those that this turn of the event loop has already brought
        if self._arrivals_since_burst > _ARRIVALS_AFTER_BURST:
            return
        now = asyncio.get_running_loop().time
        latest_s = now() + (aim_s - now()) * _SHARE_FOR_GATHERING
        seen_s = None
        while seen_s != self._last_arrival_s:
            seen_s = self._last_arrival_s
            await asyncio.sleep(min(seen_s + _QUIET_S, latest_s) - now())
            if now() >= latest_s:
                return

    def _note_arrival(self) -> None:
        now_s = loop_time_s()
        self._arrivals_since_burst += 1
        if self._running and now_s - self._last_arrival_s < _QUIET_S:
            self._arrivals_since_burst = 0
        self._last_arrival_s = now_s

    def _fill_free_slots(self) -> None:
        """Give free slots to queued requests, earliest deadline first, and update leave times."""
        self.stream_seconds()
        while self._waiting and (self._slots is None or self.running < self._slots):
            entry = self._waiting.pop(0)
            entry.started_s = loop_time_s()
            entry.has_slot.set()
            self._running.append(entry)
        if self._slots is not None and self._shares_time:
            self._set_leave_times(self._slots)

    def _set_leave_times(self, slots: int) -> None:
        """Assign queued requests to slots, round robin, and split each slot's time equally.

        The longest-running request is followed by the one that is due first. Each running request
        must leave early enough for every request behind it to get as long a turn before its own
        deadline.
        """
        for rank, entry in enumerate(self._running):
            turns_s = [
                (successor.due_s - entry.started_s) / turns
                for turns, successor in enumerate(self._waiting[rank::slots], start=2)
            ]
            entry.leave_by_s = entry.started_s + min(turns_s, default=math.inf)


async def _wait_for_slot(entry: QueueEntry) -> None:
    try:
        async with asyncio.timeout_at(entry.due_s if entry.due_s < math.inf else None):
            await entry.has_slot.wait()
    except TimeoutError:
        raise DeadlineError("The deadline passed in the queue for a slot.") from None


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
    def lost_to_lag_s(self) -> float:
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
        self._lags_s.append(max(0.0, loop_time_s() - due_s))
        self.lag_s = median(self._lags_s)
        if self.lag_s > _MOST_LAG_S:
            self.thinking_share = max(self.thinking_share * _SHED, _LEAST_SHARE)
        else:
            self.thinking_share = min(self.thinking_share + _RESTORED, 1.0)
        self._timer = None
        if self._requests or self.is_short_of_cpu:
            self._set_timer()
        else:
            # The next request may come much later, when this says nothing any more.
            self._lags_s.extend([0.0] * RECENT)
            self.lag_s = 0.0
