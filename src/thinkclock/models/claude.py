"""Anthropic's Messages API, also on Bedrock and Vertex: a call as its body, and its stream."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import TypeAlias

import anthropic
import httpx2

from thinkclock.core.budgets import EFFORT_TOKENS, Budget, effort_within
from thinkclock.core.chat import (
    CACHE_MARK,
    MEGABYTE,
    Json,
    Picture,
    Request,
    ToolCall,
    without_nulls,
)
from thinkclock.core.errors import quoted
from thinkclock.core.notices import Notice
from thinkclock.core.reply import End, Identity
from thinkclock.models import signed_thinking
from thinkclock.models.answers import RawRecorder, arguments_delta, tool_call_delta
from thinkclock.models.chat_stream import Client
from thinkclock.models.conversation import (
    CallIds,
    ChatTurn,
    Conversation,
    Tool,
    arguments_of,
    conversation_of,
    fields_that_matter,
    malformed_as_error,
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
    no_credentials,
    unusable_reply,
)
from thinkclock.models.refusals import (
    EFFORT_SIGNS,
    FOREIGN_THINKING,
    Refusals,
    Settings,
    nearest_effort,
)
from thinkclock.models.usage import end_of, prompt_counts, updated_counts, usage_of_message

_Sdk: TypeAlias = (
    anthropic.AsyncAnthropic | anthropic.AsyncAnthropicBedrock | anthropic.AsyncAnthropicVertex
)

_FINISHES = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "pause_turn": "length",
    "tool_use": "tool_calls",
    "refusal": "content_filter",
}
"""The reasons to stop that are not a plain `stop`, in the words of Chat Completions."""
_BROKEN_REPLY = "schema_enforcement_failed"
_THINKING_BLOCKS = ("thinking", "redacted_thinking")
_SAMPLING_FIELDS = ("temperature", "top_p", "top_k")
_SIGNS = {
    **{
        kind: rf"^(?=.*\b{kind}\b)(?=.*(this model|input tag))"
        for kind in ("disabled", "between_tools", "enabled", "adaptive")
    },
    **{field: rf"{field}\W+is (deprecated|not supported)" for field in _SAMPLING_FIELDS},
    **{effort: EFFORT_SIGNS[effort] for effort in ("xhigh", "max")},
    FOREIGN_THINKING: r"invalid\W+(signature|data)\W+in\W+(redacted_)?thinking"
    r"|thinking.*cannot be modified",
}

_LEAST_BUDGET = 1024
_ROOM_TOKENS = 8192
"""The API insists on `max_tokens`. A caller who sets none gets this much beyond the budget."""
_LONGEST_CALL_ID = 64
_PICTURE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
_LARGEST_PICTURE_MB = 5

_log = logging.getLogger("thinkclock")


class Claude(Model):
    """A Claude model, through any of the SDK's clients. The API has no seed, so none is sent.

    Args:
        name: The provider's name for it.
        sdk: The client.
        key: The client's key, to be kept out of errors.
    """

    capabilities = Capabilities(
        controls=(Control.BUDGET, Control.EFFORT),
        least_budget=_LEAST_BUDGET,
        budget_is_hint=True,
        is_hosted=True,
    )
    native_api = "messages"

    def __init__(self, name: str, sdk: _Sdk, key: str | None) -> None:
        self.name = name
        self._sdk = sdk
        self._key = key
        self._refusals = Refusals(name, _SIGNS, {"minimal"})

    async def stream(self, call: Call) -> Events:
        original = call.request.original
        headers = {**call.request.headers, **(original.headers if original else {})}
        recorder = RawRecorder(original)
        reader = _EventReader()
        stream = await self._refusals.send(partial(self._body, call), partial(self._open, headers))
        with self._as_model_errors():
            async with stream:
                async for received in stream:
                    events = reader.read(received)
                    opens_answer = _opens_answer(received)
                    for event in recorder.record(received, events, opens_answer=opens_answer):
                        yield event
        if reader.stop_reason == _BROKEN_REPLY and original is None:
            raise unusable_reply(_BROKEN_REPLY)
        yield reader.end()

    async def aclose(self) -> None:
        await self._sdk.close()

    def preview(self, call: Call) -> Json:
        return self._body(call, self._refusals.known)

    async def _open(self, headers: Mapping[str, str], body: Json) -> anthropic.AsyncStream[Json]:
        """Post a body. `messages.create` would refuse the fields that it does not know."""
        try:
            with self._as_model_errors():
                return await self._sdk.post(
                    "/v1/messages",
                    body=body,
                    options={"headers": headers},
                    cast_to=object,
                    stream=True,
                    stream_cls=anthropic.AsyncStream[Json],
                )
        except ModelError:
            raise
        except Exception as error:  # from botocore or google-auth, either of which may be absent
            if isinstance(self._sdk, anthropic.AsyncAnthropic):
                raise
            raise no_credentials("this cloud", error) from None

    @contextmanager
    def _as_model_errors(self) -> Iterator[None]:
        try:
            yield
        except (anthropic.APIError, httpx2.HTTPError) as error:
            status = getattr(error, "status_code", None)
            if status == 200:
                status = 502  # an error inside a stream carries the stream's own status
            raise from_sdk_error(error, self._key, status) from None

    def _body(self, call: Call, refused: Settings) -> Json:
        """What is posted for a call: its request, with its cap and its thinking."""
        request = call.request
        original = request.original
        body = _translated(request, call.budget) if original is None else dict(original.body)
        max_tokens = request.max_tokens or (call.budget.tokens or 0) + _ROOM_TOKENS
        body |= {"model": self.name, "max_tokens": max_tokens, "stream": True}
        with malformed_as_error("Messages"):
            body["messages"] = _acceptable_history(body["messages"], refused)
            if not call.default_thinking and not _is_left_to_its_caller(call):
                is_off = original is not None and _forces_a_call(body)
                _set_thinking(body, Budget(0) if is_off else call.budget, refused)
        thinks = (body.get("thinking") or {}).get("type") in ("enabled", "adaptive")
        for field in _SAMPLING_FIELDS:
            if field in refused:
                body.pop(field, None)
            elif thinks and body.pop(field, 1) != 1:
                _warn_of_sampling(self.name, field)
        return body


class Anthropic(Claude):
    """A Claude model on Anthropic's own API, or on any server that copies it."""

    apis: tuple[str, ...] = ("messages",)

    def __init__(self, name: str, base_url: str | None, key: str | None = None) -> None:
        sdk = anthropic.AsyncAnthropic(
            api_key=key, base_url=base_url, max_retries=0, timeout=TIMEOUT_S
        )
        super().__init__(name, sdk, sdk.api_key or sdk.auth_token)
        url = str(sdk.base_url).rstrip("/")
        self.client = Client(f"{url}/v1", sdk.auth_headers, self._key)

    async def _open(self, headers: Mapping[str, str], body: Json) -> anthropic.AsyncStream[Json]:
        if not self._key:
            raise ModelError("ANTHROPIC_API_KEY is not set.", 401)
        return await super()._open(headers, body)

    async def aclose(self) -> None:
        await super().aclose()
        await self.client.aclose()


