"""One row of a task file, as a checked request and its gold."""

import base64
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from thinkclock.core.chat import (
    MEGABYTE,
    UNREADABLE_CALLS,
    Message,
    MessageError,
    Picture,
    Request,
    ToolCall,
    parse_strictly,
    tool_calls_of,
    unreadable_part,
)
from thinkclock.core.errors import InputError, listed, quoted
from thinkclock.core.tasks import Task, is_list_of_texts
from thinkclock.formats.cells import ROW, Table

_LOOKS_LIKE_MESSAGES = re.compile(r"""\[?\s*\{\s*["'](?:role|content|messages)["']\s*:""")
"""How a conversation starts, in JSON or as Python prints it, in a cell that can hold only text."""
_THINKING = re.compile(r"\A\s*<think>.*?(?:</think>|\Z)", re.DOTALL)
"""What a reasoning model's fine-tuning file has before the answer."""

ROLES = ("system", "developer", "user", "assistant", "tool")
MAX_PICTURE_MB = 20
_TOOL_CHOICES = ("auto", "none", "required")
_FORMATS = ("text", "json_object", "json_schema")
_FOR_TRAINING = ("weight",)
"""Fields of a fine-tuning file's messages that a server would refuse."""
_INLINE_PICTURE = re.compile(r"data:image/[\w.+-]+;base64,")


@dataclass(frozen=True)
class TaskRow:
    """The cells of one row.

    Attributes:
        place: Its file and number, for messages.
        cells: Their text, by our name of each column.
        lists: The columns in which the file had a list, which is now its JSON.
    """

    place: str
    cells: dict[str, str | None]
    lists: frozenset[str]

    def cell(self, column: str) -> str | None:
        """A cell's text; None if it is empty, or the file has no such column."""
        return self.cells.get(column)

    def json(self, column: str) -> Any:
        """The value of a cell that has to be JSON; None if it is empty."""
        text = self.cell(column)
        if text is None:
            return None
        try:
            return parse_strictly(text)
        except ValueError as error:
            raise InputError(
                f"{self.place}: {quoted(column)} is {quoted(text)}, which cannot be read as JSON "
                f"({error}); write it as JSON, with double quotes."
            ) from None

    @property
    def is_conversation(self) -> bool:
        """Whether the row holds a list of messages, in "messages" or "prompt", not plain text."""
        if self.cell("messages") is not None or "prompt" in self.lists:
            return True
        return _LOOKS_LIKE_MESSAGES.match(self.cell("prompt") or "") is not None

    @property
    def gold_message(self) -> Message | None:
        """The assistant's message with which it ends, if it does."""
        last = self._messages[-1]
        return last if last.role == "assistant" else None

    def task(self, id: str) -> Task:
        """Its task, so far with no scenario, deadline or choices."""
        try:
            request = self._request()
            answer, tool_calls = self._gold()
        except RowError as error:
            raise InputError(f"{self.place}: {error}.") from None
        return Task(
            id,
            request,
            answer,
            tool_calls=tool_calls,
            answer_is_list=self._answer_is_list,
            grader=self._grader,
            place=self.place,
        )

    @cached_property
    def _messages(self) -> list[Message]:
        """All of its messages, with any gold reply."""
        prompt = self.cell("prompt")
        if self.is_conversation:
            written = self.json("prompt" if self.cell("messages") is None else "messages")
        elif prompt is not None:
            written = [{"role": "user", "content": prompt}]
        else:
            raise RowError('"prompt" is empty; fill it in or remove the row')
        if self._answer_is_messages and isinstance(written, list):
            replies = self.json("answer")
            written += replies if isinstance(replies, list) else [replies]
        return checked_messages(written)

    @property
    def _answer_is_messages(self) -> bool:
        """Whether the gold is an assistant's message, as a fine-tuning file's `completion` is."""
        answer = self.cell("answer") or ""
        return _LOOKS_LIKE_MESSAGES.match(answer) is not None and '"assistant"' in answer

    @property
    def _answer_is_list(self) -> bool:
        """Whether the gold is a choice of answers. A list that an assistant wrote is one answer."""
        is_list = "answer" in self.lists or is_list_of_texts(self.cell("answer"))
        return is_list and not self._answer_is_messages

    @property
    def _grader(self) -> str | None:
        """Its grader. Letter case matters only after a colon, in a module, pattern or model."""
        name = self.cell("grader")
        return name if name is None or ":" in name else name.lower()

    @property
    def _system(self) -> str | None:
        """The text of its `system` cell, which a log may have as a list of parts."""
        if "system" not in self.lists:
            return self.cell("system")
        parts = self.json("system")
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
            raise RowError('"system" is a list, but not of text parts; write one text')
        return "\n\n".join(part["text"] for part in parts) or None

    def _request(self) -> Request:
        """The request to send: the messages less the gold reply, with any tools and system text."""
        messages = self._messages if self.gold_message is None else self._messages[:-1]
        tool_choice = self.cell("tool_choice")
        request = Request(
            [message.written for message in messages],
            tools=self.json("tools") or None,
            tool_choice=self.json("tool_choice") if "{" in (tool_choice or "") else tool_choice,
            response_format=self.json("response_format"),
        )
        check_answer_fields(request)
        system = self._system
        return request if system is None else request.with_system(system)

    def _gold(self) -> tuple[str | None, tuple[ToolCall, ...]]:
        """The gold answer and tool calls. An `answer` wins over a last assistant's message."""
        if self.cell("answer") is not None and not self._answer_is_messages:
            return self.cell("answer"), ()
        message = self.gold_message
        if message is None:
            return None, ()
        calls = message.tool_calls
        for call in calls:
            try:
                parse_strictly(call.arguments or "{}")
            except ValueError:
                raise RowError(
                    f"the gold call has the arguments {quoted(call.arguments)}; write them as JSON"
                ) from None
        return _THINKING.sub("", message.text).strip() or None, calls


