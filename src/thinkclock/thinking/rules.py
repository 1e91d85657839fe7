"""Cutoffs: from the thinking so far and the time, whether a model may think on.

A cutoff does no I/O, so it decides alike on a live stream and on a stored trace. The one that
watches a deadline needs the latency model, and so is in `govern.decide`. The one that applies a
stop rule to probes is in `thinking.probing`.
"""

import math
from dataclasses import dataclass
from typing import Protocol

from thinkclock.core.reply import Trace

STOP = 0.0
"""The wait that means: answer now."""
UNTIL_NEXT_CHUNK = math.inf
"""The wait of a cutoff that depends only on tokens, and not on time."""


class Cutoff(Protocol):
    """Decides when thinking ends. The loop asks before the first chunk, and after each."""

    def wait_s(self, trace: Trace, elapsed_s: float) -> float:
        """How long the loop may wait for the next chunk before it asks again; or STOP.

        Args:
            trace: The thinking so far.
            elapsed_s: The time since the call was made, on the same clock as the trace's.
        """
        ...


@dataclass(frozen=True)
class TokenCap(Cutoff):
    """Stops with the chunk that reaches a number of tokens."""

    tokens: int

    def wait_s(self, trace: Trace, elapsed_s: float) -> float:
        return STOP if trace.tokens >= self.tokens else UNTIL_NEXT_CHUNK


@dataclass(frozen=True)
class ChunksAfter(Cutoff):
    """Stops once a number of chunks have arrived after a moment."""

    chunks: int
    after_s: float

    def wait_s(self, trace: Trace, elapsed_s: float) -> float:
        latest = trace.chunks[-self.chunks :]
        if len(latest) == self.chunks and latest[0].at_s > self.after_s:
            return STOP
        return UNTIL_NEXT_CHUNK


@dataclass(frozen=True)
class FirstOf(Cutoff):
    """Stops as soon as any of its cutoffs does. With none, it never stops."""

    cutoffs: tuple[Cutoff, ...]

    def wait_s(self, trace: Trace, elapsed_s: float) -> float:
        waits_s = [each.wait_s(trace, elapsed_s) for each in self.cutoffs]
        return min(waits_s, default=UNTIL_NEXT_CHUNK)
