"""A task, and what a grader makes of a reply to it."""

import hashlib
import json
import re
import string
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from thinkclock.core.chat import Request, ToolCall

TaskKey: TypeAlias = tuple[str | None, str]
"""A task's scenario and id, which together tell it from every other."""

CHOICE_LETTERS = string.ascii_uppercase

AGREE = "agree"
"""The grader that compares a reply with another attempt's, and needs no gold."""
JUDGE_PREFIX = "judge:"
"""How the name of a grader starts if it is a model."""


@dataclass(frozen=True)
class Task:
    """A request, with what a grader needs to judge the reply.

    Attributes:
        id: Its name within its scenario.
        request: What is sent to the model.
        answer: The gold answer or the text of the gold reply, as its file has it; None if there
            is none. With `choices`, the letter of the right one.
        scenario: The class of traffic that it stands for.
        deadline_s: Its own deadline, if it has one.
        tool_calls: The calls that the gold reply makes.
        choices: The options of a multiple-choice question, which its prompt lists too.
        answer_is_list: Whether `answer` is the JSON of a list of answers, any of which is right.
        grader: The name of its own grader, if it is not the run's.
        place: The file and row that it came from, for messages.
        row: The whole row that it came from, by column, for a grader. Its values are as JSON
            holds them; in a CSV file or a workbook, each is a text, or None if it is empty.
    """

    id: str
    request: Request
    answer: str | None
    scenario: str | None = None
    deadline_s: float | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    choices: tuple[str, ...] = ()
    answer_is_list: bool = False
    grader: str | None = None
    place: str | None = field(default=None, compare=False)
    row: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)

    @property
    def has_gold(self) -> bool:
        """Whether it says what a right reply is."""
        return self.answer is not None or bool(self.tool_calls)

    @property
    def where(self) -> str:
        """What a message calls it: by its row if it has one, or else by its id."""
        return self.place or f'Task "{self.id}"'

    @property
    def key(self) -> TaskKey:
        """Its scenario and id, by which trials refer to it."""
        return self.scenario, self.id


@dataclass(frozen=True)
class FinalAnswer:
    """The part of a reply that is graded. A grader never sees the thinking.

    Attributes:
        text: The answer's text.
        tool_calls: The tools that it calls.
        is_cut_off: Whether it ran into the cap on its length.
    """

    text: str
    tool_calls: tuple[ToolCall, ...] = ()
    is_cut_off: bool = False

    @property
    def is_empty(self) -> bool:
        """Whether the model gave no answer at all."""
        return not self.text.strip() and not self.tool_calls


@dataclass(frozen=True)
class Grade:
    """A grader's verdict on one answer.

    Attributes:
        correct: Whether it is right.
        extracted: What the grader took the reply to be saying, if it picks that out.
        found: False if it looked for an answer of the right kind, and the reply has none.
        reason: Why, in a judge's words.
        ambiguous: Whether it failed because it can be read in two ways, or offers two answers.
    """

    correct: bool
    extracted: str | None = None
    found: bool = True
    reason: str | None = None
    ambiguous: bool = False

    @classmethod
    def not_found(cls) -> "Grade":
        """The grade of a reply in which no answer can be found."""
        return cls(False, found=False)


@dataclass(frozen=True)
class GraderSettings:
    """How a run is graded.

    Attributes:
        name: The grader of every task that names none of its own.
        judge_base_url: The server of any judge, if not its provider's usual one.
        rubric: What a judge is to ask of a reply, if not the usual.
    """

    name: str
    judge_base_url: str | None = None
    rubric: str | None = None


class UngradedError(Exception):
    """A grader cannot say yet. The trial is neither right nor wrong, and is tried again later."""


Grader: TypeAlias = Callable[[FinalAnswer, Task], Awaitable[Grade]]
"""Says whether an answer to a task is right."""


def is_list_of_texts(cell: str | None) -> bool:
    """Whether a cell of text is a list of answers. [1, 2] is not: it may well be an interval."""
    try:
        items = json.loads(cell or "")
    except (ValueError, RecursionError):
        return False
    return isinstance(items, list) and all(isinstance(item, str) for item in items)


def seed_of(*parts: object) -> int:
    """A 31-bit seed that depends on its parts alone, in any process."""
    digest = hashlib.sha256(repr(parts).encode()).digest()
    # Some servers take only a signed 32-bit seed.
    return int.from_bytes(digest[:4]) >> 1


def up_to_closing_brace(text: str) -> str | None:
    """The text before the brace that closes one already open; None if it is never closed."""
    depth = 1
    for brace in re.finditer(r"(?<!\\)[{}]", text):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return text[: brace.start()]
    return None
