"""A call, as the body that Anthropic's Messages API takes."""

from collections.abc import Sequence

from thinkclock.core.budgets import Budget
from thinkclock.core.pictures import MEGABYTE, Picture
from thinkclock.core.requests import Json
from thinkclock.models import signed_thinking
from thinkclock.models.conversation import (
    ChatTurn,
    Conversation,
    Tool,
    arguments_of,
    conversation_of,
)
from thinkclock.models.errors import ModelError, cannot_take
from thinkclock.models.protocol import Call
from thinkclock.models.stop_sequences import stop_sequences

_ROOM_TOKENS = 8192
"""The API insists on `max_tokens`. A caller who sets none gets this much beyond the budget."""
_PICTURE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
_LARGEST_PICTURE_MB = 5


def messages_body(model: str, call: Call) -> Json:
    """The arguments of `messages.create`."""
    request = call.request
    conversation = conversation_of(request, passed_on={"stop", "parallel_tool_calls"})
    max_tokens = request.max_tokens
    if max_tokens is None:
        max_tokens = (call.budget.tokens or 0) + _ROOM_TOKENS
    tool_choice = _tool_choice(conversation, call.budget)
    is_serial = request.extra.get("parallel_tool_calls") is False
    if is_serial and conversation.tools and conversation.tool_choice != "none":
        tool_choice = (tool_choice or {"type": "auto"}) | {"disable_parallel_tool_use": True}
    fields = {
        "model": model,
        "system": conversation.system,
        "messages": _messages(conversation.turns),
        "tools": [_tool(tool) for tool in conversation.tools],
        "tool_choice": tool_choice,
        "thinking": None if call.default_thinking else _thinking(call.budget),
        "output_config": _output_config(conversation, call.budget),
        "stop_sequences": stop_sequences(request),
        "max_tokens": max_tokens,
        "stream": True,
    }
    return {name: value for name, value in fields.items() if value}


def _thinking(budget: Budget) -> Json:
    if budget.is_off:
        return {"type": "disabled"}
    # Recent models stream no thinking unless they are asked to.
    shown = {"display": "summarized"}
    if budget.tokens is not None:
        return {"type": "enabled", "budget_tokens": budget.tokens, **shown}
    return {"type": "adaptive", **shown}


def _output_config(conversation: Conversation, budget: Budget) -> Json:
    """The effort and the answer's schema, which share one field."""
    config: Json = {}
    if budget.label is not None and not budget.is_off:
        config["effort"] = budget.label
    if conversation.wants_json:
        if conversation.schema is None:
            raise cannot_take("a response_format with no schema")
        config["format"] = {"type": "json_schema", "schema": conversation.schema}
    return config


def _tool(tool: Tool) -> Json:
    fields: Json = {"name": tool.name, "input_schema": tool.parameters}
    if tool.description:
        fields["description"] = tool.description
    if tool.strict:
        fields["strict"] = True
    return fields


def _tool_choice(conversation: Conversation, budget: Budget) -> Json | None:
    if conversation.tool_choice is None:
        return None
    if conversation.tool_choice != "required":
        return {"type": conversation.tool_choice}
    if budget.tokens:
        raise ModelError(
            "Anthropic takes no tool_choice that requires a call beside a number of thinking "
            'tokens; make it "auto".',
            400,
        )
    if conversation.required_tool is None:
        return {"type": "any"}
    return {"type": "tool", "name": conversation.required_tool}


def _messages(turns: Sequence[ChatTurn]) -> list[Json]:
    """The API has no role for tools: the results of one round of calls are one user's message."""
    messages: list[Json] = []
    follows_result = False
    for turn in turns:
        if turn.result_of is None:
            messages.append({"role": turn.role, "content": _content(turn)})
            follows_result = False
            continue
        if not follows_result:
            messages.append({"role": "user", "content": []})
        result = {"type": "tool_result", "tool_use_id": turn.result_of.id}
        messages[-1]["content"].append(result | {"content": _content(turn)})
        follows_result = True
    return messages


def _content(turn: ChatTurn) -> str | list[Json]:
    if not turn.calls and not turn.has_pictures:
        return turn.text
    # The API refuses the results of calls that come without the thinking that led to them.
    blocks = signed_thinking.anthropic_blocks(turn.signed)
    for part in turn.parts:
        if isinstance(part, Picture):
            blocks.append({"type": "image", "source": _picture_source(part)})
        elif part.strip():  # a blank block is an error
            blocks.append({"type": "text", "text": part})
    for call in turn.calls:
        use: Json = {"type": "tool_use", "id": call.id, "name": call.name}
        blocks.append(use | {"input": arguments_of(call)})
    return blocks


def _picture_source(picture: Picture) -> Json:
    if not picture.is_inline:
        return {"type": "url", "url": picture.url}
    if picture.media_type not in _PICTURE_TYPES:
        raise cannot_take("a picture that is not JPEG, PNG, GIF or WebP")
    # The limit is on the encoded text.
    if len(picture.base64) > _LARGEST_PICTURE_MB * 1024**2:
        size_mb = len(picture.base64) / MEGABYTE
        raise cannot_take(f"a picture of {size_mb:.1f} MB in base64, past {_LARGEST_PICTURE_MB}")
    return {"type": "base64", "media_type": picture.media_type, "data": picture.base64}
