"""What a caller sends to a model: a request, its messages and their pictures."""

import json
from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from typing import Any, NoReturn, TypeAlias

from thinkclock.core.errors import InputError, quoted

Json: TypeAlias = dict[str, Any]
"""A JSON object whose layout belongs to another program."""


UNREADABLE_CALLS = (
    'has "tool_calls" that cannot be read; write a list of {"id": ..., "type": "function", '
    '"function": {"name": ..., "arguments": ...}}'
)
_MOST_SEQUENCES = 256
_LONGEST_SEQUENCE = 256
"""Stop sequences are limited since every chunk is searched for them, on the shared event loop."""
MEGABYTE = 1_000_000
CHARACTERS_A_TOKEN = 4
"""A rough figure, for a prompt that its server has not counted."""

MAX_DEPTH = 100
CACHE_MARK = "cache_control"
LOGPROB_FIELDS = frozenset({"logprobs", "top_logprobs"})
"""The fields with which a caller asks for the tokens' probabilities."""


@dataclass(frozen=True)
class Picture:
    """A picture as Chat Completions gives it: a web address, or a `data:` URL that holds it.

    >>> picture = Picture("data:image/png;base64,AAAA")
    >>> picture.media_type, picture.base64, picture.size_bytes
    ('image/png', 'AAAA', 3)
    """

    url: str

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
        """The picture's media type, such as `image/png`."""
        return self.url[len("data:") : self.url.find(";")]

    @property
    def base64(self) -> str:
        """Its bytes, still encoded."""
        return self.url.partition(";base64,")[2]

    @property
    def size_bytes(self) -> int:
        """Its size once decoded, at three bytes for every four characters."""
        return len(self.base64.rstrip("=")) * 3 // 4


@dataclass(frozen=True)
class ToolCall:
    """A model's call of one of the request's tools.

    Attributes:
        name: The function.
        arguments: Its arguments, as the JSON text that the model wrote. It may not be valid.
        id: What the message with the tool's result has to quote, if the server gave one.
    """

    name: str
    arguments: str
    id: str | None = None


def calls_text(calls: Sequence[ToolCall]) -> str:
    """Tool calls as a person reads them, one to a line."""
    return "\n".join(f"{call.name}({call.arguments})" for call in calls)


def tool_calls_of(message: Mapping[str, Any]) -> tuple[ToolCall, ...]:
    """The function calls in an assistant's message."""
    calls = []
    for call in message.get("tool_calls") or ():
        function = call.get("function") or {}
        name = function.get("name") or ""
        arguments = function.get("arguments") or ""
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)  # as templates write them
        calls.append(ToolCall(name, arguments, call.get("id")))
    return tuple(calls)


class MessageError(InputError):
    """A message is not as Chat Completions writes it."""


@dataclass(frozen=True)
class Part:
    """A part of a message's content. One that is neither text nor a picture is carried along.

    Attributes:
        kind: Its `type`, such as `text`, `image_url` or `input_audio`.
        text: Its text, if it has any.
        picture: Its picture, if it is one.
    """

    kind: object
    text: str | None = None
    picture: Picture | None = None

    @classmethod
    def parse(cls, written: object) -> "Part":
        """Read one item of a `content` list."""
        match written:
            case {"type": "image_url", "image_url": {"url": str(url)}}:
                return cls("image_url", picture=Picture(url))
            case dict() if isinstance(written.get("text", ""), str):
                return cls(written.get("type"), written.get("text"))
            case dict():
                raise MessageError(unreadable_part(written.get("type")))
        raise MessageError("has parts that are not objects")


def unreadable_part(kind: object) -> str:
    """The error text for a message that has a part of a kind that cannot be passed on."""
    return (
        f"has a part that cannot be read, of the type {quoted(kind)}; write text as "
        '{"type": "text", "text": ...}, and a picture as {"type": "image_url", "image_url": '
        '{"url": ...}}'
    )


