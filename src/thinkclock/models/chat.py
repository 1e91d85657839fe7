"""Servers that speak Chat Completions: OpenAI, vLLM, SGLang, llama.cpp and gateways."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import aclosing, contextmanager
from dataclasses import replace
from functools import partial

from aiohttp import ClientResponse

from thinkclock.core import defaults
from thinkclock.core.budgets import Budget
from thinkclock.core.chat import LOGPROB_FIELDS, Form, Json, Request
from thinkclock.core.notices import Notice
from thinkclock.models import signed_thinking
from thinkclock.models.answers import until_stop_sequence, with_tool_calls
from thinkclock.models.chat_stream import OPENAI_STYLE_APIS, ChunkReader, Client, Refused
from thinkclock.models.conversation import THINKING_FIELDS, CallIds, malformed_as_error
from thinkclock.models.keys import OPENAI_KEY, key_for
from thinkclock.models.protocol import (
    Call,
    Capabilities,
    Control,
    Events,
    Model,
    ModelError,
    Prefill,
)
from thinkclock.models.refusals import EFFORT_SIGNS, Refusals, Settings, nearest_effort
from thinkclock.models.tags import SERVER_PREFILLS, THINKING_OFF, prefilled_message, raw_prompt

_RUNNING_COUNT = "continuous_usage_stats"
"""Asks vLLM and SGLang to count every chunk, which under speculative decoding has many tokens."""
_UNKNOWN_FIELD = re.compile(
    r"unknown|unrecogni[sz]ed|unsupported|unexpected|extra|not (support|permitted|allowed)",
    re.IGNORECASE,
)
"""Tells a field that the server lacks from one caller's bad value, which must not affect others."""

_EARLIER_THINKING = (*THINKING_FIELDS, signed_thinking.FIELD)
_CALL_WITHOUT_THINKING = "a tool call without reasoning_content"
_SIGNS = {
    **EFFORT_SIGNS,
    **{
        field: rf"^(?=.*\bmessages\b)(?=.*\b{field}\b)(?=.*({_UNKNOWN_FIELD.pattern}))"
        for field in _EARLIER_THINKING
    },
    # DeepSeek and Kimi.
    _CALL_WITHOUT_THINKING: r"missing\W+reasoning_content|reasoning_content.*(missing|passed back)",
}
_LONGEST_CALL_ID = 40
"""OpenAI's limit."""

_MISPLACED_SYSTEM = re.compile(
    r"system message must be at the beginning"  # Qwen3.5 and later
    r"|roles must alternate|unexpected role 'system'",  # Gemma and Mistral
    re.IGNORECASE,
)
_LATE_SYSTEM_TEXT = "Answer in French."
LATE_SYSTEM_TRIAL = Request(
    [
        {"role": "user", "content": "Hello."},
        {"role": "assistant", "content": "Hello."},
        {"role": "system", "content": _LATE_SYSTEM_TEXT},
        {"role": "user", "content": "Goodbye."},
    ]
)
"""A chat to render, which shows whether a template drops a system message that is not first."""


_BUSY = (429, 503)
"""Transient statuses, which do not show whether the server has a route."""

_OPENAI_URL = "https://api.openai.com/v1"
_OPENAI_HEADERS = {"openai-organization": "OPENAI_ORG_ID", "openai-project": "OPENAI_PROJECT_ID"}
_CHAT = "/chat/completions"
_RAW = "/completions"
_SHAPES_THE_PROMPT = (
    *("model", "messages", "tools", "chat_template_kwargs"),
    *("continue_final_message", "add_generation_prompt"),
)
_ONLY_FOR_CHAT = (*_SHAPES_THE_PROMPT[1:], "tool_choice", "parallel_tool_calls")

_log = logging.getLogger("thinkclock")


