"""OpenAI's Responses API: a call as its body, and its stream as events.

Only this API shows what OpenAI's models think, and lets the newer ones call tools while they do.
A request that it has no words for goes to the same server's Chat Completions.
"""

import logging
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import cache, partial

from aiohttp import ClientResponse

from thinkclock.core.chat import Json, Message, Part, Request, ToolCall, without_nulls
from thinkclock.core.notices import Notice
from thinkclock.core.reply import End, Identity
from thinkclock.models import signed_thinking
from thinkclock.models.answers import (
    RawRecorder,
    arguments_delta,
    tool_call_delta,
    until_stop_sequence,
)
from thinkclock.models.chat import OpenAIChat
from thinkclock.models.conversation import (
    CallIds,
    fields_that_matter,
    malformed_as_error,
    thinking_of,
)
from thinkclock.models.protocol import (
    Answer,
    Call,
    Control,
    Event,
    Events,
    Model,
    ModelError,
    Thinking,
    ended_early,
)
from thinkclock.models.refusals import (
    EFFORT_SIGNS,
    FOREIGN_THINKING,
    Refusals,
    Settings,
    nearest_effort,
)
from thinkclock.models.usage import end_of, usage_of_response

_SAME_IN_BOTH = (
    *("top_p", "parallel_tool_calls", "service_tier", "moderation"),
    *("store", "metadata", "user", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)
"""The fields that Chat Completions and Responses write alike."""
_LEAST_OUTPUT_TOKENS = 16
"""OpenAI refuses a lower `max_output_tokens`."""
_LONGEST_CALL_ID = 64

_SUMMARY = "reasoning.summary"
_ENCRYPTED = "reasoning.encrypted_content"
_SIGNS = {
    **EFFORT_SIGNS,
    _SUMMARY: r"reasoning[. ]summar",  # also for an organisation that is not verified
    FOREIGN_THINKING: (
        r"encrypted content.*(could not be|not supported\W*\.)|item with id.*not found"
        r"|without its required|input\[\d+\]\.(id|content)"
    ),
    _ENCRYPTED: "encrypted content is not supported",
    "seed": r"unknown parameter\W+seed",
}

_BEFORE_THE_ANSWER = ("reasoning", "mcp_list_tools", "compaction")
"""Items that have no effects, so that a call may still be hung up on after them."""

_log = logging.getLogger("thinkclock")


class OpenAIResponses(Model):
    """A model on a server that has the route /responses.

    Args:
        chat: The same model through Chat Completions, whose connections are shared.
    """

    native_api = "responses"

    def __init__(self, chat: OpenAIChat) -> None:
        self.name = chat.name
        self.client = chat.client
        self._chat = chat
        self._is_openai = chat.capabilities.is_hosted
        self.apis = ("responses", "chat") + (() if self._is_openai else ("messages",))
        self.capabilities = replace(chat.capabilities, controls=(Control.EFFORT,), prefills=())
        self._refusals = Refusals(self.name, _SIGNS, {"seed"} if self._is_openai else ())

    def stream(self, call: Call) -> Events:
        request = call.request
        if self._needs_chat(call):
            return self._chat.stream(call)
        if request.original is None and request.stop_sequences:
            return until_stop_sequence(self._events(call), request.stop_sequences)
        return self._events(call)

    def preview(self, call: Call) -> Json:
        if self._needs_chat(call):
            return self._chat.preview(call)
        return self._body(call, self._refusals.known)

    async def aclose(self) -> None:
        await self.client.aclose()

    def _needs_chat(self, call: Call) -> bool:
        """Whether a call has something that only Chat Completions takes."""
        request = call.request
        if request.original is not None:
            return False
        with malformed_as_error("Chat Completions"):
            if not _has_equivalent(request):
                return True
        if self._is_openai and 0 < (request.max_tokens or 0) < _LEAST_OUTPUT_TOKENS:
            return True
        # Beside tools, Chat Completions refuses to think. Stop sequences can be applied here.
        if request.tools:
            return False
        # A run gives every request a seed, and a handover needs the summaries all the same.
        needs_summary = call.budget.is_unlimited and not call.default_thinking
        keeps_seed = self._is_openai and not needs_summary and call.notes is None
        return bool(request.stop_sequences) or (request.seed is not None and keeps_seed)

    async def _events(self, call: Call) -> Events:
        request = call.request
        if self._is_openai and request.seed is not None and request.original is None:
            _warn_of_seed()
        recorder = RawRecorder(request.original)
        reader = _EventReader()
        response = await self._refusals.send(
            partial(self._body, call), partial(self._open, request)
        )
        try:
            with self.client.as_model_errors():
                async with response, aclosing(self.client.events(response)) as batches:
                    async for batch in batches:
                        for received in batch:
                            for event in self._read(received, reader, recorder):
                                yield event
        except (ValueError, TypeError, AttributeError, LookupError) as error:
            message = f"The reply is not a Responses stream: {error!r}"
            raise ModelError(message, 502, quotes_server=True) from None
        if reader.end is None:
            raise ended_early()
        yield reader.end

    def _read(self, received: Json, reader: "_EventReader", recorder: RawRecorder) -> list[Event]:
        kind = received["type"]
        if kind in ("error", "response.failed"):
            raise self.client.error_amid_stream(received.get("response") or received)
        is_new_item = kind == "response.output_item.added"
        opens_answer = is_new_item and received["item"]["type"] not in _BEFORE_THE_ANSWER
        return recorder.record(received, reader.read(received), opens_answer=opens_answer)

    async def _open(self, request: Request, body: Json) -> ClientResponse:
        headers = {**request.headers, **(request.original.headers if request.original else {})}
        with self.client.as_model_errors():
            return await self.client.open(self.client.url_of("/responses"), body, headers)

    def _body(self, call: Call, refused: Settings) -> Json:
        """What is posted for a call: its request, with the cap and the effort that it is given."""
        request = call.request
        with malformed_as_error("Responses"):
            if request.original is None:
                body = _translated(request, refused)
            else:
                body = request.original.body | {"store": False}  # the proxy keeps the history
            if isinstance(body.get("input"), list):
                body["input"] = self._acceptable_history(body["input"], refused)

            if any(tool.get("type") != "function" for tool in body.get("tools") or ()):
                refused = refused | {"minimal"}  # hosted tools do not go with it
            reasoning = without_nulls(body.pop("reasoning", None) or {})
            if not call.default_thinking:
                reasoning |= without_nulls({"effort": nearest_effort(call.budget, refused)})
                if _SUMMARY not in refused and not call.budget.is_off:
                    reasoning.setdefault("summary", "auto")
            included = list(body.get("include") or ())
            if _ENCRYPTED not in (*included, *refused):
                included.append(_ENCRYPTED)
        cap = request.max_tokens
        if self._is_openai and cap is not None and cap != body.get("max_output_tokens"):
            cap = max(cap, _LEAST_OUTPUT_TOKENS)  # the governor's, and not the caller's own
        ours = {
            "model": self.name,
            "stream": True,
            "max_output_tokens": cap,
            "reasoning": reasoning or None,
            "include": included or None,
        }
        return body | without_nulls(ours)

    def _acceptable_history(self, items: Sequence[Json], refused: Settings) -> list[Json]:
        """Items without what another model may have written into them, and this one refuses."""
        is_foreign = FOREIGN_THINKING in refused
        ids = CallIds(_LONGEST_CALL_ID)
        acceptable = []
        keeps_ids = not is_foreign
        for written in items:
            item = dict(written)
            kind = item.get("type", "message")
            # OpenAI would look reasoning that is not encrypted up by its id, and not find it.
            is_unknown = self._is_openai and not item.get("encrypted_content")
            if kind == "reasoning" and (is_foreign or is_unknown):
                keeps_ids = False  # by its id, an item is tied to the reasoning before it
                continue
            if kind in ("function_call", "custom_tool_call"):
                item["call_id"] = ids.of_call(item.get("call_id"))
            elif kind in ("function_call_output", "custom_tool_call_output"):
                item["call_id"] = ids.of_result(item.get("call_id"))
            is_paired = kind in ("message", "function_call", "custom_tool_call")
            if is_paired and self._is_openai and not keeps_ids:
                item.pop("id", None)
            acceptable.append(item)
        return acceptable


@cache
def _warn_of_seed() -> None:
    _log.warning(Notice("seed_refused"))


class _EventReader:
    """Reads the API's events for one reply. `end` is set once the reply is whole."""

    def __init__(self) -> None:
        self.end: End | None = None
        self._thinking_place: object = None
        self._thinking_kind: str | None = None
        self._is_answering = False
        self._signed: list[Json] = []
        self._signed_given = 0
        self._calls: dict[int, int] = {}
        """Our index for each function call, by the index of its item."""
        self._calls_with_arguments: set[int] = set()

    def read(self, received: Json) -> list[Event]:
        """Our events for one of theirs."""
        text = received.get("delta")
        item = received.get("item") or {}
        match received["type"].removeprefix("response."), item.get("type"):
            case ("reasoning_summary_text.delta" | "reasoning_text.delta", _) if text:
                return self._thinking(received)
            case ("output_text.delta", _) if text:
                return self._answer(text)
            case ("refusal.delta", _) if text:
                return self._answer("", {"refusal": text})
            case ("output_item.added", "function_call"):
                index = self._calls.setdefault(received["output_index"], len(self._calls))
                call = ToolCall(item["name"], "", item["call_id"])
                return self._answer("", tool_call_delta(index, call))
            case ("function_call_arguments.delta", _) if text:
                return self._arguments(received["output_index"], text)
            case ("output_item.done", "function_call"):
                if received["output_index"] not in self._calls_with_arguments:
                    return self._arguments(received["output_index"], item["arguments"] or "{}")
            case ("output_item.done", "reasoning") if item.get("encrypted_content"):
                self._signed.append(signed_thinking.of_openai_item(item, len(self._signed)))
            case ("completed" | "incomplete", _):
                self.end = self._end_of(received["response"])
        return []

    def _thinking(self, received: Json) -> list[Event]:
        """A piece of thinking. A server may send it twice, whole and as its own summary."""
        self._thinking_kind = self._thinking_kind or received["type"]
        if self._is_answering or received["type"] != self._thinking_kind:
            return []
        place = (received.get("output_index"), received.get("summary_index"))
        is_new_paragraph = self._thinking_place not in (None, place)
        self._thinking_place = place
        return [Thinking("\n\n" + received["delta"] if is_new_paragraph else received["delta"])]

    def _answer(self, text: str, fields: Json | None = None) -> list[Event]:
        """A piece of the answer, after any encrypted reasoning that has led to it."""
        self._is_answering = True
        details = self._signed[self._signed_given :]
        self._signed_given = len(self._signed)
        signed = [Answer("", 0, {signed_thinking.FIELD: details})] if details else []
        return [*signed, Answer(text, fields=fields)]

    def _arguments(self, item_index: int, text: str) -> list[Event]:
        self._calls_with_arguments.add(item_index)
        return self._answer("", arguments_delta(self._calls[item_index], text))

    def _end_of(self, response: Json) -> End:
        finish = "tool_calls" if self._calls else "stop"
        if response.get("status") == "incomplete":
            reason = (response.get("incomplete_details") or {}).get("reason")
            finish = "content_filter" if reason == "content_filter" else "length"
        end = end_of(usage_of_response(response.get("usage") or {}), finish)
        return replace(end, identity=Identity().updated(response.get("model"), None))


def _has_equivalent(request: Request) -> bool:
    """Whether this API has words for all of a request, apart from `stop` and `seed`."""
    choice = request.tool_choice
    tools = [*(request.tools or ()), *([choice] if isinstance(choice, dict) else ())]
    return (
        fields_that_matter(request).keys() <= {*_SAME_IN_BOTH, "verbosity", "stop"}
        and all("function" in tool for tool in tools)
        and all(map(_has_items, request.chat))
    )


def _has_items(message: Message) -> bool:
    written = message.written
    return (
        (message.is_system or message.role in ("user", "assistant", "tool"))
        and not any(written.get(name) for name in ("audio", "function_call"))
        and (message.role == "tool" or not written.get("name"))
        and all(
            part.text is not None or part.kind in ("image_url", "file") for part in message.parts
        )
    )


def _translated(request: Request, refused: Settings) -> Json:
    """A request in this API's terms."""
    choice = request.tool_choice
    if isinstance(choice, dict):
        choice = {"type": "function", "name": choice["function"]["name"]}
    # Here a function is strict unless it says otherwise.
    usual = {"type": "function", "strict": False, "parameters": None}
    tools = [usual | without_nulls(tool["function"]) for tool in request.tools or ()]
    text_format = dict(request.response_format or {})
    text_format |= text_format.pop("json_schema", {})
    asked = fields_that_matter(request)
    text = without_nulls({"format": text_format or None, "verbosity": asked.get("verbosity")})
    fields = {
        **{name: request.extra.get(name) for name in _SAME_IN_BOTH},
        "input": [item for each in enumerate(request.chat) for item in _items(*each)],
        "tools": tools or None,
        "tool_choice": choice,
        "text": text or None,
        "temperature": request.temperature,
        "top_p": asked.get("top_p"),  # beside reasoning, even 1 may be refused
        "seed": None if "seed" in refused else request.seed,
    }
    return {"store": False} | without_nulls(fields)


def _items(number: int, message: Message) -> list[Json]:
    """The input items for the message of this number."""
    if message.role == "tool":
        output = {"call_id": message.tool_call_id, "output": _content(message)}
        return [{"type": "function_call_output", **output}]
    if message.role != "assistant":
        return [{"role": message.role, "content": _content(message)}]

    items = signed_thinking.openai_items(message.written.get(signed_thinking.FIELD) or ())
    if not items and message.tool_calls and (thinking := thinking_of(message)):
        content = [{"type": "reasoning_text", "text": thinking}]
        items = [{"type": "reasoning", "id": f"rs_{number}", "summary": [], "content": content}]
    if text := message.text or message.written.get("refusal"):
        items.append({"role": "assistant", "content": text})
    for call in message.tool_calls:
        function = {"call_id": call.id, "name": call.name, "arguments": call.arguments or "{}"}
        items.append({"type": "function_call", **function})
    return items


def _content(message: Message) -> str | list[Json]:
    written = message.written.get("content")
    if not written or isinstance(written, str):
        return message.text
    return list(map(_part, message.parts, written))


def _part(part: Part, written: Json) -> Json:
    breakpoint_ = without_nulls({"prompt_cache_breakpoint": written.get("prompt_cache_breakpoint")})
    if part.picture is not None:
        detail = written["image_url"].get("detail") or "auto"
        return {
            "type": "input_image",
            "image_url": part.picture.url,
            "detail": detail,
        } | breakpoint_
    if part.kind == "file":
        return {"type": "input_file", **written["file"]} | breakpoint_
    return {"type": "input_text", "text": part.text} | breakpoint_
