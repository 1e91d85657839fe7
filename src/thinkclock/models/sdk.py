"""What the SDK adapters share: their errors as ModelError, with no key in the message."""

import re
from collections.abc import Mapping
from typing import Any

from thinkclock.core.tasks import Message
from thinkclock.models.protocol import ModelError, Request

TIMEOUT_S = 600


def model_error(error: BaseException, key: str | None, status: int | None = None) -> ModelError:
    headers = getattr(getattr(error, "response", None), "headers", None) or {}
    wait_s = None
    for name, unit_s in (("retry-after", 1.0), ("retry-after-ms", 0.001)):
        if re.fullmatch(r"\d+(\.\d+)?", value := headers.get(name, "")):
            wait_s = float(value) * unit_s
    message = str(error) or type(error).__name__
    # Servers quote a rejected key in their errors, which are then saved and shown.
    return ModelError((message.replace(key, "[key]") if key else message)[:500], status, wait_s)


def plain_chat(request: Request, allowed: set[str]) -> tuple[str, list[Message]]:
    """The system text and the turns, for a model that takes text and no other fields."""
    if unknown := sorted(request.extra.keys() - allowed - {"user", "metadata", "store"}):
        raise ModelError(
            f"This provider cannot pass on {', '.join(unknown)}; remove them, or use a Chat "
            "Completions server as openai:NAME with --base-url.",
            400,
        )
    turns = [{"role": turn["role"], "content": _text(turn)} for turn in request.messages]
    system = [turn for turn in turns if turn["role"] in ("system", "developer")]
    return "\n\n".join(turn["content"] for turn in system), [t for t in turns if t not in system]


def stops(request: Request) -> list[str]:
    stop = request.extra.get("stop") or []
    return [stop] if isinstance(stop, str) else list(stop)


def _text(message: Mapping[str, Any]) -> str:
    content = message.get("content")
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str) or message["role"] == "tool":
        raise ModelError("This provider takes text messages only.", 400)
    return content