class Quirks:
    """Which optional fields one server accepts, learned by trying: a gateway hides its backend.

    Args:
        is_openai: Whether it is OpenAI's own API, whose quirks are known in advance.

    Attributes:
        no_cap: The `max_tokens` of a raw completion that may be as long as it likes.
    """

    def __init__(self, *, is_openai: bool) -> None:
        # OpenAI's reasoning models refuse the older name, and some servers lack the newer.
        self._cap_name = "max_completion_tokens" if is_openai else "max_tokens"
        self._takes_running_count = not is_openai
        self._takes_seed = True
        self._forms_with_logprobs = set(Form)
        """llama.cpp refuses them beside tools, and gives them for any other stream."""
        self.no_cap: int | None = None
        self._takes_late_system: bool | None = True if is_openai else None
        """Whether its template reads a system message that is not first; None until tried."""
        self._is_sglang = False

    def messages_of(self, request: Request) -> list[Json]:
        """A request's messages, with the system messages joined and first if they have to be."""
        if self._takes_late_system is not False or not _has_late_system(request):
            return list(request.messages)
        system = [each.text for each in request.chat if each.is_system]
        others = [each.written for each in request.chat if not each.is_system]
        return [{"role": "system", "content": "\n\n".join(system)}, *others]

    def must_try_late_system(self, request: Request) -> bool:
        """Whether LATE_SYSTEM_TRIAL has to be rendered before this request can be sent."""
        return self._takes_late_system is None and _has_late_system(request)

    def saw_late_system(self, rendered: str | None) -> None:
        """Learn from the rendered LATE_SYSTEM_TRIAL. With None, assume support until refused."""
        if self._takes_late_system is None:
            self._takes_late_system = rendered is None or _LATE_SYSTEM_TEXT in rendered

    def saw_chunk(self, chunk: Json) -> None:
        """Learn from a stream which server it is. Only SGLang's choices have this field."""
        choices = chunk.get("choices")
        if choices and "matched_stop" in choices[0]:
            self._is_sglang = True

    def holds_grammar_back(self, call: Call) -> bool:
        """Whether a forced answer would escape its schema, unless the thinking switch is off.

        SGLang starts a chat's grammar once the output has closed the thinking, and never sees
        that the prefill has done so. Its raw completions start it at once.
        """
        is_prefilled = not call.may_think and not call.is_raw
        return self._is_sglang and is_prefilled and call.request.is_constrained

    def fields_of(self, call: Call) -> Json:
        """The fields of a call that depend on the server."""
        request = call.request
        fields: Json = {"stream_options": {"include_usage": True}}
        if self._takes_running_count:
            fields["stream_options"][_RUNNING_COUNT] = True
        if request.max_tokens is not None:
            fields[self._cap_name] = request.max_tokens
        if request.seed is not None and self._takes_seed:
            fields["seed"] = request.seed
        if call.is_brief and request.form in self._forms_with_logprobs:
            fields["logprobs"] = True
        return fields

    def learn_from(self, refusal: str, call: Call, body: Json) -> bool:
        """Adapt to a server's refusal of a body. Returns whether the call is worth retrying."""
        # If the caller has asked too, the refusal may be of its own value.
        asks_logprobs = call.is_brief and not call.request.extra.keys() & LOGPROB_FIELDS
        # An error on the cap's size may name both of its names too, but speaks of no support.
        if "max_tokens" in body and re.search(r"support.*max_completion_tokens", refusal):
            self._cap_name = "max_completion_tokens"
        elif body.get("max_tokens", 0) is None and "max_tokens" in refusal:
            self.no_cap = defaults.MAX_THINKING  # SGLang takes no null
        elif _RUNNING_COUNT in body["stream_options"] and _names(refusal, _RUNNING_COUNT):
            self._takes_running_count = False
        elif "seed" in body and _names(refusal, "seed") and _UNKNOWN_FIELD.search(refusal):
            if self._takes_seed:
                _log.warning(Notice("seed_refused"))
            self._takes_seed = False
        elif asks_logprobs and "logprobs" in body and _names(refusal, "logprobs"):
            self._forms_with_logprobs.discard(call.request.form)
        else:
            return self.learn_from_template(refusal, body)
        return True

    def learn_from_template(self, refusal: str, body: Json) -> bool:
        """Whether the template refused a late system message. They go first from now on."""
        if _has_late_system(Request(body.get("messages", []))) and _MISPLACED_SYSTEM.search(
            refusal
        ):
            self._takes_late_system = False
            return True
        return False


def _has_late_system(request: Request) -> bool:
    """Whether a system message comes anywhere but first."""
    return any(message.is_system for message in request.chat[1:])


def _names(refusal: str, field: str) -> bool:
    """Whether an error message names a field, other than as a key in an echo of the request."""
    return re.search(rf"\b{field}\b(?![\\'\"]+: ?(?:\d|[Tt]rue))", refusal) is not None


