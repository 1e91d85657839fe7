"""What a caller sends to a model: a request, its messages and their pictures."""

import json
from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, TypeAlias

Json: TypeAlias = dict[str, Any]
"""A JSON object whose layout belongs to another program."""

Message: TypeAlias = dict[str, Any]
"""A chat message, as Chat Completions writes it."""

MEGABYTE = 1_000_000

MAX_DEPTH = 100


@dataclass(frozen=True)
class Request:
    """What a caller sends, in the terms of Chat Completions. It says nothing of thinking.

    Attributes:
        messages: The conversation so far.
        tools: The functions that the model may call.
        tool_choice: Whether it has to call one, or which.
        response_format: The JSON that the answer has to be.
        max_tokens: A cap on all output, thinking included.
        temperature: The sampling temperature, if not the model's own.
        seed: The sampling seed.
        extra: Any other fields, which go to the server as they are.
        headers: HTTP headers to send with each call, such as `traceparent`. They are never stored.
    """

    messages: Sequence[Message]
    tools: Sequence[Json] | None = None
    tool_choice: str | Json | None = None
    response_format: Json | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    seed: int | None = None
    extra: Mapping[str, Any] = field(default_factory=dict)
    headers: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def of_prompt(cls, prompt: str, earlier: Sequence[Message] = ()) -> "Request":
        """A user's one message, after any earlier ones such as worked examples."""
        return cls([*earlier, {"role": "user", "content": prompt}])

    @classmethod
    def of_fields(cls, messages: Sequence[Message], fields: Mapping[str, Any]) -> "Request":
        """A request from the fields of a Chat Completions body. Unknown ones become `extra`."""
        extra = dict(fields)
        return cls(
            messages,
            tools=extra.pop("tools", None),
            tool_choice=extra.pop("tool_choice", None),
            response_format=extra.pop("response_format", None),
            max_tokens=extra.pop("max_tokens", None),
            temperature=extra.pop("temperature", None),
            seed=extra.pop("seed", None),
            extra=extra,
        )

    @property
    def answer_fields(self) -> Json:
        """Those of `tools`, `tool_choice` and `response_format` that are set."""
        fields = {
            "tools": self.tools,
            "tool_choice": self.tool_choice,
            "response_format": self.response_format,
        }
        return {name: value for name, value in fields.items() if value is not None}

    @property
    def is_structured(self) -> bool:
        """Whether the answer may be a tool call or has to be JSON, so that no words may open it."""
        return bool(self.tools) or self.is_constrained

    @property
    def is_constrained(self) -> bool:
        """Whether the server has to hold the answer to a grammar: JSON, or a required call."""
        wants_json = self.response_format not in (None, {"type": "text"})
        requires_call = bool(self.tools) and self.tool_choice not in (None, "auto", "none")
        return wants_json or requires_call

    @property
    def is_plain_text(self) -> bool:
        """Whether it is messages of text and nothing else, which any model takes."""
        if self.answer_fields:
            return False
        return all(
            isinstance(message.get("content"), str)
            and message["role"] != "tool"
            and not message.get("tool_calls")
            for message in self.messages
        )

    def with_system(self, text: str) -> "Request":
        """The request with a system text put first.

        It joins any system message that is there, since many chat templates allow only one.
        """
        first, *rest = self.messages
        if first["role"] not in ("system", "developer"):
            return replace(self, messages=[{"role": "system", "content": text}, *self.messages])
        joined = first | {"content": f"{text}\n\n{text_of(first)}"}
        return replace(self, messages=[joined, *rest])

    @property
    def prompt(self) -> str:
        """The text of the user's last message."""
        for message in reversed(self.messages):
            if message["role"] == "user":
                return text_of(message)
        return ""


def text_of(message: Message) -> str:
    """The text in a message, whether its content is a string or a list of parts.

    >>> text_of({"content": [{"type": "text", "text": "Hi"}, {"type": "image_url"}]})
    'Hi'
    """
    return "".join(part.get("text", "") for part in parts_of(message))


def parts_of(message: Message) -> list[Json]:
    """A message's content as a list of parts, each with a `type`, however it is written."""
    content = message.get("content")
    if not content:
        return []
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return list(content)


@dataclass(frozen=True)
class Picture:
    """A picture as Chat Completions gives it: a web address, or a `data:` URL that holds it.

    >>> picture = Picture("data:image/png;base64,AAAA")
    >>> picture.media_type, picture.base64, picture.size_bytes
    ('image/png', 'AAAA', 3)
    """

    url: str

    @classmethod
    def of_part(cls, part: Json) -> "Picture":
        """The picture in a part of type `image_url`."""
        return cls(part["image_url"]["url"])

    @classmethod
    def of_png(cls, png: bytes) -> "Picture":
        """The picture that holds the bytes of a PNG file."""
        return cls(f"data:image/png;base64,{b64encode(png).decode()}")

    def as_part(self) -> Json:
        """The picture as a part of a message."""
        return {"type": "image_url", "image_url": {"url": self.url}}

    @property
    def is_inline(self) -> bool:
        """Whether the URL holds the picture itself. Only then do the properties below apply."""
        return self.url.startswith("data:")

    @property
    def media_type(self) -> str:
        """Such as `image/png`."""
        return self.url[len("data:") : self.url.find(";")]

    @property
    def base64(self) -> str:
        """Its bytes, still encoded."""
        return self.url.partition(";base64,")[2]

    @property
    def size_bytes(self) -> int:
        """Its size once decoded, at three bytes for every four characters."""
        return len(self.base64.rstrip("=")) * 3 // 4


def parse_strictly(text: str | bytes) -> Any:
    """The value of a JSON text. Raises ValueError if it is not JSON, or nests past MAX_DEPTH."""
    too_deep = ValueError(f"it is nested past {MAX_DEPTH} levels")
    try:
        value = json.loads(text, parse_constant=_refuse_nan)
    except RecursionError:
        raise too_deep from None
    if _is_too_deep(value):
        raise too_deep
    # Half a surrogate pair parses, and so does 1e999, but neither could be sent on to a server.
    json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    return value


def _refuse_nan(word: str) -> NoReturn:
    """Python reads NaN and Infinity, which JSON does not have."""
    raise ValueError(f"{word} is not JSON")


def _is_too_deep(value: Any) -> bool:
    """Whether objects and lists nest past the limit. It goes level by level, with no recursion."""
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [each for each in level if isinstance(each, dict | list)]
        if not containers:
            return False
        level = []
        for container in containers:
            level += container.values() if isinstance(container, dict) else container
    return True
