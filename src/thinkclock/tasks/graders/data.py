"""The graders for JSON and for tool calls: equal as data, however it is laid out."""

import json
import re
from collections.abc import Sequence
from typing import Any

from thinkclock.core.chat import ToolCall, calls_text
from thinkclock.core.errors import quoted
from thinkclock.core.tasks import FinalAnswer, Grade, Task

NOT_JSON = object()
"""The sentinel for a text that is not JSON. None cannot serve, since it means `null`."""

_FENCED = re.compile(r"```(?:json)?[^\S\n]*+\n(.*?)```", re.DOTALL)
_MOST_FALSE_STARTS = 100
"""Limits the failed parses in one reply. Each may scan all the rest, which could be quadratic."""


async def grade_json(answer: FinalAnswer, gold: str, task: Task) -> Grade:
    """Compare the JSON that a reply gives with the gold. Keys may come in any order."""
    expected = parsed_json(gold)
    if expected is NOT_JSON:
        raise ValueError(f"the answer {quoted(gold)} is not JSON")
    stated = stated_json(answer.text)
    if stated is NOT_JSON:
        return Grade.not_found()
    return Grade(same_data(expected, stated), json.dumps(stated, ensure_ascii=False))


async def grade_tool_calls(answer: FinalAnswer, task: Task) -> Grade:
    """Whether a reply makes the gold's calls and no others, in any order.

    A gold reply that calls no tool asks for a reply that calls none either.
    """
    unmatched = list(answer.tool_calls)
    stated = calls_text(answer.tool_calls) or "no tool call"
    for expected in gold_calls(task):
        match = next((call for call in unmatched if _same_call(expected, call)), None)
        if match is None:
            return Grade(False, stated, found=bool(answer.tool_calls))
        unmatched.remove(match)
    return Grade(not unmatched, stated)


def gold_calls(task: Task) -> Sequence[ToolCall]:
    """The calls of a task's gold reply, or those that its answer gives as JSON.

    That is one call or a list of them, each `{"name": ..., "arguments": ...}`, alone or under
    `function`.
    """
    if task.tool_calls:
        return task.tool_calls
    written = parsed_json(task.answer or "")
    calls = []
    for item in written if isinstance(written, list) else [written]:
        function = item.get("function", item) if isinstance(item, dict) else None
        if not isinstance(function, dict) or not {"name", "arguments"} <= function.keys():
            return ()
        arguments = function["arguments"]
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        calls.append(ToolCall(function["name"], text))
    return calls


def parsed_json(text: str) -> Any:
    """The value of a text that is JSON and nothing else; or else NOT_JSON."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return NOT_JSON


def stated_json(reply: str) -> Any:
    """The JSON that a reply is; or that of its last code block; or the last within its prose."""
    for text in (reply, *reversed(_FENCED.findall(reply))):
        value = parsed_json(text)
        if value is not NOT_JSON:
            return value
    values = json_within(reply)
    # Brackets in prose are as often a citation as a list, so an object is preferred.
    objects = [value for value in values if isinstance(value, dict) and value]
    return (objects or values or [NOT_JSON])[-1]


def json_within(text: str) -> list[Any]:
    """The JSON objects and lists that stand in a text, outermost only, in order."""
    decoder = json.JSONDecoder()
    values = []
    false_starts = 0
    position = 0
    while false_starts < _MOST_FALSE_STARTS:
        opening = re.compile(r"[{\[]").search(text, position)
        if opening is None:
            break
        try:
            value, position = decoder.raw_decode(text, opening.start())
            values.append(value)
        except json.JSONDecodeError as error:
            # From where it broke: a part of a broken value is not the reply's answer.
            position = max(error.pos, opening.end())
            false_starts += 1
        except (ValueError, RecursionError):
            break
    return values


def same_data(first: Any, second: Any) -> bool:
    """Equality as JSON has it: 1 equals 1.0, but unlike in Python, true does not equal 1."""
    if isinstance(first, dict) and isinstance(second, dict):
        same_keys = first.keys() == second.keys()
        return same_keys and all(same_data(first[key], second[key]) for key in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(same_data, first, second))
    return isinstance(first, bool) == isinstance(second, bool) and bool(first == second)


def _same_call(expected: ToolCall, made: ToolCall) -> bool:
    if expected.name != made.name:
        return False
    # A call with no arguments may come with no text at all.
    arguments = parsed_json(made.arguments or "{}")
    if arguments is NOT_JSON:
        return made.arguments == expected.arguments
    return same_data(parsed_json(expected.arguments or "{}"), arguments)
