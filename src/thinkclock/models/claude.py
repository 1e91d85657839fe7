"""Anthropic's Messages API, through its SDK."""

from typing import Any

import anthropic
import httpx2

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

_ROOM_TOKENS = 8192


class Anthropic(Model):
    """The API takes no seed and no temperature, so neither is sent."""

    controls = (Control.BUDGET, Control.EFFORT)
    least_budget = 1024

    def __init__(self, name: str, base_url: str | None) -> None:
        self.name = name
        self._client = anthropic.AsyncAnthropic(base_url=base_url, max_retries=0, timeout=TIMEOUT_S)

    async def stream(self, request: Request) -> Events:
        if not (key := self._client.api_key or self._client.auth_token):
            raise ModelError("ANTHROPIC_API_KEY is not set.", 401)
        prompt_tokens, usage = None, None
        try:
            async with await self._client.messages.create(**self._body(request)) as stream:
                async for event in stream:
                    if event.type == "message_start":
                        prompt_tokens = event.message.usage.input_tokens
                    elif event.type == "content_block_delta":
                        if event.delta.type == "thinking_delta" and event.delta.thinking:
                            yield Thinking(event.delta.thinking)
                        elif event.delta.type == "text_delta" and event.delta.text:
                            yield Answer(event.delta.text)
                    elif event.type == "message_delta":
                        details = event.usage.output_tokens_details
                        usage = Usage(
                            prompt_tokens,
                            event.usage.output_tokens,
                            details.thinking_tokens if details else None,
                            "length" if event.delta.stop_reason == "max_tokens" else "stop",
                        )
        except (anthropic.APIError, httpx2.HTTPError) as error:
            # An error event inside a stream carries the stream's own status of 200.
            status = getattr(error, "status_code", None)
            raise model_error(error, key, 502 if status == 200 else status) from None
        if usage is None:
            raise ModelError("The stream ended before the reply did.", 502)
        yield usage

    async def aclose(self) -> None:
        await self._client.close()

    def _body(self, request: Request) -> dict[str, Any]:
        system, turns = plain_chat(request, {"stop"})
        budget = request.budget
        body: dict[str, Any] = {
            "model": self.name,
            "messages": turns,
            "max_tokens": request.max_tokens
            or (budget if isinstance(budget, int) else 0) + _ROOM_TOKENS,
            "stream": True,
            "system": system or anthropic.omit,
            "stop_sequences": stops(request) or anthropic.omit,
            "thinking": {"type": "adaptive"},
        }
        if budget in NO_THINKING:
            body["thinking"] = {"type": "disabled"}
        elif isinstance(budget, int):
            body["thinking"] = {"type": "enabled", "budget_tokens": budget}
        elif budget not in (None, UNLIMITED):
            body["output_config"] = {"effort": budget}
        return body
