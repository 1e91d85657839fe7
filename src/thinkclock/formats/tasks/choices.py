"""Multiple choice: the options go into the prompt with letters, and the gold becomes a letter."""

import re
from collections.abc import Sequence
from dataclasses import replace
from enum import Enum
from typing import NamedTuple

from thinkclock.core.chat import Request
from thinkclock.core.errors import InputError, quoted
from thinkclock.core.notices import Notice
from thinkclock.core.tasks import CHOICE_LETTERS, Task
from thinkclock.formats.tasks.rows import TaskRow

_INSTRUCTION = "Answer with the letter of the right choice."
_ROWS_TO_EXPECT_A_ZERO = 5
"""With this many gold indices and no 0 among them, warn that the file may count from 1."""


class _GoldForm(Enum):
    """How a file says which choice is right. One way holds for the whole file."""

    LABEL = "the letter of the right one"
    INDEX = "the index of the right one, counted from 0"
    TEXT = "the text of the right one"


class _Choices(NamedTuple):
    """A row's options, and what the file calls each: by default, A, B, C and so on."""

    texts: tuple[str, ...]
    labels: tuple[str, ...]

    def index_of(self, gold: str, form: _GoldForm) -> int | None:
        """The option that a gold names, if it is read in this form and names one."""
        if form is _GoldForm.TEXT:
            names = self.texts
        elif form is _GoldForm.LABEL:
            names = self.labels
            gold = gold.strip("().").upper()
        else:
            names = tuple(str(index) for index in range(len(self.texts)))
            gold = gold.removesuffix(".0")  # from a program that holds its numbers as floats
        return names.index(gold) if gold in names else None


class WithChoices(NamedTuple):
    """Tasks that have been given their choices, and what to tell the user of that."""

    tasks: list[Task]
    notes: list[str]
    warnings: list[Notice]


def with_choices(tasks: list[Task], rows: Sequence[TaskRow]) -> WithChoices:
    """The tasks of these rows. Those whose row has no choices stay as they are."""
    all_choices = [_choices_of(row) for row in rows]
    if not any(all_choices):
        return WithChoices(tasks, [], [])
    pairs = list(zip(tasks, all_choices, strict=True))
    with_gold = [(task.answer, choices) for task, choices in pairs if choices and task.answer]

    def fitting(form: _GoldForm) -> int:
        return sum(choices.index_of(gold, form) is not None for gold, choices in with_gold)

    form = max(_GoldForm, key=fitting)
    if not fitting(form) and all(gold.lstrip("-").isdigit() for gold, _ in with_gold):
        form = _GoldForm.INDEX  # so that the error speaks of an index
    notes = ["The choices are put in the prompt with letters."]
    warnings = []
    if with_gold:
        notes.append(f"The gold is {form.value}.")
        if form is _GoldForm.INDEX and fitting(_GoldForm.TEXT) == len(with_gold):
            warnings.append(Notice("gold_index_or_text"))
        has_zero = any(choices.index_of(gold, form) == 0 for gold, choices in with_gold)
        if form is _GoldForm.INDEX and not has_zero and len(with_gold) >= _ROWS_TO_EXPECT_A_ZERO:
            warnings.append(Notice("gold_never_zero"))
    if not all(all_choices):
        without = next(task for task, choices in pairs if choices is None)
        warnings.append(Notice("choices_missing", place=without.where))
    converted = [_converted(task, choices, form) if choices else task for task, choices in pairs]
    return WithChoices(converted, notes, warnings)


def _choices_of(row: TaskRow) -> _Choices | None:
    """Parse a row's choices; None if it has none.

    They may be a list of texts, an object from label to text, or ARC's parallel "text" and "label"
    lists.
    """
    written = row.json("choices")
    if written in (None, [], {}):
        return None
    texts = written
    labels = list(CHOICE_LETTERS)
    if isinstance(written, dict):
        is_two_lists = written.keys() == {"text", "label"} and isinstance(written["label"], list)
        texts = written["text"] if is_two_lists else list(written.values())
        labels = written["label"] if is_two_lists else list(written)

    is_readable = isinstance(texts, list) and all(isinstance(t, str | int | float) for t in texts)
    if not is_readable or not 2 <= len(texts) <= min(len(labels), len(CHOICE_LETTERS)):
        raise InputError(
            f'{row.place}: "choices" is {quoted(row.cell("choices"))}; write a list of 2 to '
            f'{len(CHOICE_LETTERS)} texts, such as ["Lyon", "Paris"]; or leave the column out, '
            "with `columns` choices=."
        )
    return _Choices(
        tuple(str(text).strip() for text in texts),
        tuple(str(label).upper() for label in labels[: len(texts)]),
    )


def _converted(task: Task, choices: _Choices, form: _GoldForm) -> Task:
    """The task with its options lettered in the prompt, and its gold turned into a letter."""
    texts = _without_own_letters(choices.texts)
    letter = None
    if task.answer is not None:
        index = choices.index_of(task.answer, form)
        if index is None:
            raise InputError(
                f"{task.where}: the gold {quoted(task.answer)} is not among its {len(texts)} "
                f"choices; give {form.value}."
            )
        letter = CHOICE_LETTERS[index]
    return replace(task, request=_with_lettered(task.request, texts), answer=letter, choices=texts)


def _without_own_letters(texts: tuple[str, ...]) -> tuple[str, ...]:
    """The options without the "A)", "B)" and so on with which some sets start them."""
    marks = [
        re.match(rf"\(?{letter}[.):]\s*", text)
        for letter, text in zip(CHOICE_LETTERS, texts, strict=False)
    ]
    if not all(marks):
        return texts
    return tuple(text[mark.end() :] for text, mark in zip(texts, marks, strict=True) if mark)


def _with_lettered(request: Request, texts: tuple[str, ...]) -> Request:
    """A request whose last user's message lists the options, unless it does so already."""
    lettered = list(zip(CHOICE_LETTERS, texts, strict=False))
    listings = (rf"\b{letter}[.):]\s*{re.escape(text)}" for letter, text in lettered)
    if all(re.search(listing, request.prompt) for listing in listings):
        return request
    lines = "\n".join(f"{letter}. {text}" for letter, text in lettered)
    addition = f"\n\n{lines}\n\n{_INSTRUCTION}"

    messages = list(request.messages)
    at = max(index for index, message in enumerate(request.chat) if message.role == "user")
    content = messages[at]["content"]
    if isinstance(content, str):
        content += addition
    else:
        content = [*content, {"type": "text", "text": addition}]
    messages[at] = messages[at] | {"content": content}
    return replace(request, messages=messages)