def on_bedrock(name: str, base_url: str | None, key: str | None) -> Claude:
    """A Claude model on Amazon Bedrock. With no API key, AWS's usual credentials sign each call."""
    sdk = anthropic.AsyncAnthropicBedrock(
        api_key=key, base_url=base_url, max_retries=0, timeout=TIMEOUT_S
    )
    model = Claude(name, sdk, sdk.api_key)
    model.capabilities = replace(model.capabilities, ignores_hang_up=True)
    return model


def on_vertex(name: str, base_url: str | None, key: str | None, vertex: tuple[str, str]) -> Claude:
    """A Claude model on Vertex AI. With no access token, Google's default credentials are used."""
    project, region = vertex
    sdk = anthropic.AsyncAnthropicVertex(
        project_id=project,
        region=region,
        access_token=key,
        base_url=base_url,
        max_retries=0,
        timeout=TIMEOUT_S,
    )
    return Claude(name, sdk, key)


@cache
def _warn_of_sampling(model: str, field: str) -> None:
    _log.warning(Notice("sampling_left_out", model=model, field=field))


def _opens_answer(received: Json) -> bool:
    is_start = received.get("type") == "content_block_start"
    return is_start and received["content_block"]["type"] not in (*_THINKING_BLOCKS, "compaction")


