"""A reply with what the proxy says of it, in the terms that all the APIs share."""

import json
from dataclasses import dataclass

from thinkclock.core.chat import Json, Request
from thinkclock.govern.outcome import GovernedReply

_CHARACTERS_A_TOKEN = 4


@dataclass(frozen=True)
class Account:
    """What a client is told of a request that was answered.

    Attributes:
        request: The request.
        reply: Its reply.
        scenario_known: Whether the policy has steps for its scenario; None if it named none.
    """

    request: Request
    reply: GovernedReply
    scenario_known: bool | None

    @property
    def prompt_tokens(self) -> int:
        """The tokens that its calls read. Every API needs a number, so this may be a guess."""
        if self.reply.prompt_tokens is not None:
            return self.reply.prompt_tokens
        characters = len(json.dumps(self.request.tools or ""))
        characters += self.request.characters
        return max(1, characters // _CHARACTERS_A_TOKEN) * self.reply.calls

    @property
    def cached_tokens(self) -> int | None:
        """Those of them that came from the server's cache, if it says."""
        return self.reply.usage.cached_tokens

    def record(self) -> Json:
        """What the governor did with the request: a reply's `thinkclock` object."""
        reply = self.reply
        return {
            "budget": reply.budget,
            "ceiling": reply.ceiling,
            "ending": reply.ending,
            "scenario_known": self.scenario_known,
            "thinking_tokens": reply.thinking_tokens,
            "stopped_by": reply.stopped_by,
            "confidence": reply.confidence,
            "probes": reply.probes,
            "probe_tokens": reply.probe_tokens,
            "forced": reply.forced,
            "fallback": reply.fallback,
            "late": reply.late,
            "time_left_s": reply.time_left_s,
            "calls": reply.calls,
            "usage_estimated": reply.usage_estimated or reply.prompt_tokens is None,
        }

    def headers(self) -> dict[str, str]:
        """The chief of those facts, for a client that cannot reach unknown fields of a body."""
        reply = self.reply
        headers = {
            "x-thinkclock-budget": str(reply.budget),
            "x-thinkclock-forced": str(reply.forced).lower(),
            "x-thinkclock-stopped-by": reply.stopped_by,
        }
        if reply.time_left_s is not None:
            headers["x-thinkclock-time-left"] = f"{reply.time_left_s:.3f}s"
        return headers
