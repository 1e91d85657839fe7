"""A request taken apart, for the providers that do not speak Chat Completions.

Each of them builds its own form from these values. What they could not express is refused here,
and never dropped: a budget that was measured on another request would be worthless.
"""

import hashlib
import json
import re
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Literal

from thinkclock.core.chat import (
    CACHE_MARK,
    Json,
    Message,
    MessageError,
    Part,
    Picture,
    Request,
    ToolCall,
)
from thinkclock.core.errors import quoted
from thinkclock.models import signed_thinking
from thinkclock.models.protocol import ModelError, cannot_take

_HARMLESS = {
    *("user", "safety_identifier", "metadata", "store"),
    *(CACHE_MARK, "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}
"""Fields that do not change the reply, so that leaving them out loses nothing."""
_DEFAULTS: Mapping[str, Sequence[object]] = {
    "frequency_penalty": [0],
    "logit_bias": [{}],
    "logprobs": [False],
    "modalities": [["text"]],
    "parallel_tool_calls": [True],
    "presence_penalty": [0],
    "service_tier": ["auto", "default"],
    "stop": [[]],
    "top_logprobs": [0],
    "top_p": [1],
    "verbosity": ["medium"],
}
"""The values that ask for nothing. Many clients send them with every request."""
THINKING_FIELDS = ("reasoning", "reasoning_content")
"""Where a message has its thinking. vLLM reads the first, and llama.cpp and SGLang the second."""
_PORTABLE_ID = re.compile(r"[A-Za-z0-9_-]+")


@dataclass(frozen=True)
class Tool:
    """A function that the model may call.

    Attributes:
        name: What the model calls it.
        description: What it is for.
        parameters: The JSON Schema of its arguments.
        strict: Whether the server has to hold the arguments to that schema.
        cache_mark: Its `cache_control`, if it has one.
    """

    name: str
    description: str | None
    parameters: Json
    strict: bool
    cache_mark: Json | None = None


@dataclass(frozen=True)
class ChatTurn:
    """One message.

    Attributes:
        role: Whose it is.
        parts: Its texts and pictures, in order.
        calls: The calls that an assistant makes in it. Each has an id.
        result_of: The call that a tool answers in it.
        signed: The signed thinking that led an assistant to it.
        thinking: The text of the thinking that did.
        cache_marks: The `cache_control` of each part that has one, by its index. The message's
            own is at -1.
    """

    role: Literal["system", "user", "assistant", "tool"]
    parts: Sequence[str | Picture]
    calls: Sequence[ToolCall] = ()
    result_of: ToolCall | None = None
    signed: Sequence[Json] = ()
    thinking: str = ""
    cache_marks: Mapping[int, Json] = field(default_factory=dict)

    @property
    def text(self) -> str:
        """Its texts, joined."""
        return "".join(part for part in self.parts if isinstance(part, str))

    @property
    def has_pictures(self) -> bool:
        return any(isinstance(part, Picture) for part in self.parts)


@dataclass(frozen=True)
class Conversation:
    """What a request says and asks for.

    Attributes:
        system_turns: Its system messages.
        turns: Its other messages.
        tools: The functions on offer.
        tool_choice: `auto`, `none` or `required`; None if the request does not say.
        required_tool: The one function that has to be called, if it names one.
        wants_json: Whether the answer has to be JSON.
        schema: The JSON Schema that the answer has to fit, if any.
    """

    system_turns: Sequence[ChatTurn]
    turns: Sequence[ChatTurn]
    tools: Sequence[Tool]
    tool_choice: str | None
    required_tool: str | None
    wants_json: bool
    schema: Json | None

    @property
    def system(self) -> str:
        """Its system messages, joined."""
        return "\n\n".join(turn.text for turn in self.system_turns)


def conversation_of(request: Request, passed_on: Collection[str]) -> Conversation:
    """Take a request apart. Of its `extra` fields, any but those `passed_on` are refused."""
    unknown = fields_that_matter(request).keys() - set(passed_on)
    if unknown:
        raise cannot_take(", ".join(sorted(unknown)))
    with malformed_as_error("Chat Completions"):
        return _taken_apart(request)


def fields_that_matter(request: Request) -> Json:
    """Those of a request's `extra` fields that may change its reply."""
    return {
        name: value
        for name, value in request.extra.items()
        if name not in _HARMLESS and value not in (None, *_DEFAULTS.get(name, ()))
    }


@contextmanager
def malformed_as_error(api: str) -> Iterator[None]:
    """Blame the caller for a request of the wrong shape: the proxy passes on whatever it wrote."""
    try:
        yield
    except (LookupError, TypeError, AttributeError, MessageError) as error:
        raise ModelError(f"This is not a {api} request: {error!r}", 400) from None


def thinking_of(message: Message) -> str:
    """The text of the thinking that an assistant's message was sent back with."""
    texts = [message.written.get(name) for name in THINKING_FIELDS]
    return next((text for text in texts if text and isinstance(text, str)), "")


class CallIds:
    """Gives the tool calls of a history, in order, ids that a hosted provider takes.

    Those that another model wrote may be missing, too long, have other characters, or be the same
    in every turn. An id depends only on what came before it, so a cached prefix stays as it was.

    Args:
        longest: The most characters that the provider takes.

    >>> ids = CallIds(40)
    >>> [(ids.of_call(each), ids.of_result(each)) for each in ("c", "c")]
    [('c', 'c'), ('call_1563c9b17fda1815', 'call_1563c9b17fda1815')]
    """

    def __init__(self, longest: int) -> None:
        self._longest = longest
        self._given: set[str] = set()
        self._unanswered: defaultdict[str | None, deque[str]] = defaultdict(deque)

    def of_call(self, written: str | None) -> str:
        """The id for the next call."""
        given = written or ""
        is_portable = _PORTABLE_ID.fullmatch(given) and len(given) <= self._longest
        if not is_portable or given in self._given:
            digest = hashlib.sha256(f"{len(self._given)} {given}".encode()).hexdigest()
            given = f"call_{digest[:16]}"
        self._given.add(given)
        self._unanswered[written].append(given)
        return given

    def of_result(self, written: str | None) -> str | None:
        """The id for a result: that of the call which it answers."""
        calls = self._unanswered[written]
        return calls.popleft() if calls else written


def arguments_of(call: ToolCall) -> Json:
    """A call's arguments as data, where Chat Completions has them as text."""
    try:
        arguments = json.loads(call.arguments or "{}")
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise cannot_take(f"a call of {quoted(call.name)} whose arguments are no JSON object")
    return arguments


def _taken_apart(request: Request) -> Conversation:
    tool_choice = request.tool_choice
    required_tool = None
    if isinstance(tool_choice, dict):
        required_tool = tool_choice["function"]["name"]
        tool_choice = "required"
    if tool_choice not in (None, "auto", "none", "required"):
        raise cannot_take(f"the tool_choice {quoted(tool_choice)}")

    response_format = request.response_format or {"type": "text"}
    return Conversation(
        system_turns=[_turn("system", message) for message in request.chat if message.is_system],
        turns=_turns([message for message in request.chat if not message.is_system]),
        tools=[_tool(each) for each in request.tools or ()],
        tool_choice=tool_choice,
        required_tool=required_tool,
        wants_json=response_format["type"] != "text",
        schema=response_format.get("json_schema", {}).get("schema"),
    )


def _tool(tool: Json) -> Tool:
    function = tool["function"]
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    is_strict = bool(function.get("strict"))
    mark = tool.get(CACHE_MARK) or function.get(CACHE_MARK)
    return Tool(function["name"], function.get("description"), parameters, is_strict, mark)


def _turn(role: Literal["system", "user", "assistant", "tool"], message: Message) -> ChatTurn:
    """A message's content, with its cache marks."""
    content = message.written.get("content")
    holders = [*enumerate(content if isinstance(content, list) else ()), (-1, message.written)]
    marks = {index: each[CACHE_MARK] for index, each in holders if each.get(CACHE_MARK)}
    return ChatTurn(role, [_part(each) for each in message.parts], cache_marks=marks)


def _turns(messages: Sequence[Message]) -> list[ChatTurn]:
    """The messages, with each tool's result tied to its call."""
    turns = []
    unanswered: list[ToolCall] = []
    for number, message in enumerate(messages):
        role = message.role
        if role == "user":
            turns.append(_turn("user", message))
        elif role == "assistant":
            # Files that were written for chat templates give their calls no ids.
            calls = [
                replace(call, id=call.id or f"call_{number}_{position}")
                for position, call in enumerate(message.tool_calls)
            ]
            unanswered = list(calls)
            signed = [{**detail} for detail in message.written.get(signed_thinking.FIELD) or ()]
            turn = _turn("assistant", message)
            turns.append(replace(turn, calls=calls, signed=signed, thinking=thinking_of(message)))
        elif role == "tool":
            call = _take_answered_call(unanswered, message.tool_call_id)
            turns.append(replace(_turn("tool", message), result_of=call))
        else:
            raise cannot_take(f"the role {quoted(role)}")
    return turns


def _take_answered_call(unanswered: list[ToolCall], call_id: str | None) -> ToolCall:
    """Remove and return the call with this id; with no id, the first."""
    for call in unanswered:
        if call_id in (None, call.id):
            unanswered.remove(call)
            return call
    raise cannot_take("a tool's result that follows no call of it")


def _part(part: Part) -> str | Picture:
    if part.picture is not None:
        return part.picture
    if part.text is None:
        raise cannot_take(f"content of the type {quoted(part.kind)}")
    return part.text