class _EventReader:
    """Reads the API's events for one reply.

    Attributes:
        stop_reason: Why the reply ended, once it has.
    """

    def __init__(self) -> None:
        self.stop_reason: str | None = None
        self._counts: Json = {}
        self._identity = Identity()
        self._has_thought = False
        self._calls = 0
        self._is_in_call = False
        self._awaits_arguments = False
        self._thinking_blocks: list[Json] = []
        """The thinking blocks that have not yet been emitted as signed thinking."""
        self._blocks_given = 0

    def read(self, received: Json) -> list[Event]:
        """Our events for one of theirs."""
        match received:
            case {"type": "content_block_delta", "delta": dict(delta)}:
                return self._read_delta(delta)
            case {"type": "content_block_start", "content_block": dict(block)}:
                return self._open_block(block)
            case {"type": "content_block_stop"} if self._awaits_arguments:
                return [self._add_arguments("{}")]  # a call with no arguments streams no JSON
            case {"type": "message_start", "message": dict(message)}:
                self._counts = updated_counts({}, message.get("usage"))
                self._identity = Identity().updated(message.get("model"), None)
            case {"type": "message_delta", "delta": dict(delta)}:
                self._counts = updated_counts(self._counts, received.get("usage"))
                self.stop_reason = delta.get("stop_reason") or "end_turn"
        return []

    def end(self) -> End:
        """The last event, once the stream has closed. A reply that is not whole raises."""
        if self.stop_reason is None:
            raise ended_early()
        end = end_of(usage_of_message(self._counts), _FINISHES.get(self.stop_reason, "stop"))
        return replace(end, identity=self._identity)

    def _open_block(self, block: Json) -> list[Event]:
        self._is_in_call = block["type"] == "tool_use"  # a hosted tool's input streams alike
        if block["type"] in _THINKING_BLOCKS:
            self._thinking_blocks.append({"signature": ""} | block)
        if self._is_in_call:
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

    def _read_delta(self, delta: Json) -> list[Event]:
        match delta:
            case {"type": "thinking_delta", "thinking": str(text)} if text:
                if self._thinking_blocks:
                    self._thinking_blocks[-1]["thinking"] += text
                return [self._thinking(text)]
            case {"type": "signature_delta", "signature": signature} if self._thinking_blocks:
                self._thinking_blocks[-1]["signature"] = signature
            case {"type": "text_delta", "text": str(text)} if text:
                return [*self._signed_thinking(), Answer(text)]
            case {"type": "input_json_delta", "partial_json": text} if text and self._is_in_call:
                return [self._add_arguments(text)]
        return []

    def _thinking(self, text: str) -> Thinking:
        if self._has_thought:
            return Thinking(text)
        self._has_thought = True
        return Thinking(text, prompt=prompt_counts(usage_of_message(self._counts)))

    def _open_call(self, block: Json) -> Answer:
        delta = tool_call_delta(self._calls, ToolCall(block["name"], "", block["id"]))
        self._calls += 1
        self._awaits_arguments = True
        return Answer("", fields=delta)

    def _add_arguments(self, text: str) -> Answer:
        self._awaits_arguments = False
        return Answer("", fields=arguments_delta(self._calls - 1, text))


def _set_thinking(body: Json, budget: Budget, refused: Settings) -> None:
    """Put a budget in a body, in the first of its forms that the model takes."""
    theirs = body.get("thinking") or {}
    options = {name: theirs[name] for name in theirs if name not in ("type", "budget_tokens")}
    forms = [] if budget.is_off else _forms_of(budget, body, refused)
    # A refusal may be of the caller's own options. To succeed by dropping those would blame the
    # model, and turn its thinking off for everyone.
    if not (forms and options):
        forms += [({"type": "disabled"}, None), ({"type": "between_tools"}, None)]
    taken = (form for form in forms if form[0]["type"] not in refused)
    thinking, effort = next(taken, ({"type": "adaptive"}, "low"))

    config = dict(body.pop("output_config", None) or {})
    if thinking["type"] in ("enabled", "adaptive"):
        # Recent models stream no thinking unless they are asked to.
        thinking |= {"display": "summarized"} | options
    else:
        _drop_edits_of_thinking(body)
        if config.get("effort") in ("xhigh", "max"):
            effort = "high"  # the highest that goes with no thinking
    if effort is not None:
        config["effort"] = effort
    body["thinking"] = thinking
    if config:
        body["output_config"] = config