async def rendered_by_server(client: Client, chat: Json) -> str | None:
    """A chat as the model would read it; None if the server has no route that shows that."""
    tokenized = await _tokenized(client, chat)
    if "count" not in tokenized:
        rendered = await _ask(client, "/apply-template", chat)  # llama.cpp
        return rendered.get("prompt")
    tokens = {"model": chat["model"], "tokens": tokenized["tokens"], "skip_special_tokens": False}
    rendered = await _ask(client, "/detokenize", tokens)
    text: str | None = rendered.get("prompt", rendered.get("text"))  # vLLM, SGLang
    return text


async def _tokenized(client: Client, chat: Json) -> Json:
    """The server's /tokenize reply for a chat.

    To continue a message, vLLM needs `add_generation_prompt` false. SGLang refuses that, so it is
    asked again without the field.
    """
    try:
        return await _ask(client, "/tokenize", chat)
    except Refused as refused:
        if "needs add_generation_prompt" not in refused.text:
            raise
    without = {name: value for name, value in chat.items() if name != "add_generation_prompt"}
    return await _ask(client, "/tokenize", without)


async def _ask(client: Client, route: str, body: Json) -> Json:
    """POST to a route outside /v1. The reply is empty if the server has no such route."""
    url = client.base_url.removesuffix("/v1") + route
    try:
        reply = await client.post(url, body)
    except Refused as refused:
        if refused.status in _BUSY:
            raise
        # A template refuses only a prefilled chat. Any other error says that the route is
        # missing, closed to us, or another program's.
        if "continue_final_message" in body and refused.status in (400, 500):
            raise
        return {}
    return reply if isinstance(reply, dict) else {}


