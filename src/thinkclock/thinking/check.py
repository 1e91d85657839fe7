"""The forcing check, shared by `measure` and the governor: which prefill works on this server.

A chat template may delete a thought that it is given, respace it, or put a second one before it,
and the server may answer all the same. So each prefill is tried, and believed only on evidence.
"""

from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import NamedTuple

from thinkclock.core.chat import Request
from thinkclock.core.reply import End
from thinkclock.models.protocol import (
    Answer,
    Call,
    Capabilities,
    Event,
    Model,
    ModelError,
    Prefill,
    Thinking,
    ended_early,
    is_bad_request,
)
from thinkclock.models.tags import THINK, tags_of

QUESTION = "How many days are there in six weeks?"
THOUGHT = (
    "A week has seven days, and the question asks about six of them. So I need six times seven. "
    "Five times seven is thirty-five, and one more seven makes forty-two. Let me count that again"
)
_LEAST_THOUGHT_TOKENS = len(THOUGHT.split()) // 2
"""A prompt that holds the thought is longer by at least this much, whatever the tokenizer."""
_MOST_TOKENS = 8
"""Enough for any model's opening marks and a first word. Most calls hang up on that word."""
_REQUEST = replace(Request.of_prompt(QUESTION), max_tokens=_MOST_TOKENS, temperature=0)
_IN_THINK_TAGS = (Prefill.CONTENT, Prefill.SPACED)


@dataclass(frozen=True)
class Finding:
    """What the check found.

    Attributes:
        capabilities: The model's, with only the working prefill, and with `has_switch` tested.
        failure: If no prefill works, why each fails.
        is_verified: Whether the server gave evidence that the thought reached the model.
        saw_server_error: Whether a prefill failed with a 500, which may be transient.
    """

    capabilities: Capabilities
    failure: str | None = None
    is_verified: bool = True
    saw_server_error: bool = False


class _TrialReply(NamedTuple):
    """What one short call gave."""

    has_thought: bool
    has_answered: bool
    prompt_tokens: int | None


async def check_forcing(
    model: Model,
    prefixes: Sequence[str],
    *,
    first: Prefill | None = None,
    switch_prefix: str | None = None,
) -> Finding:
    """Find a prefill that works on a server. Raises ModelError if the server is down.

    Args:
        model: The model to try.
        prefixes: The answer prefixes that the prefill has to work with.
        first: A prefill to try before the others.
        switch_prefix: If the model's thinking switch is to be tried too, the brief prefix.
    """
    finding = Finding(model.capabilities)
    if model.capabilities.prefills:
        finding = await _Search(model, prefixes).run(first)
    if finding.failure is not None or switch_prefix is None:
        return finding
    has_switch = await _switch_works(model, switch_prefix)
    return replace(finding, capabilities=replace(finding.capabilities, has_switch=has_switch))


async def _switch_works(model: Model, brief_prefix: str) -> bool:
    """Whether the model's own switch turns its thinking off, with and without an answer prefix."""
    plain = await _try(model, Call(_REQUEST))
    if not plain.has_thought:
        return False  # then an answer without thinking would show nothing
    for prefix in ("", brief_prefix):
        call = Call(_REQUEST, thought="", answer_prefix=prefix, prefill=Prefill.SWITCH)
        try:
            reply = await _try(model, call)
            rendered = await model.render(call)
        except ModelError as error:
            if _is_refusal(error):
                return False
            raise
        is_continued = rendered is None or rendered.rstrip().endswith(prefix.strip())
        if reply.has_thought or not reply.has_answered or not is_continued:
            return False
    return True