def task_rows(table: Table) -> Iterator[TaskRow]:
    """The rows of a table of tasks."""
    for index, cells in enumerate(table.cells.iter_rows(named=True)):
        number = cells.pop(ROW)
        lists = frozenset(column for column in cells if (number, column) in table.list_cells)
        yield TaskRow(table.place(index), cells, lists)


class RowError(Exception):
    """What is wrong with a row, and its remedy. Whoever catches it says which row."""


def checked_messages(written: Any) -> list[Message]:
    """A conversation in the form in which it can be sent."""
    if not isinstance(written, list):
        raise RowError('the messages are no list; write [{"role": "user", "content": "..."}]')
    messages = []
    for number, message in enumerate(written, start=1):
        try:
            messages.append(_checked_message(message))
        except (RowError, MessageError) as error:
            raise RowError(f"message {number} {error}") from None

    if not any(message.role == "user" and _says_something(message) for message in messages):
        raise RowError("it has no user message with any content; add one or remove the row")
    if [message.role for message in messages[-2:]] == ["assistant", "assistant"]:
        raise RowError(
            "it ends with two assistant messages, so the gold reply is unclear; keep one"
        )
    return messages


def check_answer_fields(request: Request) -> None:
    """Refuse `tools`, a `tool_choice` or a `response_format` that is not in the API's form."""
    names = _tool_names(request.tools)
    choice = request.tool_choice
    if choice is not None and choice not in _TOOL_CHOICES and _function_name(choice) not in names:
        raise RowError(
            f'"tool_choice" is {quoted(choice)}; use {listed(_TOOL_CHOICES)}, or one of "tools" as '
            '{"type": "function", "function": {"name": ...}}'
        )
    if choice == "required" and not names:
        raise RowError('"tool_choice" is "required", and there are no "tools"; add them')
    if request.response_format is not None:
        _check_response_format(request.response_format)


def _checked_message(written: Any) -> Message:
    """Validate one message, and return it without the fields that are only for fine-tuning."""
    message = Message.parse(written)
    if message.role not in ROLES:
        raise RowError(f"has the unknown role {quoted(message.role)}; use {listed(ROLES)}")
    for part in message.parts:
        is_text = part.kind == "text" and part.text is not None
        if not is_text and part.picture is None:
            raise RowError(unreadable_part(part.kind))
    for picture in message.pictures:
        if message.is_system:
            raise RowError("is a system message with a picture; move that to a user's message")
        _check_picture(picture)

    sendable = {name: value for name, value in written.items() if name not in _FOR_TRAINING}
    if message.tool_calls:
        sendable["tool_calls"] = _checked_calls(written["tool_calls"])
    elif written.get("content") is None:
        raise RowError('has no "content" and no "tool_calls"; add one')
    return replace(message, tool_calls=tool_calls_of(sendable), written=sendable)


def _says_something(message: Message) -> bool:
    return bool(message.pictures or message.text.strip())


def _check_picture(picture: Picture) -> None:
    """Refuse a picture that is neither a web URL nor valid base64 within the size limit."""
    if picture.url.startswith(("https://", "http://")):
        return
    if not _INLINE_PICTURE.match(picture.url):
        raise RowError(
            f"has a picture at {quoted(picture.url)}, which a server could not fetch; use a web "
            "address, or data:image/png;base64,..."
        )
    if picture.size_bytes > MAX_PICTURE_MB * MEGABYTE:
        raise RowError(
            f"has a picture of {picture.size_bytes / MEGABYTE:.1f} MB, past the limit of "
            f"{MAX_PICTURE_MB} MB; shrink it"
        )
    try:
        base64.b64decode(picture.base64, validate=True)
    except ValueError:
        raise RowError("has a picture that is not valid base64; encode it again") from None


def _checked_calls(calls: Any) -> list[Any]:
    """An assistant's tool calls, with their arguments as text, which is how servers take them."""
    if not isinstance(calls, list) or None in map(_function_name, calls):
        raise RowError(UNREADABLE_CALLS)
    checked = []
    for call in calls:
        function = call["function"]
        arguments = function.get("arguments", {})
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        checked.append(call | {"function": function | {"arguments": arguments}})
    return checked


def _tool_names(tools: Any) -> list[str | None]:
    """The function names in a request's `tools`. Raises RowError if the list is malformed."""
    if tools is None:
        return []
    if not isinstance(tools, list) or None in map(_function_name, tools):
        raise RowError(
            '"tools" cannot be read; write a list of {"type": "function", "function": {"name": '
            '..., "parameters": ...}}'
        )
    return [_function_name(tool) for tool in tools]


def _function_name(value: Any) -> str | None:
    """The name in `{"function": {"name": ...}}`, the shape of a tool, a call and a choice."""
    function = value.get("function") if isinstance(value, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    return name if isinstance(name, str) else None


def _check_response_format(response_format: Any) -> None:
    kind = response_format.get("type") if isinstance(response_format, dict) else None
    is_readable = kind in _FORMATS
    if kind == "json_schema":
        wrapper = response_format.get("json_schema")
        is_readable = isinstance(wrapper, dict) and isinstance(wrapper.get("schema"), dict)
    if not is_readable:
        raise RowError(
            '"response_format" cannot be read; write {"type": "json_object"}, or {"type": '
            '"json_schema", "json_schema": {"name": ..., "schema": ...}}'
        )