class OpenAIChat(Model):
    """OpenAI itself, or any server that copies its API.

    Args:
        name: The server's name for the model.
        base_url: The server's address, if not the provider's usual one.
        budget_field: Where this server takes a number of thinking tokens, as a dotted path such
            as `reasoning.max_tokens`.
        key: The server's key, if not the one in the provider's usual variable.
        client: The connections to OpenAI's models on another cloud, in place of an address.
    """

    apis = OPENAI_STYLE_APIS
    default_url: str | None = None
    key_variable = OPENAI_KEY
    budget_fields: tuple[str, ...] = ()
    always_gives_finish_reason = False

    def __init__(
        self,
        name: str,
        base_url: str | None,
        budget_field: str | None = None,
        key: str | None = None,
        client: Client | None = None,
    ) -> None:
        self.name = name
        url = base_url or self.default_url or os.environ.get("OPENAI_BASE_URL")
        is_openai = client is not None or url is None or "//api.openai.com" in url
        self._quirks = Quirks(is_openai=is_openai)
        self._refusals = Refusals(name, _SIGNS, _EARLIER_THINKING if is_openai else ())
        if client is None:
            key = key or key_for(self.key_variable, url)
            headers = {"authorization": f"Bearer {key or 'no-key'}", **_headers_of_environment()}
            client = Client(url or _OPENAI_URL, headers, key)
        self.client = client

        # OpenAI hides its thinking, so there is none to cut.
        cut = () if is_openai else (Control.CUT,)
        controls: tuple[Control, ...]
        if budget_field:
            # A user who names the field wants it used.
            self.budget_fields = (budget_field,)
            controls = (Control.BUDGET, *cut, Control.EFFORT)
        elif self.budget_fields:
            controls = (*cut, Control.BUDGET, Control.EFFORT)
        else:
            controls = (*cut, Control.EFFORT)
        self.capabilities = Capabilities(
            controls=controls,
            is_hosted=is_openai,
            prefills=SERVER_PREFILLS,
            # Several of the providers behind it go on after a hang-up.
            ignores_hang_up="//openrouter.ai" in client.base_url,
        )

    def stream(self, call: Call) -> Events:
        if call.is_raw:
            return with_tool_calls(self._events(call), call.request)
        sequences = self._stops_to_enforce(call)
        if sequences:
            return until_stop_sequence(self._events(call), sequences)
        return self._events(call)

    async def render(self, call: Call) -> str | None:
        body = self.preview(call)
        chat = {name: body[name] for name in _SHAPES_THE_PROMPT if name in body}
        with self._as_model_errors():
            prompt = await rendered_by_server(self.client, chat)
        if prompt is not None and call.is_raw:
            return raw_prompt(prompt, call)
        return prompt

    async def aclose(self) -> None:
        await self.client.aclose()

    def preview(self, call: Call) -> Json:
        """The JSON of a call as a chat. For a raw completion, that is what gets rendered."""
        return self._body(self._acceptable(call, self._refusals.known))

    def _acceptable(self, call: Call, refused: Settings) -> Call:
        """A call with an effort and a history that this server takes."""
        budget = call.budget
        has_no_field_for_zero = budget.is_off and not self.budget_fields and call.may_think
        if budget.label is not None or has_no_field_for_zero:
            budget = Budget(label=nearest_effort(budget, refused))
        request = call.request
        if refused:
            messages = [_acceptable_message(each, refused) for each in request.messages]
            if self.capabilities.is_hosted:
                messages = _with_portable_ids(messages)
            request = replace(request, messages=messages)
        return replace(call, request=request, budget=budget)

    def _body(self, call: Call) -> Json:
        request = call.request
        body = {
            **request.extra,
            **request.answer_fields,
            "model": self.name,
            "messages": self._quirks.messages_of(request),
            "stream": True,
            **self._quirks.fields_of(call),
        }
        if request.temperature is not None:
            body["temperature"] = request.temperature

        if self._stops_to_enforce(call):
            del body["stop"]

        if call.prefill is Prefill.SWITCH or self._quirks.holds_grammar_back(call):
            body["chat_template_kwargs"] = body.get("chat_template_kwargs", {}) | THINKING_OFF
        prefilled = prefilled_message(call, THINKING_FIELDS)
        if prefilled is not None:
            body["messages"].append(prefilled)
            body["continue_final_message"] = True
            body["add_generation_prompt"] = False
        elif call.budget.tokens is not None:
            for path in self.budget_fields:
                _set_nested(body, path, call.budget.tokens)
        elif call.budget.label is not None:
            body["reasoning_effort"] = call.budget.label
        return body

    def _stops_to_enforce(self, call: Call) -> list[str]:
        """The stop sequences to apply here, since the server would also apply them to thinking."""
        if call.may_think and not self.capabilities.is_hosted:
            return call.request.stop_sequences
        return []

    async def _events(self, call: Call) -> Events:
        with self._as_model_errors():
            if self._quirks.must_try_late_system(call.request):
                self._quirks.saw_late_system(await self.render(Call(LATE_SYSTEM_TRIAL)))
            body, response = await self._refusals.send(partial(self._acceptable, call), self._open)
            is_prefilled = "continue_final_message" in body
            reader = ChunkReader(
                prefill=body["messages"][-1]["content"] if is_prefilled else "",
                stoppable="reasoning_control" in body,
                is_brief=call.is_brief,
                may_hang_up=bool(self._stops_to_enforce(call)),
                passes_logprobs="logprobs" in call.request.extra,
                needs_finish_reason=self.always_gives_finish_reason,
            )
            async with response, aclosing(self.client.events(response)) as batches:
                async for chunks in batches:
                    for chunk in chunks:
                        self._quirks.saw_chunk(chunk)
                        for event in reader.read(chunk):
                            yield event
            for event in reader.end():
                yield event

    async def _open(self, call: Call) -> tuple[Json, ClientResponse]:
        """Post a call; and again without any optional field that the server says it refuses."""
        while True:
            body = await self._raw_body(call) if call.is_raw else self._body(call)
            url = self.client.url_of(_RAW if call.is_raw else _CHAT)
            try:
                return body, await self.client.open(url, body, call.request.headers)
            except Refused as refused:
                if not self._is_worth_retrying(refused, call, body):
                    raise refused.error from None

    def _is_worth_retrying(self, refused: Refused, call: Call, body: Json) -> bool:
        if refused.status in (400, 422):
            return self._quirks.learn_from(refused.text, call, body)
        # This is how llama.cpp reports a template's error.
        return refused.status >= 500 and self._quirks.learn_from_template(refused.text, body)

    async def _raw_body(self, call: Call) -> Json:
        """The body for /completions: the rendered prompt, without the chat-only fields."""
        prompt = await self.render(call)
        if prompt is None:
            raise ModelError("The server no longer shows the prompts that it renders.", 502)
        chat = self.preview(call)
        body = {name: value for name, value in chat.items() if name not in _ONLY_FOR_CHAT}
        body.setdefault("max_tokens", self._quirks.no_cap)  # left out, it would be 16
        if body.get("logprobs") is True:
            body["logprobs"] = 1  # here it is the number of likeliest tokens to list
        # The template has already written any BOS token.
        return body | {"prompt": prompt, "add_special_tokens": False}

    @contextmanager
    def _as_model_errors(self) -> Iterator[None]:
        try:
            with self.client.as_model_errors():
                yield
        except (ValueError, TypeError, AttributeError, LookupError) as error:
            message = f"The reply is not a Chat Completions stream: {error!r}"
            raise ModelError(message, 502, quotes_server=True) from None