class _Search:
    """Tries each of a model's prefills in turn, until one works."""

    def __init__(self, model: Model, prefixes: Sequence[str]) -> None:
        self._model = model
        # Budget 0 gives an empty thought, and a request for JSON or a tool call has no prefix.
        self._calls = [
            Call(_REQUEST, thought=thought, answer_prefix=prefix)
            for prefix in dict.fromkeys(["", *prefixes])
            for thought in (THOUGHT, "")
        ]
        self._plain_prompt: str | None = None
        self._counts_prompts = False
        self._saw_server_error = False

    async def run(self, first: Prefill | None) -> Finding:
        self._plain_prompt = await self._model.render(Call(_REQUEST))
        if self._plain_prompt is None:
            self._counts_prompts = await self._are_prompts_counted()
        has_evidence = self._plain_prompt is not None or self._counts_prompts

        declared = self._model.capabilities
        failures = []
        for prefill in sorted(declared.prefills, key=lambda each: each is not first):
            failure = await self._why_prefill_fails(prefill)
            if failure is None:
                return Finding(replace(declared, prefills=(prefill,)), is_verified=has_evidence)
            failures.append(f"as {prefill}, {failure}")
        return Finding(declared, "; ".join(failures), saw_server_error=self._saw_server_error)

    async def _are_prompts_counted(self) -> bool:
        """Whether the server's count of prompt tokens grows when the prompt does."""
        longer = replace(_REQUEST, messages=Request.of_prompt(f"{THOUGHT}. {QUESTION}").messages)
        with_thought = await _try(self._model, Call(longer), to_the_end=True)
        without_thought = await _try(self._model, Call(_REQUEST), to_the_end=True)
        return _holds_thought(with_thought, without_thought)

    async def _why_prefill_fails(self, prefill: Prefill) -> str | None:
        """Why a prefill does not work; None if it does."""
        calls = [replace(call, prefill=prefill) for call in self._calls]
        try:
            return await self._fault_in_prompts(calls) or await self._fault_in_replies(calls)
        except ModelError as error:
            if _is_refusal(error):
                self._saw_server_error |= error.retryable
                return f"it refuses the request (HTTP {error.status}: {str(error)[:120]})"
            raise

    async def _fault_in_prompts(self, calls: list[Call]) -> str | None:
        """What is wrong with the prompts that these calls become, as far as that can be seen."""
        if self._plain_prompt is None:
            return self._fault_unseen(calls[0].prefill)
        for call in calls:
            rendered = await self._model.render(call) or ""
            fault = _fault_in(rendered, self._plain_prompt, call)
            if fault is not None:
                return fault
        return None

    def _fault_unseen(self, prefill: Prefill) -> str | None:
        """Why a prefill cannot be trusted on a server that does not show its prompts."""
        if prefill is Prefill.RAW:
            return "it does not show the prompt to continue"
        if prefill is Prefill.FIELD and not self._counts_prompts:
            return "nothing would show if it dropped the field"
        if prefill in _IN_THINK_TAGS and tags_of(self._model.name) is not THINK:
            return f"this model does not think in {THINK.open} tags"
        return None

    async def _fault_in_replies(self, calls: list[Call]) -> str | None:
        """Make the forced calls, and say what is wrong with their replies; None if nothing is."""
        replies = []
        for call in calls:
            reply = await _try(self._model, call, to_the_end=self._counts_prompts)
            if reply.has_thought:
                return "it starts to think again"
            if not reply.has_answered:
                return "it gives no answer"
            replies.append(reply)
        with_thought, without_thought, *_ = replies
        if self._counts_prompts and not _holds_thought(with_thought, without_thought):
            return "the thought does not reach the model"
        return None


async def _try(model: Model, call: Call, *, to_the_end: bool = False) -> _TrialReply:
    """Make a short call. Hang up at its first text, unless `to_the_end` asks for its usage."""
    events: list[Event] = []
    async with aclosing(model.stream(call)) as stream:
        async for event in stream:
            if isinstance(event, End) or event.text.strip():
                events.append(event)
            if events and not to_the_end:
                break
    if not events:
        raise ended_early()
    end = events[-1]
    return _TrialReply(
        has_thought=any(isinstance(each, Thinking) for each in events),
        has_answered=any(isinstance(each, Answer) for each in events),
        prompt_tokens=end.prompt_tokens if isinstance(end, End) else None,
    )


def _is_refusal(error: ModelError) -> bool:
    """Whether the request is at fault. Some servers report a template's own error as a 500."""
    return is_bad_request(error) or error.status in (404, 500)


def _holds_thought(longer: _TrialReply, shorter: _TrialReply) -> bool:
    """Whether one call's prompt was longer than another's by enough tokens to contain THOUGHT."""
    if longer.prompt_tokens is None or shorter.prompt_tokens is None:
        return False
    return longer.prompt_tokens - shorter.prompt_tokens >= _LEAST_THOUGHT_TOKENS


def _fault_in(rendered: str, plain_prompt: str, call: Call) -> str | None:
    """Why a rendered prompt does not end in the call's thought and prefix; None if it does."""
    tags = tags_of(plain_prompt)
    reply = rendered.rpartition(QUESTION)[2]
    if call.thought and reply.count(call.thought) != 1:
        return "the template drops the thought"
    if (reply.count(tags.open), reply.count(tags.close)) != (1, 1):
        return f"the prompt does not have {tags.open} and {tags.close} once each"
    thought, _, answer = reply.partition(tags.open)[2].partition(tags.close)
    if thought.strip() != call.thought:
        return "the thought is not between the model's marks"
    if answer.strip() != call.answer_prefix.strip():
        return "the template ends the assistant's turn"
    return None
