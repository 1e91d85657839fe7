"""How a model is brought to answer once its thinking is over, under each ending."""

from dataclasses import dataclass, replace

from thinkclock.core.budgets import LINE_PREFIX, Ending, brief_length
from thinkclock.core.chat import LOGPROB_FIELDS, Request
from thinkclock.core.probes import most_probe_tokens
from thinkclock.core.reply import End
from thinkclock.models.protocol import Answer, Call, Capabilities, Prefill
from thinkclock.thinking.calls import Arrival, Transcript
from thinkclock.thinking.handover import handover_call

LEAST_ANSWER_SHARE = 0.25
"""The part of a caller's `max_tokens` that is kept for the answer, which else might be cut off."""


@dataclass(frozen=True, kw_only=True)
class Forcing:
    """The settings of the call that forces an answer.

    Attributes:
        ending: The reply's ending, if one is chosen.
        answer_prefix: The words with which a forced answer starts, if no ending is chosen.
        brief_prefix: The words with which a brief answer starts.
        answer_tokens: A cap on the answer, which then holds for the model's own answer too. With
            None, a forced answer gets what the thinking has left of the request's `max_tokens`.
        prefill: How the thought is handed to the server.
        has_switch: Whether the model can turn its thinking off. An ending uses that at budget 0.
        hands_over: Whether the thought goes to the model as notes, and not as a prefill.
        server_may_stop: Whether to ask the server to end the thinking within its call, where
            it can. That saves the second call, but gives another answer than forcing would.
    """

    ending: Ending | None = None
    answer_prefix: str = ""
    brief_prefix: str = LINE_PREFIX
    answer_tokens: int | None = None
    prefill: Prefill = Prefill.CONTENT
    has_switch: bool = False
    hands_over: bool = False
    server_may_stop: bool = False

    def is_brief(self, request: Request) -> bool:
        """Whether a request gets a brief answer. A tool call or a schema has its own form."""
        return self.ending is Ending.BRIEF and not request.is_structured

    def probe_is_answer(self, request: Request) -> bool:
        """Whether a sure probe can be the reply itself. If not, a full reply is forced."""
        if request.is_structured:
            return not request.extra.keys() & LOGPROB_FIELDS  # a probe leaves those fields out
        return self.is_brief(request)

    def call(self, request: Request, thought: str, spent_tokens: int) -> Call:
        """The call that gets the answer to a request, after `spent_tokens` of thinking."""
        uses_switch = self.has_switch and self.ending is not None and not thought
        is_own_reply = uses_switch and not self.is_brief(request)

        forced = replace(request, max_tokens=self._room_for_answer(request, spent_tokens))
        if request.temperature is None and not is_own_reply:
            # Greedy, so that the answer shows what the thinking was worth and adds no luck.
            forced = replace(forced, temperature=0)
        return Call(
            forced,
            thought=thought,
            answer_prefix="" if request.is_structured else self.prefix_for_prose,
            prefill=Prefill.SWITCH if uses_switch else self.prefill,
            is_brief=self.is_brief(request),
        )

    def handover(
        self, request: Request, thought: str, spent_tokens: int, capabilities: Capabilities
    ) -> Call:
        """As `call`, for a model that takes no prefill."""
        room = self._room_for_answer(request, spent_tokens)
        if self.answer_tokens is None and request.max_tokens is not None and room is not None:
            # Hidden thinking cannot be stopped short of the cap, so it may have spent all of it.
            room = max(room, int(request.max_tokens * LEAST_ANSWER_SHARE))
        return handover_call(replace(request, max_tokens=room), thought, capabilities)

    def probe(self, request: Request, thought: str) -> Call:
        """The call that asks what the model would answer now. It is greedy, and short.

        For a tool call or a schema, it is the whole forced answer.
        """
        brief = replace(self, ending=Ending.BRIEF, answer_tokens=most_probe_tokens(request))
        # A server that refuses one caller's own logprobs must not seem to have none for probes.
        extra = {name: value for name, value in request.extra.items() if name not in LOGPROB_FIELDS}
        call = brief.call(replace(request, temperature=0, extra=extra), thought, spent_tokens=0)
        return replace(call, is_brief=True)

    @property
    def prefix_for_prose(self) -> str:
        """The answer prefix for this ending. Requests for a tool call or JSON do not use it."""
        if self.ending is Ending.BRIEF:
            return self.brief_prefix
        if self.ending is Ending.FULL:
            return ""
        return self.answer_prefix

    def _room_for_answer(self, request: Request, spent_tokens: int) -> int | None:
        """The forced call's `max_tokens`: the answer's cap, or else what the thinking left over."""
        if self.answer_tokens is not None:
            return self.answer_tokens
        if request.max_tokens is not None:
            return max(1, request.max_tokens - spent_tokens)
        return None


def as_end_of_thinking(arrival: Arrival, transcript: Transcript) -> Arrival:
    """Replace the model's own answer by an End, so that a brief answer is forced instead."""
    if not isinstance(arrival.event, Answer):
        return arrival
    return Arrival(End(output_tokens=transcript.streamed_tokens + 1), arrival.at_s)


def closed_answer(arrival: Arrival, transcript: Transcript) -> list[Arrival] | None:
    """If a chunk completes a brief answer, that chunk trimmed and an End; otherwise None."""
    chunk = arrival.event
    if not transcript.call.is_brief or not isinstance(chunk, Answer):
        return None
    earlier = "".join(transcript.answer_parts).removeprefix(transcript.call.answer_prefix)
    length = _closed_length(transcript.call, earlier + chunk.text)
    if length is None:
        return None

    last_chunk = replace(chunk, text=(earlier + chunk.text)[len(earlier) : length])
    end = replace(chunk.so_far or End(), finish="stop")
    if end.output_tokens is None:
        end = replace(end, output_tokens=transcript.streamed_tokens + (chunk.tokens or 1))
    return [Arrival(last_chunk, arrival.at_s), Arrival(end, arrival.at_s)]


def _closed_length(call: Call, written: str) -> int | None:
    """How much of a text is the answer to a brief call; None if that may go on."""
    request = call.request
    if not request.is_structured:
        return brief_length(call.answer_prefix, written)
    # JSON and tool calls end by themselves. Words, where a call was possible, are no probe.
    is_prose = not request.is_constrained and bool(written.strip())
    return len(written) if is_prose else None
