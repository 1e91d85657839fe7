"""Stop rules: from the thinking so far and the time, whether a model may think on.

A rule does no I/O, so it decides alike on a live stream and on a stored trace. The rule that
watches a deadline needs the server's pace, and so is `govern.stop_rule`. The one that
watches probes is `thinking.probing.WhenSure`.
"""

import math
from dataclasses import dataclass
from typing import Protocol

from thinkclock.core.reply import Trace

STOP = 0.0
"""What a rule grants when the model has to answer now."""
UNTIL_NEXT_CHUNK = math.inf
"""What a rule grants when only more thinking, and no amount of waiting, can change its mind."""


class StopRule(Protocol):
    """Decides when thinking ends. The loop asks before the first chunk, and after each."""

    def grant_s(self, trace: Trace, elapsed_s: float) -> float:
        """How long the loop may wait for the next chunk before it asks again; or STOP.

        Args:
            trace: The thinking so far.
            elapsed_s: The time since the call was made, on the same clock as the trace's.
        """
        ...


@dataclass(frozen=True)
class TokenCap(StopRule):
    """Stops with the chunk that reaches a number of tokens."""

    tokens: int

    def grant_s(self, trace: Trace, elapsed_s: float) -> float:
        return STOP if trace.tokens >= self.tokens else UNTIL_NEXT_CHUNK


@dataclass(frozen=True)
class ChunksAfter(StopRule):
    """Stops once a number of chunks have arrived after a moment."""

    chunks: int
    after_s: float

    def grant_s(self, trace: Trace, elapsed_s: float) -> float:
        latest = trace.chunks[-self.chunks :]
        if len(latest) == self.chunks and latest[0].at_s > self.after_s:
            return STOP
        return UNTIL_NEXT_CHUNK


@dataclass(frozen=True)
class FirstOf(StopRule):
    """Stops as soon as any of its rules does. With none, it never stops."""

    rules: tuple[StopRule, ...]

    def grant_s(self, trace: Trace, elapsed_s: float) -> float:
        grants = [rule.grant_s(trace, elapsed_s) for rule in self.rules]
        return min(grants, default=UNTIL_NEXT_CHUNK)
