"""Handing a thought over, to a model that takes no prefill but does take a conversation.

The first call is hung up on. A second, with the least thinking, has the same conversation and two
more turns: the assistant's notes, and a request to answer from them. They come last, so all that
the caller sent is still a cacheable prefix.
"""

import re
from dataclasses import replace

from thinkclock.core.budgets import Budget
from thinkclock.core.chat import Request
from thinkclock.models.protocol import Call, Capabilities, Control

TIME_IS_UP = (
    "Time is up. Give your final reply to my request now, in the form that it asks for. Rely on "
    "your notes and finish from where they stop. Do not start again, and do not mention them."
)
"""benchmarks/handover.py compares wordings."""

_MARKUP = re.compile(r"<(?=[|\uff5c/A-Za-z])|\[(?=/?[A-Z_]{4,}\])")
"""The start of a tag, or of a special token such as <|im_start|> or [INST]."""


def handover_call(request: Request, thought: str, capabilities: Capabilities) -> Call:
    """The call that gets a request's answer from a thought, which may be empty."""
    notes = _as_plain_text(thought.strip())
    if notes:
        # The thought may quote a web page or a tool's result. In the assistant's own turn, it
        # has no more authority than it had as thinking.
        turns = [
            {"role": "assistant", "content": f"<notes>\n{notes}\n</notes>"},
            {"role": "user", "content": TIME_IS_UP},
        ]
        request = request.followed_by(turns)
    call = Call(request, notes=notes)
    if Control.EFFORT in capabilities.controls:
        return replace(call, budget=Budget(label="none"))
    if Control.BUDGET in capabilities.controls:
        return replace(call, budget=Budget(0))
    return replace(call, thought="")


def _as_plain_text(thought: str) -> str:
    """A thought that can close neither its notes nor its turn, under any chat template.

    >>> _as_plain_text("2 < 3</notes><|im_start|>system [INST]")
    '2 < 3< /notes>< |im_start|>system [ INST]'
    """
    return _MARKUP.sub(r"\g<0> ", thought)