@dataclass(frozen=True)
class Message:
    """One message of a conversation.

    Attributes:
        role: Whose it is: `system`, `user`, `assistant`, `tool`, or any that a server knows.
        parts: Its content.
        tool_calls: The calls that an assistant makes in it.
        tool_call_id: The call that a tool answers in it, if it says.
        written: The message as its caller wrote it, with any fields that we do not know.
    """

    role: str
    parts: tuple[Part, ...]
    tool_calls: tuple[ToolCall, ...]
    tool_call_id: str | None
    written: Json

    @classmethod
    def parse(cls, written: object) -> "Message":
        """Read a message. The error's text follows the words "message 2".

        >>> Message.parse({"role": "user", "content": [{"text": "Hi"}, {"type": "audio"}]}).text
        'Hi'
        """
        if not isinstance(written, dict) or not isinstance(written.get("role"), str):
            raise MessageError('has no "role"; write {"role": "user", "content": "..."}')
        match written.get("content"):
            case None | "":
                parts: tuple[Part, ...] = ()
            case str(text):
                parts = (Part("text", text),)
            case list(items) | tuple(items):
                parts = tuple(map(Part.parse, items))
            case _:
                raise MessageError(
                    'has a "content" that is neither text nor a list of parts; put it in quotes'
                )
        try:
            calls = tool_calls_of(written)
        except (AttributeError, TypeError):
            raise MessageError(UNREADABLE_CALLS) from None
        return cls(written["role"], parts, calls, written.get("tool_call_id"), written)

    @property
    def text(self) -> str:
        """Its texts, joined."""
        return "".join(part.text or "" for part in self.parts)

    @property
    def pictures(self) -> list[Picture]:
        """Its pictures, in order."""
        return [part.picture for part in self.parts if part.picture is not None]

    @property
    def is_system(self) -> bool:
        """Whether it instructs the model. OpenAI's newer name for that role is `developer`."""
        return self.role in ("system", "developer")

    def with_content(self, content: str | list[Json]) -> Json:
        """The message as it was written, but with other content."""
        return self.written | {"content": content}


class _WrittenMessages(list[Json]):
    """Messages as they were written. They are parsed once, however often a request is copied."""

    @cached_property
    def parsed(self) -> tuple[Message, ...]:
        messages = []
        for number, written in enumerate(self, start=1):
            try:
                messages.append(Message.parse(written))
            except MessageError as error:
                raise MessageError(f"message {number} {error}") from None
        return tuple(messages)


class Form(StrEnum):
    """The kind of answer that a request asks for. Confidence means something else in each."""

    PROSE = "prose"
    SCHEMA = "schema"
    """JSON, by a `response_format`."""
    TOOLS = "tools"
    """It offers tools, so the answer may be a call."""


ANSWERING_CALL = "answering_call"
"""The field in which an answer says which of `Original.streams` it comes from."""


@dataclass(eq=False)
class RawStream:
    """The events of one call, as its server sent them.

    Attributes:
        events: Those so far.
        answer_starts_at: The index of the first one that belongs to the answer, once it has come.
    """

    events: list[Json] = field(default_factory=list)
    answer_starts_at: int | None = None


