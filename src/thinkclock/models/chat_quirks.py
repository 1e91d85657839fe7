"""Where servers that speak Chat Completions differ, learnt from their replies and refusals."""

import logging
import re
from collections.abc import Sequence

from thinkclock.core import defaults
from thinkclock.core.requests import Json, Message, Request, text_of
from thinkclock.models.protocol import Call

_RUNNING_COUNT = "continuous_usage_stats"
"""Asks vLLM and SGLang to count every chunk, which under speculative decoding has many tokens."""
_UNKNOWN_FIELD = re.compile(
    r"unknown|unrecogni[sz]ed|unsupported|unexpected|extra|not (support|permitted|allowed)",
    re.IGNORECASE,
)
"""Tells a field that the server lacks from one caller's bad value, which must not affect others."""

_SYSTEM_ROLES = ("system", "developer")
_MISPLACED_SYSTEM = re.compile(
    r"system message must be at the beginning"  # Qwen3.5 and later
    r"|roles must alternate|unexpected role 'system'",  # Gemma and Mistral
    re.IGNORECASE,
)
_LATE_SYSTEM_TEXT = "Answer in French."
LATE_SYSTEM_TRIAL = Request(
    [
        {"role": "user", "content": "Hello."},
        {"role": "assistant", "content": "Hello."},
        {"role": "system", "content": _LATE_SYSTEM_TEXT},
        {"role": "user", "content": "Goodbye."},
    ]
)
"""A chat to render, which shows whether a template drops a system message that is not first."""

_log = logging.getLogger("thinkclock")


class Quirks:
    """What one server takes. A gateway hides what is behind it, so only trying can tell.

    Args:
        is_openai: Whether it is OpenAI's own, whose answers are known.

    Attributes:
        no_cap: The `max_tokens` of a raw completion that may be as long as it likes.
    """

    def __init__(self, *, is_openai: bool) -> None:
        # OpenAI's reasoning models refuse the older name, and some servers lack the newer.
        self._cap_name = "max_completion_tokens" if is_openai else "max_tokens"
        self._takes_running_count = not is_openai
        self._takes_seed = True
        self._gives_logprobs = True
        self.no_cap: int | None = None
        self._takes_late_system: bool | None = True if is_openai else None
        """Whether its template reads a system message that is not first; None until tried."""
        self._is_sglang = False

    def messages_of(self, request: Request) -> list[Message]:
        """A request's messages, with the system messages joined and first if they have to be."""
        if self._takes_late_system is not False or not _has_late_system(request.messages):
            return list(request.messages)
        system = [text_of(each) for each in request.messages if each["role"] in _SYSTEM_ROLES]
        others = [each for each in request.messages if each["role"] not in _SYSTEM_ROLES]
        return [{"role": "system", "content": "\n\n".join(system)}, *others]

    def must_try_late_system(self, request: Request) -> bool:
        """Whether LATE_SYSTEM_TRIAL has to be rendered before this request can be sent."""
        return self._takes_late_system is None and _has_late_system(request.messages)

    def saw_late_system(self, rendered: str | None) -> None:
        """Learn from that prompt. A server that shows none is trusted, until it refuses."""
        if self._takes_late_system is None:
            self._takes_late_system = rendered is None or _LATE_SYSTEM_TEXT in rendered

    def saw_chunk(self, chunk: Json) -> None:
        """Learn from a stream which server it is. Only SGLang's choices have this field."""
        choices = chunk.get("choices")
        if choices and "matched_stop" in choices[0]:
            self._is_sglang = True

    def holds_grammar_back(self, call: Call) -> bool:
        """Whether a forced answer would escape its schema, unless the thinking switch is off.

        SGLang starts a chat's grammar once the output has closed the thinking, and never sees
        that the prefill has done so. Its raw completions start it at once.
        """
        is_prefilled = not call.may_think and not call.is_raw
        return self._is_sglang and is_prefilled and call.request.is_constrained

    def fields_of(self, call: Call) -> Json:
        """The fields of a call that depend on the server."""
        request = call.request
        fields: Json = {"stream_options": {"include_usage": True}}
        if self._takes_running_count:
            fields["stream_options"][_RUNNING_COUNT] = True
        if request.max_tokens is not None:
            fields[self._cap_name] = request.max_tokens
        if request.seed is not None and self._takes_seed:
            fields["seed"] = request.seed
        if call.is_brief and self._gives_logprobs:
            fields["logprobs"] = True
        return fields

    def learn_from(self, refusal: str, body: Json) -> bool:
        """Whether a refusal of a body names such a field, which is then changed from now on."""
        # An error on the cap's size may name both of its names too, but speaks of no support.
        if "max_tokens" in body and re.search(r"support.*max_completion_tokens", refusal):
            self._cap_name = "max_completion_tokens"
        elif body.get("max_tokens", 0) is None and "max_tokens" in refusal:
            self.no_cap = defaults.MAX_THINKING  # SGLang takes no null
        elif _RUNNING_COUNT in body["stream_options"] and _names(refusal, _RUNNING_COUNT):
            self._takes_running_count = False
        elif "seed" in body and _names(refusal, "seed") and _UNKNOWN_FIELD.search(refusal):
            if self._takes_seed:
                _log.warning("The server refuses `seed`, so its replies cannot be repeated.")
            self._takes_seed = False
        elif "logprobs" in body and self._gives_logprobs and _names(refusal, "logprobs"):
            self._gives_logprobs = False
        else:
            return self.learn_from_template(refusal, body)
        return True

    def learn_from_template(self, refusal: str, body: Json) -> bool:
        """Whether the template refused a late system message. They go first from now on."""
        if _has_late_system(body.get("messages", ())) and _MISPLACED_SYSTEM.search(refusal):
            self._takes_late_system = False
            return True
        return False


def _has_late_system(messages: Sequence[Message]) -> bool:
    return any(message["role"] in _SYSTEM_ROLES for message in messages[1:])


def _names(refusal: str, field: str) -> bool:
    """Whether a refusal is about a field. One that quotes the whole request has it as a key."""
    return re.search(rf"\b{field}\b(?![\\'\"]+: ?(?:\d|[Tt]rue))", refusal) is not None