def _drop_edits_of_thinking(body: Json) -> None:
    """Take out any edit of the context that clears thinking, since that needs thinking on."""
    management = body.get("context_management")
    if management and management.get("edits"):
        edits = [each for each in management["edits"] if "clear_thinking" not in each["type"]]
        body["context_management"] = management | {"edits": edits}


def _is_left_to_its_caller(call: Call) -> bool:
    """Whether a caller asked for no thinking, and for sampling that cannot go with any."""
    original = call.request.original
    if original is None or "thinking" in original.body or not call.budget.is_unlimited:
        return False
    return any(original.body.get(field, 1) != 1 for field in _SAMPLING_FIELDS)


def _forms_of(budget: Budget, body: Json, refused: Settings) -> list[tuple[Json, str | None]]:
    """The ways to ask for some thinking, nearest first: each a `thinking` and an effort.

    Older models take only a number, and newer ones only an effort.
    """
    tokens = budget.tokens
    effort = nearest_effort(budget, refused)
    if tokens is None:
        most = body["max_tokens"] * 3 // 4  # the rest is for the answer
        tokens = min(most, max(_LEAST_BUDGET, EFFORT_TOKENS.get(budget.label or "", most)))
    else:
        fitting = effort_within(Budget(label="high"), budget)
        effort = "low" if fitting.is_off else fitting.label

    by_effort: list[tuple[Json, str | None]] = [({"type": "adaptive"}, effort)]
    by_number: list[tuple[Json, str | None]] = []
    is_possible = tokens >= _LEAST_BUDGET and not _forces_a_call(body)
    has_room = budget.tokens is not None or is_possible
    if has_room and not _continues_unsigned_calls(body["messages"]):
        by_number = [({"type": "enabled", "budget_tokens": tokens}, None)]
    if budget.tokens is None:
        return by_effort + by_number
    return by_effort if "enabled" in refused else by_number


def _forces_a_call(body: Json) -> bool:
    """Whether a caller requires a tool call, and has not shown that thinking may go with that."""
    choice = (body.get("tool_choice") or {}).get("type")
    return choice in ("any", "tool") and (body.get("thinking") or {}).get("type") != "adaptive"


def _continues_unsigned_calls(messages: Sequence[Json]) -> bool:
    """Whether a round of tool calls is under way that did not begin with Claude's own thinking.

    The API then refuses a number of thinking tokens.
    """
    opening: set[str] | None = None
    is_in_round = False
    for message in messages:
        content = message["content"]
        kinds = {block.get("type") for block in content} if isinstance(content, list) else set()
        if message["role"] == "assistant" and not is_in_round:
            opening = kinds
        elif message["role"] == "user":
            is_in_round = "tool_result" in kinds
    return is_in_round and opening is not None and opening.isdisjoint(_THINKING_BLOCKS)


def _acceptable_history(messages: Sequence[Json], refused: Settings) -> list[Json]:
    """Messages without what another model may have written into them, and Claude would refuse."""
    ids = CallIds(_LONGEST_CALL_ID)
    acceptable = []
    for message in messages:
        content = message["content"]
        if isinstance(content, list):
            content = [_with_id(block, ids) for block in content if _is_taken(block, refused)]
        if content or message["role"] != "assistant":
            acceptable.append(message | {"content": content})
    return acceptable


def _is_taken(block: Json, refused: Settings) -> bool:
    if block.get("type") in _THINKING_BLOCKS:
        return bool(block.get("signature") or block.get("data")) and FOREIGN_THINKING not in refused
    return block.get("type") != "text" or bool(block["text"].strip())