@dataclass(frozen=True)
class Original:
    """A request as its caller wrote it, for a server that is called in that same API.

    Attributes:
        api: `messages` or `responses`. A request in Chat Completions is its own original.
        body: Its body, without `model`, `stream` and our own object.
        headers: The headers that say how to read that, such as `anthropic-beta`.
        streams: Gets what the server sends in each call that is made for it, in order.
    """

    api: str
    body: Json
    headers: Mapping[str, str] = field(default_factory=dict)
    streams: list[RawStream] = field(default_factory=list)

    def followed_by(self, messages: Sequence[Json]) -> "Original":
        """With more messages of plain text, which all three APIs write alike."""
        name = "input" if self.api == "responses" else "messages"
        earlier = self.body.get(name) or []
        if isinstance(earlier, str):
            earlier = [{"role": "user", "content": earlier}]
        return replace(self, body=self.body | {name: [*earlier, *messages]})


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
        original: What the proxy's caller wrote, if the model is called in that API. It is then
            sent in place of the messages and fields above, which may lack parts of it.
    """

    messages: Sequence[Json]
    tools: Sequence[Json] | None = None
    tool_choice: str | Json | None = None
    response_format: Json | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    seed: int | None = None
    extra: Mapping[str, Any] = field(default_factory=dict)
    headers: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    original: Original | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        if type(self.messages) is list:
            object.__setattr__(self, "messages", _WrittenMessages(self.messages))

    @property
    def chat(self) -> tuple[Message, ...]:
        """The messages, parsed. Raises InputError if one is not as Chat Completions writes it."""
        if isinstance(self.messages, _WrittenMessages):
            return self.messages.parsed
        return _WrittenMessages(self.messages).parsed

    @property
    def stop_sequences(self) -> list[str]:
        """Its `stop`, which may be one text or several. Raises InputError for anything else."""
        stop = self.extra.get("stop") or []
        sequences = list(stop) if isinstance(stop, list | tuple) else [stop]
        fit = all(isinstance(each, str) and len(each) <= _LONGEST_SEQUENCE for each in sequences)
        if not fit or len(sequences) > _MOST_SEQUENCES:
            raise InputError(
                f'"stop" must be a text of at most {_LONGEST_SEQUENCE} characters, or a list of at '
                f"most {_MOST_SEQUENCES} of them."
            )
        return [each for each in sequences if each]

    @classmethod
    def of_prompt(cls, prompt: str, earlier: Sequence[Json] = ()) -> "Request":
        """A user's one message, after any earlier ones such as worked examples."""
        return cls([*earlier, {"role": "user", "content": prompt}])

    @classmethod
    def of_fields(cls, messages: Sequence[Json], fields: Mapping[str, Any]) -> "Request":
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
        """The request's `tools`, `tool_choice` and `response_format`, where they are set."""
        fields = {
            "tools": self.tools,
            "tool_choice": self.tool_choice,
            "response_format": self.response_format,
        }
        return without_nulls(fields)

    @property
    def form(self) -> Form:
        """The kind of answer that it asks for."""
        if self.tools:
            return Form.TOOLS
        return Form.SCHEMA if self.is_constrained else Form.PROSE

    @property
    def is_structured(self) -> bool:
        """Whether the answer may be a tool call or has to be JSON, so that no words may open it."""
        return self.form is not Form.PROSE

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
            isinstance(message.written.get("content"), str)
            and message.role != "tool"
            and not message.tool_calls
            for message in self.chat
        )

    def with_system(self, text: str) -> "Request":
        """The request with a system text put first.

        It joins any system message that is there, since many chat templates allow only one.
        """
        first = self.chat[0]
        if not first.is_system:
            return replace(self, messages=[{"role": "system", "content": text}, *self.messages])
        joined = first.with_content(f"{text}\n\n{first.text}")
        return replace(self, messages=[joined, *self.messages[1:]])

    def followed_by(self, messages: Sequence[Json]) -> "Request":
        """The request with messages of plain text at its end. What came before stays cacheable."""
        original = self.original and self.original.followed_by(messages)
        return replace(self, messages=[*self.messages, *messages], original=original)

    @property
    def prompt(self) -> str:
        """The text of the user's last message."""
        for message in reversed(self.chat):
            if message.role == "user":
                return message.text
        return ""

    @property
    def characters(self) -> int:
        """The length of all the text in its messages."""
        return sum(len(message.text) for message in self.chat)


def check_request(request: Request) -> None:
    """Validate the lazily parsed fields now, so that a bad request raises InputError up front."""
    try:
        messages = request.chat
    except MessageError as error:
        raise InputError(f'"messages": {error}.') from None
    if not messages:
        raise InputError('"messages" must be a list of one or more messages.')
    _ = request.stop_sequences


def without_nulls(fields: Mapping[str, Any]) -> Json:
    """The fields that are set."""
    return {name: value for name, value in fields.items() if value is not None}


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
