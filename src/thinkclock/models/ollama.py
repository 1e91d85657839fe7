"""Ollama, through its own API.

Its Chat Completions route cannot be used: that has no way to set the context, drops the start of
a prompt that does not fit, and takes an absent temperature to be 1.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager

import httpx2

from thinkclock.core.chat import Json, Picture, ToolCall, without_nulls
from thinkclock.core.reply import End, Identity
from thinkclock.models.answers import (
    tool_call_delta,
    until_stop_sequence,
    with_tool_calls,
)
from thinkclock.models.chat_stream import OPENAI_STYLE_APIS, Client
from thinkclock.models.conversation import (
    ChatTurn,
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
    Prefill,
    Thinking,
    cannot_take,
    ended_early,
    from_sdk_error,
    with_counts,
)
from thinkclock.models.tags import SERVER_PREFILLS, Splitter, prefilled_message, raw_prompt

_DEFAULT_URL = "http://127.0.0.1:11434"
_SAMPLING_FIELDS = ("top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty")
_FIRST_CONTEXT_TOKENS = 16_384
"""Ollama reloads a model whose context changes, so this is to be enough for most runs."""
_STATED_CONTEXT = re.compile(r"^num_ctx\s+(\d+)", re.MULTILINE)
_BYTES_A_TOKEN = 2
"""A low figure for bytes per token, so that a prompt's tokens are overestimated."""


class Ollama(Model):
    """A model that an Ollama server has.

    Args:
        name: Its name there, such as `qwen3:8b`.
        base_url: The server's address, if not the usual one.
        key: A bearer token, for a server behind a gateway.
    """

    capabilities = Capabilities(controls=(Control.CUT, Control.EFFORT), prefills=SERVER_PREFILLS)
    apis = OPENAI_STYLE_APIS

    def __init__(self, name: str, base_url: str | None, key: str | None = None) -> None:
        self.name = name
        url = (base_url or _DEFAULT_URL).rstrip("/").removesuffix("/v1")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._client = httpx2.AsyncClient(base_url=url, headers=headers, timeout=TIMEOUT_S)
        self.client = Client(f"{url}/v1", headers, key)
        self._context_tokens = _FIRST_CONTEXT_TOKENS
        self._has_read_model_file = False

    def stream(self, call: Call) -> Events:
        if call.is_raw:
            return with_tool_calls(self._events(call), call.request)
        sequences = call.request.stop_sequences
        if sequences and call.may_think:
            return until_stop_sequence(self._events(call), sequences)
        return self._events(call)

    async def render(self, call: Call) -> str | None:
        await self._read_model_file()
        body: Json = self.preview(call) | {"_debug_render_only": True, "stream": False}
        body["options"]["num_predict"] = 1  # a server too old to know that field would answer
        with _as_model_errors():
            response = await self._client.post("/api/chat", json=body)
            await _raise_for_error(response)
            prompt: str | None = response.json().get("_debug_info", {}).get("rendered_template")
        if prompt is not None and call.is_raw:
            return raw_prompt(prompt, call)
        return prompt

    async def aclose(self) -> None:
        await self._client.aclose()
        await self.client.aclose()

    def preview(self, call: Call) -> Json:
        """The JSON of a call as a chat. For a raw completion, that is what gets rendered."""
        request = call.request
        conversation = conversation_of(request, passed_on={"stop", *_SAMPLING_FIELDS})
        if conversation.tool_choice == "required":
            raise cannot_take("a tool_choice that requires a call")
        messages = [_message(turn) for turn in conversation.turns]
        if conversation.system:
            messages.insert(0, {"role": "system", "content": conversation.system})
        prefilled = prefilled_message(call, ("thinking",))
        if prefilled is not None:
            messages.append(prefilled)

        body: Json = {"model": self.name, "messages": messages}
        if request.tools and conversation.tool_choice != "none":
            body["tools"] = list(request.tools)
        if conversation.wants_json:
            body["format"] = conversation.schema or "json"
        if call.budget.is_off and "gpt-oss" in self.name:
            body["think"] = "low"  # it ignores false
        elif call.prefill is Prefill.SWITCH or call.budget.is_off:
            body["think"] = False
        elif call.budget.label is not None:
            body["think"] = call.budget.label
        if call.is_brief:
            body["logprobs"] = True
        # What does not fit in the context is then an error, and is not dropped without a word.
        return body | {"options": self._options(call), "truncate": False, "shift": False}

    def _options(self, call: Call) -> Json:
        """The call's `options`. Any that are left out keep their values from the Modelfile."""
        request = call.request
        options = {
            **{name: request.extra.get(name) for name in _SAMPLING_FIELDS},
            "stop": None if call.may_think else request.stop_sequences or None,
            "temperature": request.temperature,
            "seed": request.seed,
            "num_predict": request.max_tokens,
            "num_ctx": self._context_for(call),
        }
        return without_nulls(options)

    def _context_for(self, call: Call) -> int:
        """A `num_ctx` that fits a call. It only grows; Ollama caps it at the model's limit."""
        request = call.request
        conversation = conversation_of(request, request.extra)
        texts = [conversation.system, *(turn.text for turn in conversation.turns)]
        prompt = json.dumps([texts, request.tools, call.thought], ensure_ascii=False)
        needed = len(prompt.encode(errors="replace")) // _BYTES_A_TOKEN + (request.max_tokens or 0)
        while self._context_tokens < needed:
            self._context_tokens *= 2
        return self._context_tokens

    async def _read_model_file(self) -> None:
        """Raise the context to the Modelfile's `num_ctx`, if that is larger. It is read once."""
        if self._has_read_model_file:
            return
        with _as_model_errors():
            response = await self._client.post("/api/show", json={"model": self.name})
            if response.is_error:
                return  # the call that follows says what is wrong
            stated = _STATED_CONTEXT.search(response.json().get("parameters") or "")
        if stated:
            self._context_tokens = max(self._context_tokens, int(stated[1]))
        self._has_read_model_file = True

    async def _events(self, call: Call) -> Events:
        await self._read_model_file()
        route = "/api/chat"
        body = self.preview(call)
        if call.is_raw:
            route = "/api/generate"
            del body["messages"]
            body |= {"prompt": await self.render(call), "raw": True}
        reader = _LineReader()
        headers = call.request.headers
        with _as_model_errors():
            async with self._client.stream("POST", route, json=body, headers=headers) as response:
                await _raise_for_error(response)
                async for line in response.aiter_lines():
                    for event in reader.read(json.loads(line)):
                        yield event
        if not reader.has_ended:
            raise ended_early()