def _with_id(block: Json, ids: CallIds) -> Json:
    if block.get("type") == "tool_use":
        return block | {"id": ids.of_call(block.get("id"))}
    if block.get("type") == "tool_result":
        return block | {"tool_use_id": ids.of_result(block.get("tool_use_id"))}
    return block


def _translated(request: Request, budget: Budget) -> Json:
    """A request in this API's terms."""
    passed_on = {"stop", "parallel_tool_calls", "service_tier", *_SAMPLING_FIELDS}
    conversation = conversation_of(request, passed_on)
    extra = fields_that_matter(request)
    # Priority capacity is used by default, where an account has it.
    if extra.get("service_tier") not in (None, "priority"):
        raise cannot_take(f"the service_tier {quoted(extra['service_tier'])}")
    tool_choice = _tool_choice(conversation, budget)
    is_serial = extra.get("parallel_tool_calls") is False
    if is_serial and conversation.tools and conversation.tool_choice != "none":
        tool_choice = (tool_choice or {"type": "auto"}) | {"disable_parallel_tool_use": True}
    fields = {
        "system": _system(conversation) or None,
        "messages": _messages(conversation.turns),
        "tools": [_tool(tool) for tool in conversation.tools] or None,
        "tool_choice": tool_choice,
        "output_config": _output_config(conversation),
        "stop_sequences": request.stop_sequences or None,
        "temperature": request.temperature,
        "top_p": extra.get("top_p"),
        "top_k": extra.get("top_k"),
        CACHE_MARK: request.extra.get(CACHE_MARK),
    }
    return without_nulls(fields)


def _system(conversation: Conversation) -> str | list[Json]:
    """The system prompt: one text, or blocks if it has cache marks."""
    if not any(turn.cache_marks for turn in conversation.system_turns):
        return conversation.system
    return [block for turn in conversation.system_turns for block in _blocks(turn)]


def _output_config(conversation: Conversation) -> Json | None:
    if not conversation.wants_json:
        return None
    if conversation.schema is None:
        raise cannot_take("a response_format with no schema")
    return {"format": {"type": "json_schema", "schema": conversation.schema}}


def _tool(tool: Tool) -> Json:
    fields: Json = {"name": tool.name, "input_schema": tool.parameters}
    if tool.description:
        fields["description"] = tool.description
    if tool.strict:
        fields["strict"] = True
    return _marked(fields, tool.cache_mark)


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
        # A result is cached as a whole, so a mark on any part of it goes on its block.
        content = _content(replace(turn, cache_marks={}))
        result = {"type": "tool_result", "tool_use_id": turn.result_of.id, "content": content}
        messages[-1]["content"].append(_marked(result, next(iter(turn.cache_marks.values()), None)))
        follows_result = True
    return messages


def _content(turn: ChatTurn) -> str | list[Json]:
    """A turn's content: plain text if it is just one text, or else blocks."""
    if turn.calls or turn.has_pictures or turn.cache_marks or len(turn.parts) > 1:
        return _blocks(turn)
    return turn.text


def _blocks(turn: ChatTurn) -> list[Json]:
    blocks: list[Json] = []
    for index, part in enumerate(turn.parts):
        mark = turn.cache_marks.get(index)
        if isinstance(part, Picture):
            blocks.append(_marked({"type": "image", "source": _picture_source(part)}, mark))
        elif part.strip():  # a blank block is an error
            blocks.append(_marked({"type": "text", "text": part}, mark))
    for call in turn.calls:
        use: Json = {"type": "tool_use", "id": call.id, "name": call.name}
        blocks.append(use | {"input": arguments_of(call)})
    if blocks:
        blocks[-1] = _marked(blocks[-1], turn.cache_marks.get(-1))
    # The API refuses the results of calls that come without the thinking that led to them.
    return signed_thinking.anthropic_blocks(turn.signed if turn.calls else ()) + blocks


def _marked(block: Json, cache_mark: Json | None) -> Json:
    return block if cache_mark is None else block | {CACHE_MARK: cache_mark}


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
