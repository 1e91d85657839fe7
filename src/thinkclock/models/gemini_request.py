"""A call, as the contents and the configuration that the Gemini API takes."""

import base64
import mimetypes
from collections.abc import Sequence
from urllib.parse import urlsplit

from google.genai import types

from thinkclock.core.budgets import Budget
from thinkclock.core.pictures import Picture
from thinkclock.models import signed_thinking
from thinkclock.models.conversation import (
    ChatTurn,
    Conversation,
    arguments_of,
    conversation_of,
)
from thinkclock.models.errors import cannot_take
from thinkclock.models.protocol import Call
from thinkclock.models.stop_sequences import stop_sequences

_DYNAMIC_BUDGET = -1
"""The API's number for a budget that the model picks for itself."""
_NO_SIGNATURE = b"skip_thought_signature_validator"
"""Gemini signs the calls that it makes. This stands in for the signature of one that it did not."""
_MODES = {
    "auto": types.FunctionCallingConfigMode.AUTO,
    "none": types.FunctionCallingConfigMode.NONE,
    "required": types.FunctionCallingConfigMode.ANY,
}


def contents_and_config(call: Call) -> tuple[list[types.Content], types.GenerateContentConfig]:
    """The arguments of `generate_content`."""
    request = call.request
    conversation = conversation_of(request, passed_on={"stop", "top_p"})
    config = types.GenerateContentConfig(
        system_instruction=conversation.system or None,
        tools=[_tools(conversation)] if conversation.tools else None,
        tool_config=_tool_config(conversation),
        response_mime_type="application/json" if conversation.wants_json else None,
        response_json_schema=conversation.schema,
        thinking_config=None if call.default_thinking else _thinking_config(call.budget),
        max_output_tokens=request.max_tokens,
        temperature=request.temperature,
        seed=request.seed,
        top_p=request.extra.get("top_p"),
        stop_sequences=stop_sequences(request) or None,
        automatic_function_calling=types.AutomaticFunctionCallingConfig(disable=True),
    )
    return _contents(conversation.turns), config


def _thinking_config(budget: Budget) -> types.ThinkingConfig:
    config = types.ThinkingConfig(include_thoughts=True)
    if budget.is_off:
        config.thinking_budget = 0
    elif budget.tokens is not None:
        config.thinking_budget = budget.tokens
    elif budget.label is not None:
        config.thinking_level = types.ThinkingLevel(budget.label.upper())
    else:
        config.thinking_budget = _DYNAMIC_BUDGET
    return config


def _tools(conversation: Conversation) -> types.Tool:
    declarations = [
        types.FunctionDeclaration(
            name=tool.name, description=tool.description, parameters_json_schema=tool.parameters
        )
        for tool in conversation.tools
    ]
    return types.Tool(function_declarations=declarations)


def _tool_config(conversation: Conversation) -> types.ToolConfig | None:
    if conversation.tool_choice is None:
        return None
    calling = types.FunctionCallingConfig(mode=_MODES[conversation.tool_choice])
    if conversation.required_tool is not None:
        calling.allowed_function_names = [conversation.required_tool]
    return types.ToolConfig(function_calling_config=calling)


def _contents(turns: Sequence[ChatTurn]) -> list[types.Content]:
    """The API has no role for tools: the results of one round of calls are one user's turn."""
    roles_and_parts: list[tuple[str, list[types.Part]]] = []
    follows_result = False
    for turn in turns:
        is_result = turn.role == "tool"
        if not (is_result and follows_result):
            roles_and_parts.append(("model" if turn.role == "assistant" else "user", []))
        roles_and_parts[-1][1].extend(_parts(turn))
        follows_result = is_result
    return [types.Content(role=role, parts=parts) for role, parts in roles_and_parts]


def _parts(turn: ChatTurn) -> list[types.Part]:
    if turn.result_of is not None:
        if turn.has_pictures:
            raise cannot_take("a picture in a tool's result")
        name = turn.result_of.name
        return [types.Part.from_function_response(name=name, response={"output": turn.text})]

    parts = []
    for part in turn.parts:
        parts.append(_picture_part(part) if isinstance(part, Picture) else types.Part(text=part))
    for call in turn.calls:
        function_call = types.FunctionCall(name=call.name, args=arguments_of(call))
        signature = _signature(turn, call.id)
        parts.append(types.Part(function_call=function_call, thought_signature=signature))
    return parts


def _signature(turn: ChatTurn, call_id: str | None) -> bytes:
    text = signed_thinking.gemini_signature(turn.signed, call_id)
    try:
        return base64.b64decode(text) if text else _NO_SIGNATURE
    except ValueError:
        raise cannot_take("a call's signature that is not in base64") from None


def _picture_part(picture: Picture) -> types.Part:
    if not picture.is_inline:
        media_type, _ = mimetypes.guess_type(urlsplit(picture.url).path)
        if media_type is None:
            raise cannot_take("the address of a picture whose name does not show its type")
        return types.Part.from_uri(file_uri=picture.url, mime_type=media_type)
    try:
        data = base64.b64decode(picture.base64)
    except ValueError:
        raise cannot_take("a picture that is not in base64") from None
    return types.Part.from_bytes(data=data, mime_type=picture.media_type)
