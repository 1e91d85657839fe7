"""Servers that speak Chat Completions, through the OpenAI SDK."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx2
import openai

from thinkclock.core.requests import Json
from thinkclock.models.chat_chunks import ChunkReader
from thinkclock.models.chat_quirks import LATE_SYSTEM_TRIAL, Quirks
from thinkclock.models.chat_rendering import rendered_by_server
from thinkclock.models.errors import ModelError, from_sdk_error
from thinkclock.models.keys import OPENAI_KEY, key_for
from thinkclock.models.prefills import THINKING_OFF, prefilled_message, raw_prompt
from thinkclock.models.protocol import TIMEOUT_S, Call, Control, Events, Model, Prefill
from thinkclock.models.stop_sequences import stop_sequences, until_stop_sequence
from thinkclock.models.written_calls import with_tool_calls

_CHAT = "/chat/completions"
_RAW = "/completions"
_THOUGHT_FIELDS = ("reasoning", "reasoning_content")
"""vLLM reads the first, and llama.cpp and SGLang the second."""
_SHAPES_THE_PROMPT = (
    *("model", "messages", "tools", "chat_template_kwargs"),
    *("continue_final_message", "add_generation_prompt"),
)
_ONLY_FOR_CHAT = (*_SHAPES_THE_PROMPT[1:], "tool_choice", "parallel_tool_calls")


class OpenAIChat(Model):
    """OpenAI itself, or any server that copies its API.

    Args:
        name: The server's name for the model.
        base_url: The server's address, if not the provider's usual one.
        budget_field: Where this server takes a number of thinking tokens, as a dotted path such
            as `reasoning.max_tokens`.
        key: The server's key, if not the one in the provider's usual variable.
    """

    default_url: str | None = None
    key_variable = OPENAI_KEY
    budget_fields: tuple[str, ...] = ()
    always_gives_finish_reason = False
    prefills = (Prefill.FIELD, Prefill.CONTENT, Prefill.SPACED, Prefill.RAW)

    def __init__(
        self,
        name: str,
        base_url: str | None,
        budget_field: str | None = None,
        key: str | None = None,
    ) -> None:
        self.name = name
        url = base_url or self.default_url or os.environ.get("OPENAI_BASE_URL")
        is_openai = url is None or "//api.openai.com" in url
        self.is_hosted = is_openai
        self._quirks = Quirks(is_openai=is_openai)
        self._key = key or key_for(self.key_variable, url)
        self._client = openai.AsyncOpenAI(
            base_url=url, api_key=self._key or "no-key", max_retries=0, timeout=TIMEOUT_S
        )

        # OpenAI hides its thinking, so there is none to cut.
        cut = () if is_openai else (Control.CUT,)
        if budget_field:
            # A user who names the field wants it used.
            self.budget_fields = (budget_field,)
            self.controls = (Control.BUDGET, *cut, Control.EFFORT)
        elif self.budget_fields:
            self.controls = (*cut, Control.BUDGET, Control.EFFORT)
        else:
            self.controls = (*cut, Control.EFFORT)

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
            prompt = await rendered_by_server(self._client, chat)
        if prompt is not None and call.is_raw:
            return raw_prompt(prompt, call)
        return prompt

    async def aclose(self) -> None:
        await self._client.close()

    def preview(self, call: Call) -> Json:
        """The JSON of a call as a chat. For a raw completion, that is what gets rendered."""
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
        prefilled = prefilled_message(call, _THOUGHT_FIELDS)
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
        """The stop sequences that the server is not sent, lest they end its thinking."""
        return stop_sequences(call.request) if call.may_think and not self.is_hosted else []

    async def _events(self, call: Call) -> Events:
        with self._as_model_errors():
            if self._quirks.must_try_late_system(call.request):
                self._quirks.saw_late_system(await self.render(Call(LATE_SYSTEM_TRIAL)))
            body, response = await self._open(call)
            is_prefilled = "continue_final_message" in body
            reader = ChunkReader(
                prefill=body["messages"][-1]["content"] if is_prefilled else "",
                stoppable="reasoning_control" in body,
                is_brief=call.is_brief,
                may_hang_up=bool(self._stops_to_enforce(call)),
                passes_logprobs="logprobs" in call.request.extra,
                needs_finish_reason=self.always_gives_finish_reason,
            )
            async with response as chunks:
                async for chunk in chunks:
                    self._quirks.saw_chunk(chunk)
                    for event in reader.read(chunk):
                        yield event
            for event in reader.end():
                yield event

    async def _open(self, call: Call) -> tuple[Json, Any]:
        """Post a call; and again without any optional field that the server says it refuses."""
        while True:
            body = await self._raw_body(call) if call.is_raw else self.preview(call)
            try:
                # The SDK's untyped route keeps fields that it does not know, and costs far less.
                return body, await self._client.post(
                    _RAW if call.is_raw else _CHAT,
                    body=body,
                    cast_to=object,
                    options={"headers": call.request.headers},
                    stream=True,
                    stream_cls=openai.AsyncStream[object],
                )
            except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
                if not self._quirks.learn_from(str(error), body):
                    raise
            except openai.InternalServerError as error:  # how llama.cpp reports a template's error
                if not self._quirks.learn_from_template(str(error), body):
                    raise

    async def _raw_body(self, call: Call) -> Json:
        prompt = await self.render(call)
        if prompt is None:
            raise ModelError("The server no longer shows the prompts that it renders.", 502)
        chat = self.preview(call)
        body = {name: value for name, value in chat.items() if name not in _ONLY_FOR_CHAT}
        body.setdefault("max_tokens", self._quirks.no_cap)  # left out, it would be 16
        if body.get("logprobs") is True:
            body["logprobs"] = 1  # here it is the number of likeliest tokens to list
        # The template has written any token that starts a text.
        return body | {"prompt": prompt, "add_special_tokens": False}

    @contextmanager
    def _as_model_errors(self) -> Iterator[None]:
        try:
            yield
        except (openai.APIError, httpx2.HTTPError) as error:
            raise from_sdk_error(error, self._key, getattr(error, "status_code", None)) from None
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
            reply = await self._client.post(f"{_CHAT}/control", body=body, cast_to=object)
        except openai.NotFoundError:
            self._has_control_route = False  # an older build, which is not asked again
            return False
        except openai.APIError:
            return False
        return isinstance(reply, dict) and reply.get("success") is True

    def preview(self, call: Call) -> Json:
        body = super().preview(call)
        body["timings_per_token"] = True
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
        body = await super()._raw_body(call)
        if call.request.is_structured and "response_format" in body:
            # Its completions take a schema under another name; an empty one is any JSON.
            wrapper = body.pop("response_format").get("json_schema", {})
            body["json_schema"] = wrapper.get("schema", {})
        return body


def _set_nested(body: Json, path: str, value: int) -> None:
    """Set the field at a dotted path. Objects on the way are copied: they may be the caller's."""
    name, _, rest = path.partition(".")
    if rest:
        body[name] = dict(body.get(name) or {})
        _set_nested(body[name], rest, value)
    else:
        body[name] = value
