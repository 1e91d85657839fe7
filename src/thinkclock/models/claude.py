"""Anthropic's Messages API: a call as its body, and its stream as events."""

from collections.abc import Sequence
from typing import Any

import anthropic
import httpx2

from thinkclock.core.budgets import Budget
from thinkclock.core.chat import MEGABYTE, Json, Picture, ToolCall
from thinkclock.core.reply import End, Identity
from thinkclock.models import signed_thinking
from thinkclock.models.answers import arguments_delta, tool_call_delta
from thinkclock.models.chat_stream import Client
from thinkclock.models.conversation import (
    ChatTurn,
    Conversation,
    Tool,
    arguments_of,
    conversation_of,
)
from thinkclock.models.protocol import (
    TIMEOUT_S,
    Answer,
    Call,
    Capabilities,
    Control,
    Event,
    Events,
    Model,
    ModelError,
    Thinking,
    cannot_take,
    ended_early,
    from_sdk_error,
)

_FINISHES = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "tool_use": "tool_calls",
    "refusal": "content_filter",
}
"""The reasons to stop that are not a plain `stop`, in the words of Chat Completions."""

_ROOM_TOKENS = 8192
"""The API insists on `max_tokens`. A caller who sets none gets this much beyond the budget."""
_PICTURE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
_LARGEST_PICTURE_MB = 5


class Anthropic(Model):
    """A Claude model. With thinking, the API takes no seed or temperature, so neither is sent."""

    capabilities = Capabilities(
        controls=(Control.BUDGET, Control.EFFORT),
        least_budget=1024,
        budget_is_hint=True,
        is_hosted=True,
    )
    apis: tuple[str, ...] = ("messages",)

    def __init__(self, name: str, base_url: str | None, key: str | None = None) -> None:
        self.name = name
        self._client = anthropic.AsyncAnthropic(
            api_key=key, base_url=base_url, max_retries=0, timeout=TIMEOUT_S
        )
        url = str(self._client.base_url).rstrip("/")
        self.client = Client(f"{url}/v1", self._client.auth_headers, self._key)

    @property
    def _key(self) -> str | None:
        return self._client.api_key or self._client.auth_token

    async def stream(self, call: Call) -> Events:
        key = self._key
        if not key:
            raise ModelError("ANTHROPIC_API_KEY is not set.", 401)
        reader = _EventReader()
        try:
            response: Any = await self._client.messages.create(
                **self.preview(call), extra_headers=call.request.headers
            )
            async with response as stream:
                async for received in stream:
                    for event in reader.read(received):
                        yield event
        except (anthropic.APIError, httpx2.HTTPError) as error:
            status = getattr(error, "status_code", None)
            if status == 200:
                status = 502  # an error inside a stream carries the stream's own status
            raise from_sdk_error(error, key, status) from None
        if reader.end is None:
            raise ended_early()
        yield reader.end

    async def aclose(self) -> None:
        await self._client.close()
        await self.client.aclose()

    def preview(self, call: Call) -> Json:
        return messages_body(self.name, call)


class _EventReader:
    """Reads the API's events for one reply. `end` is set once the reply is whole."""

    def __init__(self) -> None:
        self.end: End | None = None
        self._prompt_tokens: int | None = None
        self._cached_tokens: int | None = None
        self._identity = Identity()
        self._calls = 0
        self._awaits_arguments = False
        self._thinking_blocks: list[Json] = []
        """The thinking blocks that have not yet been emitted as signed thinking."""
        self._blocks_given = 0

    def read(self, received: Any) -> list[Event]:
        """Our events for one of theirs."""
        if received.type == "message_start":
            self._read_prompt_usage(received.message.usage)
            self._identity = Identity().updated(received.message.model, None)
        elif received.type == "message_delta":
            self._read_end(received.delta.stop_reason, received.usage)
        elif received.type == "content_block_start":
            return self._open_block(received.content_block)
        elif received.type == "content_block_delta":
            return self._read_delta(received.delta)
        elif received.type == "content_block_stop" and self._awaits_arguments:
            return [self._add_arguments("{}")]  # a call with no arguments streams no JSON
        return []

    def _open_block(self, block: Any) -> list[Event]:
        if block.type in ("thinking", "redacted_thinking"):
            self._thinking_blocks.append({"signature": ""} | block.to_dict())
        if block.type == "tool_use":
            return [*self._signed_thinking(), self._open_call(block)]
        return []

    def _signed_thinking(self) -> list[Event]:
        """Emit the pending thinking blocks as signed thinking, in a field of the answer."""
        details = [
            signed_thinking.of_anthropic_block(block, index)
            for index, block in enumerate(self._thinking_blocks, start=self._blocks_given)
        ]
        self._blocks_given += len(details)
        self._thinking_blocks.clear()
        return [Answer("", 0, {signed_thinking.FIELD: details})] if details else []

    def _read_delta(self, delta: Any) -> list[Event]:
        if self._thinking_blocks and delta.type == "thinking_delta":
            self._thinking_blocks[-1]["thinking"] += delta.thinking
        if self._thinking_blocks and delta.type == "signature_delta":
            self._thinking_blocks[-1]["signature"] = delta.signature
        if delta.type == "thinking_delta" and delta.thinking:
            return [Thinking(delta.thinking)]
        if delta.type == "text_delta" and delta.text:
            return [*self._signed_thinking(), Answer(delta.text)]
        if delta.type == "input_json_delta" and delta.partial_json:
            return [self._add_arguments(delta.partial_json)]
        return []

    def _open_call(self, block: Any) -> Answer:
        delta = tool_call_delta(self._calls, ToolCall(block.name, "", block.id))
        self._calls += 1
        self._awaits_arguments = True
        return Answer("", fields=delta)

    def _add_arguments(self, text: str) -> Answer:
        self._awaits_arguments = False
        return Answer("", fields=arguments_delta(self._calls - 1, text))

    def _read_prompt_usage(self, usage: Any) -> None:
        # Anthropic counts what it read from or wrote to its cache outside `input_tokens`.
        self._cached_tokens = usage.cache_read_input_tokens
        newly_cached = usage.cache_creation_input_tokens or 0
        self._prompt_tokens = usage.input_tokens + (self._cached_tokens or 0) + newly_cached

    def _read_end(self, stop_reason: str | None, usage: Any) -> None:
        details = usage.output_tokens_details
        self.end = End(
            identity=self._identity,
            finish=_FINISHES.get(stop_reason or "", "stop"),
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens,
            thinking_tokens=details.thinking_tokens if details else None,
            output_tokens=usage.output_tokens,
        )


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
        "stop_sequences": request.stop_sequences,
        "max_tokens": max_tokens,
        "stream": True,
    }
    return {name: value for name, value in fields.items() if value}


def _thinking(budget: Budget) -> Json:
    """The API's `thinking` parameter for a budget: disabled, a number of tokens, or adaptive."""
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
    """The turns as Anthropic messages. Consecutive tool results share one user message."""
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
    """A turn's content: plain text, or blocks if it has tool calls or pictures."""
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
