"""A request taken apart, for the providers that do not speak Chat Completions.

Each of them builds its own form from these values. What they could not express is refused here,
and never dropped: a budget that was measured on another request would be worthless.
"""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from thinkclock.core.chat import (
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

_HARMLESS = {"user", "metadata", "store"}
"""Fields that do not change the reply, so that leaving them out loses nothing."""


@dataclass(frozen=True)
class Tool:
    """A function that the model may call.

    Attributes:
        name: What the model calls it.
        description: What it is for.
        parameters: The JSON Schema of its arguments.
        strict: Whether the server has to hold the arguments to that schema.
    """

    name: str
    description: str | None
    parameters: Json
    strict: bool


@dataclass(frozen=True)
class ChatTurn:
    """One message, other than a system message.

    Attributes:
        role: Whose it is.
        parts: Its texts and pictures, in order.
        calls: The calls that an assistant makes in it. Each has an id.
        result_of: The call that a tool answers in it.
        signed: The signed thinking that led an assistant to it.
    """

    role: Literal["user", "assistant", "tool"]
    parts: Sequence[str | Picture]
    calls: Sequence[ToolCall] = ()
    result_of: ToolCall | None = None
    signed: Sequence[Json] = ()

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
        system: Its system messages, joined.
        turns: Its other messages.
        tools: The functions on offer.
        tool_choice: `auto`, `none` or `required`; None if the request does not say.
        required_tool: The one function that has to be called, if it names one.
        wants_json: Whether the answer has to be JSON.
        schema: The JSON Schema that the answer has to fit, if any.
    """

    system: str
    turns: Sequence[ChatTurn]
    tools: Sequence[Tool]
    tool_choice: str | None
    required_tool: str | None
    wants_json: bool
    schema: Json | None


def conversation_of(request: Request, passed_on: Collection[str]) -> Conversation:
    """Take a request apart. Of its `extra` fields, any but those `passed_on` are refused."""
    unknown = set(request.extra) - {*passed_on, *_HARMLESS}
    if request.extra.get("parallel_tool_calls") is True:
        unknown.discard("parallel_tool_calls")  # every provider's default
    if unknown:
        raise cannot_take(", ".join(sorted(unknown)))
    try:
        return _taken_apart(request)
    except (LookupError, TypeError, AttributeError, MessageError) as error:
        # The proxy passes on whatever its client wrote.
        raise ModelError(f"This is not a Chat Completions request: {error!r}", 400) from None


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
        system="\n\n".join(message.text for message in request.chat if message.is_system),
        turns=_turns([message for message in request.chat if not message.is_system]),
        tools=[_tool(each["function"]) for each in request.tools or ()],
        tool_choice=tool_choice,
        required_tool=required_tool,
        wants_json=response_format["type"] != "text",
        schema=response_format.get("json_schema", {}).get("schema"),
    )


def _tool(function: Json) -> Tool:
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    is_strict = bool(function.get("strict"))
    return Tool(function["name"], function.get("description"), parameters, is_strict)


def _turns(messages: Sequence[Message]) -> list[ChatTurn]:
    """The messages, with each tool's result tied to its call."""
    turns = []
    unanswered: list[ToolCall] = []
    for number, message in enumerate(messages):
        role = message.role
        parts = [_part(each) for each in message.parts]
        if role == "user":
            turns.append(ChatTurn("user", parts))
        elif role == "assistant":
            # Files that were written for chat templates give their calls no ids.
            calls = [
                replace(call, id=call.id or f"call_{number}_{position}")
                for position, call in enumerate(message.tool_calls)
            ]
            unanswered = list(calls)
            signed = [{**detail} for detail in message.written.get(signed_thinking.FIELD) or ()]
            turns.append(ChatTurn("assistant", parts, calls, signed=signed))
        elif role == "tool":
            call = _take_answered_call(unanswered, message.tool_call_id)
            turns.append(ChatTurn("tool", parts, result_of=call))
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
