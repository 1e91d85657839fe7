"""Google's Gemini API: a call as its arguments, and its stream as events."""

import base64
import json
import mimetypes
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeAlias
from urllib.parse import urlsplit

import httpx
from google import genai
from google.auth.exceptions import GoogleAuthError
from google.genai import errors, types
from google.oauth2.credentials import Credentials

from thinkclock.core.budgets import EFFORT_TOKENS, Budget
from thinkclock.core.chat import Json, Picture, ToolCall
from thinkclock.core.errors import quoted
from thinkclock.core.reply import End, Identity, PromptCounts
from thinkclock.models import signed_thinking
from thinkclock.models.answers import tool_call_delta
from thinkclock.models.conversation import (
    ChatTurn,
    Conversation,
    arguments_of,
    conversation_of,
    fields_that_matter,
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
from thinkclock.models.refusals import EFFORT_SIGNS, NO_EFFORT, Refusals, Settings, nearest_effort

_Arguments: TypeAlias = tuple[list[types.Content], types.GenerateContentConfig]

_LEAST_BUDGETS = {"-pro": 128, "2.5-flash-lite": 512}
"""By a part of the model's name. A smaller number is a 400."""
_FILTERED = (
    *("SAFETY", "RECITATION", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "MODEL_ARMOR"),
    *("LANGUAGE", "ESCALATION", "IMAGE_SAFETY", "IMAGE_PROHIBITED_CONTENT", "IMAGE_RECITATION"),
)
"""The reasons to finish that mean that a filter has stopped the reply."""
_SAMPLING_FIELDS = ("top_p", "top_k", "presence_penalty", "frequency_penalty")
_TIERS = (None, "flex", "priority")

_ANY_LEVEL = "a thinking level"
_SIGNS = {
    **EFFORT_SIGNS,
    # Some models give no reason for refusing a budget of 0.
    NO_EFFORT: "budget 0 is invalid|only works in thinking mode|contains an invalid argument",
    _ANY_LEVEL: "thinking level is not supported",
}

_OPEN_RESPONSES: ContextVar[AsyncExitStack] = ContextVar("open_responses")
"""What closes the HTTP responses of the call that is being made."""

_DYNAMIC_BUDGET = -1
"""The API's number for a budget that the model picks for itself."""
_NO_SIGNATURE = b"skip_thought_signature_validator"
"""Gemini signs the calls that it makes. This stands in for the signature of one that it did not."""
_MODES = {
    "auto": types.FunctionCallingConfigMode.AUTO,
    "none": types.FunctionCallingConfigMode.NONE,
    "required": types.FunctionCallingConfigMode.ANY,
}


async def _close_with_call(response: httpx.Response) -> None:
    """An httpx hook that closes a response with its call. Closing the SDK's stream does not."""
    _OPEN_RESPONSES.get().push_async_callback(response.aclose)


class Gemini(Model):
    """A Gemini model. It streams a summary of its thinking, so that cannot be cut.

    Args:
        name: Google's name for it.
        base_url: The server's address, if not the usual one.
        key: An API key; or on Vertex an access token, in place of the default credentials.
        vertex: The project and the location, for a model on Vertex AI.
    """

    def __init__(
        self,
        name: str,
        base_url: str | None,
        key: str | None = None,
        vertex: tuple[str, str] | None = None,
    ) -> None:
        self.name = name
        least_budgets = [least for part, least in _LEAST_BUDGETS.items() if part in name]
        self.capabilities = Capabilities(
            controls=(Control.BUDGET, Control.EFFORT),
            least_budget=max(least_budgets, default=1),
            can_skip_thinking="-pro" not in name,
            budget_is_hint=True,
            is_hosted=True,
            ignores_hang_up=True,
        )
        lacks = {"max"} if self.capabilities.can_skip_thinking else {"max", NO_EFFORT, "minimal"}
        if "gemini-2" in name:
            lacks.add(_ANY_LEVEL)
        self._refusals = Refusals(name, _SIGNS, lacks)

        access: dict[str, Any]
        if vertex is None:
            key = key or os.environ.get("GOOGLE_API_KEY") or os.environ.get("GEMINI_API_KEY")
            access = {"api_key": key or "no-key"}
        else:
            token = Credentials(key) if key else None  # type: ignore[no-untyped-call]
            project, place = vertex
            access = {"vertexai": True, "project": project, "location": place, "credentials": token}
        self._key = key
        self._needs_key = vertex is None
        # Left to itself the SDK uses aiohttp where that is installed, with other errors.
        self._http = httpx.AsyncClient(event_hooks={"response": [_close_with_call]})
        options = types.HttpOptions(
            base_url=base_url, timeout=TIMEOUT_S * 1000, httpx_async_client=self._http
        )
        self._client = genai.Client(**access, http_options=options)

    async def stream(self, call: Call) -> Events:
        if self._needs_key and not self._key:
            raise ModelError("GEMINI_API_KEY is not set.", 401)
        reader = _ResponseReader()
        async with AsyncExitStack() as responses:
            _OPEN_RESPONSES.set(responses)
            build = partial(self._arguments, call)
            first, chunks = await self._refusals.send(build, partial(self._open, call))
            for event in reader.read(first):
                yield event
            async for chunk in chunks:
                for event in reader.read(chunk):
                    yield event
        yield reader.end()

    async def _open(
        self, call: Call, arguments: _Arguments
    ) -> tuple[types.GenerateContentResponse, AsyncIterator[types.GenerateContentResponse]]:
        """A stream's first chunk and its others. The SDK shows a refusal only on reading."""
        contents, config = arguments
        if call.request.headers:
            options = types.HttpOptions(headers=dict(call.request.headers))
            config = config.model_copy(update={"http_options": options})
        chunks = self._chunks(contents, config)
        first = await anext(chunks, None)
        if first is None:
            raise ended_early()
        return first, chunks

    async def _chunks(
        self, contents: list[types.Content], config: types.GenerateContentConfig
    ) -> AsyncIterator[types.GenerateContentResponse]:
        try:
            async for chunk in await self._client.aio.models.generate_content_stream(
                model=self.name, contents=[*contents], config=config
            ):
                yield chunk
        except (errors.APIError, errors.UnknownApiResponseError, httpx.HTTPError) as error:
            raise from_sdk_error(error, self._key, getattr(error, "code", None)) from None
        except GoogleAuthError as error:
            raise no_credentials("Vertex AI", error) from None

    def _arguments(self, call: Call, refused: Settings) -> _Arguments:
        contents, config = contents_and_config(call)
        if not call.default_thinking:
            config.thinking_config = self._thinking_config(call.budget, refused)
        return contents, config

    def _thinking_config(self, budget: Budget, refused: Settings) -> types.ThinkingConfig:
        config = types.ThinkingConfig(include_thoughts=True)
        effort = nearest_effort(budget, refused)
        least = self.capabilities.least_budget
        if effort is None:
            config.thinking_budget = _DYNAMIC_BUDGET if budget.tokens is None else budget.tokens
        elif effort == NO_EFFORT:
            config.thinking_budget = 0
        elif _ANY_LEVEL not in refused:
            config.thinking_level = types.ThinkingLevel(effort.upper())
        elif budget.is_off:
            config.thinking_budget = least
        elif budget.label in EFFORT_TOKENS:
            config.thinking_budget = max(least, EFFORT_TOKENS[budget.label])
        else:
            config.thinking_budget = _DYNAMIC_BUDGET
        return config

    def preview(self, call: Call) -> Json:
        contents, config = self._arguments(call, self._refusals.known)
        return {
            "model": self.name,
            "contents": [content.to_json_dict() for content in contents],
            "config": config.to_json_dict(),
        }

    async def aclose(self) -> None:
        await self._http.aclose()


class _ResponseReader:
    """Reads the chunks of one reply."""

    def __init__(self) -> None:
        self._counts = types.GenerateContentResponseUsageMetadata()
        self._finish_reason: types.FinishReason | None = None
        self._identity = Identity()
        self._calls = 0
        self._is_prompt_blocked = False

    def read(self, chunk: types.GenerateContentResponse) -> list[Event]:
        """The events in one chunk."""
        self._identity = self._identity.updated(chunk.model_version, None)
        if chunk.usage_metadata:
            self._counts = chunk.usage_metadata
        if chunk.prompt_feedback and chunk.prompt_feedback.block_reason:
            self._is_prompt_blocked = True
        for candidate in chunk.candidates or ():
            if candidate.finish_reason:
                self._finish_reason = candidate.finish_reason
        events: list[Event] = []
        for part in chunk.parts or ():
            if part.text and part.thought:
                events.append(Thinking(part.text, prompt=self._prompt))
            elif part.text:
                events.append(Answer(part.text))
            elif part.function_call:
                events.append(self._call_event(part.function_call, part.thought_signature))
        return events

    def _call_event(self, made: types.FunctionCall, signature: bytes | None) -> Answer:
        """A function call, which Gemini sends whole, as one delta with any thought signature."""
        arguments = json.dumps(made.args or {}, ensure_ascii=False)
        delta = tool_call_delta(self._calls, ToolCall(made.name or "", arguments, made.id))
        if signature:
            call_id = delta["tool_calls"][0]["id"]
            text = base64.b64encode(signature).decode()
            detail = signed_thinking.of_gemini_call(call_id, text, self._calls)
            delta[signed_thinking.FIELD] = [detail]
        self._calls += 1
        return Answer("", fields=delta)

    @property
    def _prompt(self) -> PromptCounts | None:
        counts = self._counts
        if not counts.prompt_token_count:
            return None
        return PromptCounts(counts.prompt_token_count, counts.cached_content_token_count)

    @property
    def _finish(self) -> str:
        reason = self._finish_reason
        if reason in ("MAX_TOKENS", "CONTINUATION"):
            return "length"
        if self._is_prompt_blocked or reason in _FILTERED:
            return "content_filter"
        if reason is not None and reason not in ("STOP", "FINISH_REASON_UNSPECIFIED"):
            raise unusable_reply(reason.value)  # such as MALFORMED_FUNCTION_CALL
        return "tool_calls" if self._calls else "stop"

    def end(self) -> End:
        """The last event, once the stream has closed. A reply that is not whole raises."""
        if self._finish_reason is None and not self._is_prompt_blocked:
            raise ended_early()
        counts = self._counts
        # Gemini counts the thinking apart from the answer, and leaves out a count of 0.
        parts = [counts.thoughts_token_count, counts.candidates_token_count]
        reported = [tokens for tokens in parts if tokens is not None]
        return End(
            finish=self._finish,
            identity=self._identity,
            prompt_tokens=counts.prompt_token_count,
            cached_tokens=counts.cached_content_token_count,
            thinking_tokens=counts.thoughts_token_count,
            output_tokens=sum(reported) if reported else None,
        )


def contents_and_config(call: Call) -> _Arguments:
    """The arguments of `generate_content`, apart from the thinking."""
    request = call.request
    conversation = conversation_of(request, passed_on={"stop", "service_tier", *_SAMPLING_FIELDS})
    fields = fields_that_matter(request)
    if fields.get("service_tier") not in _TIERS:
        raise cannot_take(f"the service_tier {quoted(fields['service_tier'])}")
    config = types.GenerateContentConfig(
        system_instruction=conversation.system or None,
        tools=[_tools(conversation)] if conversation.tools else None,
        tool_config=_tool_config(conversation),
        response_mime_type="application/json" if conversation.wants_json else None,
        response_json_schema=conversation.schema,
        max_output_tokens=request.max_tokens,
        temperature=request.temperature,
        seed=request.seed,
        top_p=request.extra.get("top_p"),
        top_k=fields.get("top_k"),
        presence_penalty=fields.get("presence_penalty"),
        frequency_penalty=fields.get("frequency_penalty"),
        service_tier=fields.get("service_tier"),
        stop_sequences=request.stop_sequences or None,
        automatic_function_calling=types.AutomaticFunctionCallingConfig(disable=True),
    )
    return _contents(conversation.turns), config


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
    """The turns as Gemini contents. Consecutive tool results share one user turn."""
    roles_and_parts: list[tuple[str, list[types.Part]]] = []
    follows_result = False
    for turn in turns:
        is_result = turn.role == "tool"
        if not (is_result and follows_result):
            roles_and_parts.append(("model" if turn.role == "assistant" else "user", []))
        roles_and_parts[-1][1].extend(_parts(turn))
        follows_result = is_result
    return [types.Content(role=role, parts=parts) for role, parts in roles_and_parts if parts]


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
    """The thought signature to send back with a tool call, or the placeholder if it has none."""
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
