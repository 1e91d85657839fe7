"""Chat Completions as it is written: requests in, and replies, chunks and errors out."""

import json
import time
import uuid
from dataclasses import dataclass, field
from typing import Any

from thinkclock.govern.turn import GovernedReply
from thinkclock.models.protocol import Answer, Request, Thinking

Json = dict[str, Any]

MAX_DEPTH = 100
_ACCOUNT = ("budget", "forced", "fallback", "late", "time_left_s", "calls", "usage_estimated")


class Refusal(Exception):
    """A reply in OpenAI's shape for errors."""

    def __init__(self, status: int, code: str, message: str, *, retry: bool = False) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": None, "code": code}}
        # Left to itself, an OpenAI client would spend its deadline three times.
        self.headers = {} if retry else {"x-should-retry": "false"}


@dataclass(frozen=True)
class Asked:
    request: Request
    stream: bool
    include_usage: bool


def read_request(content: bytes) -> Asked:
    """The fields that the governor sets are taken out. All others pass through."""
    try:
        body = json.loads(content, parse_constant=int)
        json.dumps(body, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        body = None
    if not isinstance(body, dict) or _too_deep(body):
        raise _bad(f"The body must be a JSON object in UTF-8, at most {MAX_DEPTH} levels deep.")

    def take(name: str, *kinds: type) -> Any:
        if (value := body.pop(name, None)) is not None and type(value) not in kinds:
            raise _bad(f'"{name}" must be of type {kinds[0].__name__}.')
        return value

    messages = take("messages", list)
    if not messages or not all(isinstance(each, dict) and "role" in each for each in messages):
        raise _bad('"messages" must be a list of one or more messages, each with a role.')
    limits = [take(name, int) for name in ("max_tokens", "max_completion_tokens")]
    if (
        most := min((limit for limit in limits if limit is not None), default=None)
    ) is not None and most < 1:
        raise _bad('"max_tokens" must be 1 or more.')
    if take("n", int) not in (None, 1):
        raise _bad('"n" must be 1: each reply is held to its own deadline.')
    take("model", str)
    stream, options = take("stream", bool), take("stream_options", dict) or {}
    temperature, seed = take("temperature", float, int), take("seed", int)
    request = Request(messages, max_tokens=most, temperature=temperature, seed=seed, extra=body)
    return Asked(request, bool(stream), bool(options.get("include_usage")))


@dataclass
class Writer:
    """Writes one reply, in chunks or whole."""

    model: str
    _id: str = field(default_factory=lambda: f"chatcmpl-{uuid.uuid4().hex}")
    _created: int = field(default_factory=lambda: int(time.time()))
    _opening: Json = field(default_factory=lambda: {"role": "assistant"})
    _fields: Json = field(default_factory=dict)

    def chunk(self, event: Thinking | Answer) -> bytes:
        delta, self._opening = self._opening, {}
        if isinstance(event, Thinking):
            delta["reasoning_content"] = event.text
        else:
            delta |= {"content": event.text} if event.text else event.fields or {}
        return sse(self._reply("chat.completion.chunk", "delta", delta, None))

    def last_chunks(self, reply: GovernedReply, include_usage: bool) -> bytes:
        end = self._reply("chat.completion.chunk", "delta", self._opening, reply.finish)
        chunks = [end, end | {"choices": [], "usage": _usage(reply)}][: 1 + include_usage]
        return b"".join(sse(each | _account(reply)) for each in chunks) + b"data: [DONE]\n\n"

    def gather(self, event: Thinking | Answer) -> None:
        if isinstance(event, Answer) and event.fields:
            _merge(self._fields, dict(event.fields))

    def whole(self, reply: GovernedReply) -> Json:
        for call in self._fields.get("tool_calls", ()):
            call.pop("index", None)
        content = reply.answer or (None if self._fields else "")
        message = {"role": "assistant", "content": content, **self._fields}
        if reply.thinking:
            message["reasoning_content"] = reply.thinking
        body = self._reply("chat.completion", "message", message, reply.finish)
        return body | {"usage": _usage(reply)} | _account(reply)

    def _reply(self, kind: str, part: str, content: Json, finish: str | None) -> Json:
        logprobs = content.pop("logprobs", None)
        choice = {"index": 0, part: content, "logprobs": logprobs, "finish_reason": finish}
        head = {"id": self._id, "object": kind, "created": self._created, "model": self.model}
        return head | {"choices": [choice]}


def sse(body: Json) -> bytes:
    return f"data: {json.dumps(body, separators=(',', ':'))}\n\n".encode()


def _account(reply: GovernedReply) -> Json:
    return {"thinkclock": {name: getattr(reply, name) for name in _ACCOUNT}}


def _usage(reply: GovernedReply) -> Json:
    prompt = reply.prompt_tokens
    return {
        "prompt_tokens": prompt,
        "completion_tokens": reply.output_tokens,
        "total_tokens": None if prompt is None else prompt + reply.output_tokens,
        "completion_tokens_details": {"reasoning_tokens": reply.thinking_tokens},
    }


def _merge(whole: Json, delta: Json) -> None:
    """Text is appended, and list items that have an index join the item with that index."""
    for name, value in delta.items():
        known = whole.get(name)
        if isinstance(value, dict):
            _merge(whole.setdefault(name, {}), value)
        elif isinstance(value, list):
            items = whole.setdefault(name, [])
            for item in value:
                index = item.get("index") if isinstance(item, dict) else None
                if same := [each for each in items if index is not None and each["index"] == index]:
                    _merge(same[0], item)
                else:
                    items.append(item)
        elif isinstance(value, str) and isinstance(known, str) and name not in ("id", "type"):
            whole[name] = known + value
        elif value is not None and not known:
            whole[name] = value


def _too_deep(body: Json) -> bool:
    level: list[Any] = [body]
    for _ in range(MAX_DEPTH):
        members = (each.values() if isinstance(each, dict) else each for each in level)
        if not (
            level := [item for each in members for item in each if isinstance(item, dict | list)]
        ):
            return False
    return True


def _bad(message: str) -> Refusal:
    return Refusal(400, "invalid_request", message)