class _LineReader:
    """Reads the lines of one reply, from either route."""

    def __init__(self) -> None:
        self.has_ended = False
        self._splitter = Splitter()  # for a model whose thinking Ollama does not take apart
        self._calls = 0
        self._logprobs: list[float] = []
        self._token_texts: list[str] = []

    def read(self, line: Json) -> list[Event]:
        """The events in one line."""
        if "error" in line:
            raise ModelError(str(line["error"]), 502, quotes_server=True)
        message = line.get("message") or {}
        events: list[Event] = []
        thinking = message.get("thinking") or line.get("thinking")
        if thinking:
            events.append(Thinking(thinking))
        text = message.get("content") or line.get("response")
        if text:
            events += self._splitter.feed(text)
        for written in message.get("tool_calls") or ():
            events.append(self._call_event(written))
        if line.get("logprobs"):
            self._logprobs += [token["logprob"] for token in line["logprobs"]]
            self._token_texts += [token.get("token", "") for token in line["logprobs"]]
            so_far = End(output_tokens=len(self._logprobs), logprobs=tuple(self._logprobs))
            events = with_counts(events, so_far)
        if line.get("done"):
            self.has_ended = True
            events += [*self._splitter.flush(), self._end(line)]
        return events

    def _call_event(self, written: Json) -> Answer:
        function = written["function"]
        arguments = json.dumps(function.get("arguments") or {}, ensure_ascii=False)
        call = ToolCall(function["name"], arguments, written.get("id"))
        self._calls += 1
        return Answer("", fields=tool_call_delta(self._calls - 1, call))

    def _end(self, line: Json) -> End:
        finish = "tool_calls" if self._calls else "stop"
        return End(
            finish="length" if line.get("done_reason") == "length" else finish,
            prompt_tokens=line.get("prompt_eval_count"),
            output_tokens=line.get("eval_count"),
            logprobs=tuple(self._logprobs),
            token_texts=tuple(self._token_texts),
            identity=Identity().updated(line.get("model"), None),
        )


def _message(turn: ChatTurn) -> Json:
    message: Json = {"role": turn.role, "content": turn.text}
    pictures = [part for part in turn.parts if isinstance(part, Picture)]
    if not all(picture.is_inline for picture in pictures):
        raise cannot_take("a picture by its address")
    if pictures:
        message["images"] = [picture.base64 for picture in pictures]
    if turn.calls and turn.thinking:
        message["thinking"] = turn.thinking
    if turn.calls:
        message["tool_calls"] = [
            {"id": call.id, "function": {"name": call.name, "arguments": arguments_of(call)}}
            for call in turn.calls
        ]
    if turn.result_of is not None:
        message |= {"tool_name": turn.result_of.name, "tool_call_id": turn.result_of.id}
    return message


async def _raise_for_error(response: httpx2.Response) -> None:
    if response.is_error:
        await response.aread()
        key = response.request.headers.get("authorization", "").removeprefix("Bearer ")
        failure = httpx2.HTTPStatusError(response.text, request=response.request, response=response)
        raise from_sdk_error(failure, key, response.status_code)


@contextmanager
def _as_model_errors() -> Iterator[None]:
    try:
        yield
    except httpx2.HTTPError as error:
        raise from_sdk_error(error, None, None) from None
    except (ValueError, TypeError, AttributeError, LookupError) as error:
        raise ModelError(f"The reply is not Ollama's: {error!r}", 502, quotes_server=True) from None
