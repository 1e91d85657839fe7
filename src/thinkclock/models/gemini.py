"""Google's Gemini API, through its SDK."""

import os
from contextlib import AsyncExitStack
from contextvars import ContextVar
from typing import Any

import httpx
from google import genai
from google.genai import errors, types

from thinkclock.core.budgets import NO_THINKING, UNLIMITED
from thinkclock.models.protocol import (
    Answer,
    Control,
    Events,
    Model,
    ModelError,
    Request,
    Thinking,
    Usage,
)
from thinkclock.models.sdk import TIMEOUT_S, model_error, plain_chat, stops

_RESPONSES: ContextVar[AsyncExitStack] = ContextVar("responses")


async def _close_with_stream(response: httpx.Response) -> None:
    """Closing the SDK's own stream leaves its connection open, and the model thinking."""
    _RESPONSES.get().push_async_callback(response.aclose)


class Gemini(Model):
    controls = (Control.BUDGET, Control.EFFORT)

    def __init__(self, name: str, base_url: str | None) -> None:
        self.name = name
        self._key = os.environ.get("GOOGLE_API_KEY") or os.environ.get("GEMINI_API_KEY")
        # Left to itself the SDK uses aiohttp where that is installed, with other errors.
        self._http = httpx.AsyncClient(event_hooks={"response": [_close_with_stream]})
        options = types.HttpOptions(
            base_url=base_url, timeout=TIMEOUT_S * 1000, httpx_async_client=self._http
        )
        self._client = genai.Client(api_key=self._key or "no-key", http_options=options)

    async def stream(self, request: Request) -> Events:
        if not self._key:
            raise ModelError("GEMINI_API_KEY is not set.", 401)
        system, turns = plain_chat(request, {"stop", "top_p"})
        contents: list[Any] = [
            {
                "role": "user" if turn["role"] == "user" else "model",
                "parts": [{"text": turn["content"]}],
            }
            for turn in turns
        ]
        counts, finish = types.GenerateContentResponseUsageMetadata(), None
        try:
            async with AsyncExitStack() as responses:
                _RESPONSES.set(responses)
                async for chunk in await self._client.aio.models.generate_content_stream(
                    model=self.name, contents=contents, config=_config(request, system)
                ):
                    counts = chunk.usage_metadata or counts
                    for candidate in chunk.candidates or ():
                        finish = candidate.finish_reason or finish
                    for part in chunk.parts or ():
                        if part.text:
                            yield Thinking(part.text) if part.thought else Answer(part.text)
        except (errors.APIError, errors.UnknownApiResponseError, httpx.HTTPError) as error:
            raise model_error(error, self._key, getattr(error, "code", None)) from None
        if finish is None:
            raise ModelError(
                "The stream ended before the reply did, or the prompt was blocked.", 502
            )
        # Gemini counts thinking outside the answer's tokens.
        thinking, answer = counts.thoughts_token_count, counts.candidates_token_count
        output = None if thinking is None and answer is None else (thinking or 0) + (answer or 0)
        ended = "length" if finish is types.FinishReason.MAX_TOKENS else "stop"
        yield Usage(counts.prompt_token_count, output, thinking, ended)

    async def aclose(self) -> None:
        await self._http.aclose()


def _config(request: Request, system: str) -> types.GenerateContentConfig:
    budget, thinking = request.budget, types.ThinkingConfig(include_thoughts=True)
    if budget in NO_THINKING:
        thinking.thinking_budget = 0
    elif isinstance(budget, str) and budget != UNLIMITED:
        thinking.thinking_level = types.ThinkingLevel(budget.upper())
    else:
        thinking.thinking_budget = budget if isinstance(budget, int) else -1
    return types.GenerateContentConfig(
        system_instruction=system or None,
        thinking_config=thinking,
        max_output_tokens=request.max_tokens,
        temperature=request.temperature,
        seed=request.seed,
        top_p=request.extra.get("top_p"),
        stop_sequences=stops(request) or None,
        automatic_function_calling=types.AutomaticFunctionCallingConfig(disable=True),
    )