class Vllm(OpenAIChat):
    """vLLM's server."""

    default_url = "http://127.0.0.1:8000/v1"
    key_variable = "VLLM_API_KEY"
    budget_fields = ("thinking_token_budget",)
    always_gives_finish_reason = True


class LlamaCpp(OpenAIChat):
    """llama.cpp's server, which counts every chunk, and can end the thinking on request."""

    default_url = "http://127.0.0.1:8080/v1"
    key_variable = "LLAMACPP_API_KEY"
    # Older builds read only the second name.
    budget_fields = ("reasoning_budget_tokens", "thinking_budget_tokens")
    always_gives_finish_reason = True

    _has_control_route = True

    async def stop_thinking(self, handle: str) -> bool:
        body = {"id": handle, "action": "reasoning_end", "model": self.name}
        try:
            with self._as_model_errors():
                reply = await self.client.post(f"{self.client.base_url}{_CHAT}/control", body)
        except ModelError as error:
            if error.status == 404:
                self._has_control_route = False  # an older build, which is not asked again
            return False
        return isinstance(reply, dict) and reply.get("success") is True

    def _body(self, call: Call) -> Json:
        body = super()._body(call)
        body["timings_per_token"] = True
        if call.budget.is_off and call.may_think:
            for path in self.budget_fields:  # a template may ignore the effort `none`
                _set_nested(body, path, 0)
        if call.stoppable and self._has_control_route:
            body["reasoning_control"] = True
        if "continue_final_message" not in body:
            return body
        if call.prefill in (Prefill.FIELD, Prefill.SWITCH):
            # With no answer prefix, it would otherwise go on with the thought.
            body["continue_final_message"] = "content"
        elif "tools" not in body:
            # The server repeats the prefill. Unparsed, it comes back as sent and can be removed.
            body["reasoning_format"] = "none"
        return body

    async def _raw_body(self, call: Call) -> Json:
        """The body for /completions, with any response format as llama.cpp's `json_schema`."""
        body = await super()._raw_body(call)
        if call.request.is_structured and "response_format" in body:
            # Its completions take a schema under another name; an empty one is any JSON.
            wrapper = body.pop("response_format").get("json_schema", {})
            body["json_schema"] = wrapper.get("schema", {})
        return body


def _acceptable_message(message: Json, refused: Settings) -> Json:
    """A message with the fields for earlier thinking that a server wants, and no others."""
    unwanted = refused & {*_EARLIER_THINKING}
    message = {name: value for name, value in message.items() if name not in unwanted}
    if _CALL_WITHOUT_THINKING in refused and message.get("tool_calls"):
        message["reasoning_content"] = message.get("reasoning_content") or " "
    return message


def _with_portable_ids(messages: list[Json]) -> list[Json]:
    """Copies of messages, changed in place to have call ids that OpenAI takes."""
    ids = CallIds(_LONGEST_CALL_ID)
    with malformed_as_error("Chat Completions"):
        for message in messages:
            if calls := message.get("tool_calls"):
                message["tool_calls"] = [one | {"id": ids.of_call(one.get("id"))} for one in calls]
            if message.get("role") == "tool":
                message["tool_call_id"] = ids.of_result(message.get("tool_call_id"))
    return messages


def _set_nested(body: Json, path: str, value: int) -> None:
    """Set the field at a dotted path. Objects on the way are copied: they may be the caller's."""
    name, _, rest = path.partition(".")
    if rest:
        body[name] = dict(body.get(name) or {})
        _set_nested(body[name], rest, value)
    else:
        body[name] = value


def _headers_of_environment() -> dict[str, str]:
    """The headers that OpenAI's SDK would take from the environment, with names in lower case."""
    headers = {
        header: os.environ[variable]
        for header, variable in _OPENAI_HEADERS.items()
        if variable in os.environ
    }
    for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines():
        name, colon, value = line.partition(":")
        if colon:
            headers[name.strip().lower()] = value.strip()
    return headers
