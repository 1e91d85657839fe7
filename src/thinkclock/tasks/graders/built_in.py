"""The graders that compare a reply with its gold, or with another reply, and the choice of one."""

import json
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from itertools import islice
from typing import TypeAlias

import regex

from thinkclock.core.chat import calls_text
from thinkclock.core.errors import quoted
from thinkclock.core.tasks import FinalAnswer, Grade, Task, UngradedError
from thinkclock.tasks.graders.data import (
    NOT_JSON,
    gold_calls,
    grade_json,
    grade_tool_calls,
    parsed_json,
    stated_json,
)
from thinkclock.tasks.graders.languages import (
    language_of,
    readings_of,
    with_english_phrases,
)
from thinkclock.tasks.graders.maths import grade_maths, is_expression, stated_expression
from thinkclock.tasks.graders.numbers import grade_number, plain_number, result_of, stated_number
from thinkclock.tasks.graders.numerals import ENGLISH
from thinkclock.tasks.graders.prose import bold_in, marks_in
from thinkclock.tasks.graders.texts import (
    MOST_WORDS_OF_AN_ANSWER,
    grade_choice,
    grade_exact,
    grade_text,
    normalised,
    predicate_on_topic,
    stated_letters,
    stated_texts,
)

_LEAST_WORDS_OF_A_SENTENCE = 4
_ASKS_FOR_A_VALUE = re.compile(
    r"\bhow (?:many|much|long|old|far|fast)\b|\b(?:calculate|compute|solve|evaluate|simplify)\b"
    r"|\b(?:value|sum|product|total|area|probability|percent\w*|year)\b|\d ?[-+*/x^] ?\d",
    re.IGNORECASE,
)

Comparison: TypeAlias = Callable[[FinalAnswer, str, Task], Awaitable[Grade]]
"""Says whether a reply to a task gives one particular gold answer."""

_PATTERN_LIMIT_S = 0.5
_LONGEST_READ = 20_000
"""Of a longer reply only this many characters are read, from its end, to bound the time."""
_COMPARISONS: dict[str, Comparison] = {
    "number": grade_number,
    "math": grade_maths,
    "choice": grade_choice,
    "json": grade_json,
    "text": grade_text,
}


def accepted_answers(task: Task) -> list[str]:
    """The answers that a task's gold gives, any one of which is right. Most tasks have one."""
    golds = [task.answer or ""]
    if task.answer_is_list:
        items = json.loads(golds[0])
        golds = [item if isinstance(item, str) else json.dumps(item) for item in items] or golds
    return [final_answer_of(gold, task.request.prompt) for gold in golds]


def final_answer_of(gold: str, question: str) -> str:
    r"""The answer in a gold that may be a worked solution or a whole reply; or else all of it.

    >>> final_answer_of("5 * 8 = <<5*8=40>>40 eggs.\n#### 40", "")
    '40'
    >>> final_answer_of("Your order will come in 5 days.", "Where is my order?")
    'Your order will come in 5 days.'
    """
    if parsed_json(gold) is not NOT_JSON:
        return gold
    if "```" in gold and stated_json(gold) is not NOT_JSON:
        return json.dumps(stated_json(gold))
    if plain_number(gold) is not None:
        return gold  # as a program writes it, whatever the language of its task
    language = language_of(gold, question)
    in_english, *other_reading = readings_of(gold, question, of_number=True)
    is_announced = bool(marks_in(in_english)) or plain_number(in_english) is not None
    if language != ENGLISH and is_announced and not other_reading:
        gold = in_english

    marks = marks_in(gold)
    if marks and marks[0].is_exact:
        return marks[0].text
    if marks or bold_in(gold):
        return _answer_set_apart(gold, question)
    if not is_sentence(gold):
        return gold

    # Nothing is marked. A number is the point of such prose only if the question asks for one;
    # otherwise "Approved, in 3 days" would be the same answer as "Denied, for 3 days".
    value = _value_in(gold, question) if _ASKS_FOR_A_VALUE.search(question) else None
    return value or predicate_on_topic(gold, question) or gold


def is_sentence(text: str) -> bool:
    """Whether a text is a sentence or more, and not a short answer."""
    ends_like_one = re.search(r"[.!?]\**$", text) is not None
    return ends_like_one and len(text.split()) >= _LEAST_WORDS_OF_A_SENTENCE


def _answer_set_apart(gold: str, question: str) -> str:
    """The answer that a gold has in bold, or after "the answer is"."""
    words = next(iter(stated_texts(gold, question)), gold)
    # "The answer is Apollo 11" names no number, and nor does "It was **Apollo 11**, in 1969".
    is_name = re.match(r"[*(]*[A-Z]", words) is not None and "=" not in words
    if is_name:
        return words
    return _value_in(gold, question) or words


def _value_in(gold: str, question: str) -> str | None:
    """The number, or else the expression, that a gold arrives at."""
    reading = readings_of(gold, question, of_number=True)[0]
    number = stated_number(FinalAnswer(reading), question)
    if number and not number.is_ambiguous and plain_number(result_of(number.text)) is not None:
        return result_of(number.text)
    expression = stated_expression(gold)
    return expression if expression is not None and is_expression(expression) else None


@dataclass(frozen=True)
class AgainstGold:
    """The grader that passes a reply if one comparison finds any accepted answer in it."""

    compare: Comparison

    async def __call__(self, answer: FinalAnswer, task: Task) -> Grade:
        answer = FinalAnswer(answer.text[-_LONGEST_READ:], answer.tool_calls, answer.is_cut_off)
        grades = []
        for gold in accepted_answers(task):
            grade = await self._in_any_language(answer, gold, task)
            if grade.correct:
                return grade
            grades.append(grade)
        return max(grades, key=lambda grade: grade.found)

    async def _in_any_language(self, answer: FinalAnswer, gold: str, task: Task) -> Grade:
        """The comparison's grade, which is never a pass if the reply can be read in two ways."""
        question = task.request.prompt
        kind = _kind_of_gold(gold, task)
        if kind == "json":
            return await self.compare(answer, gold, task)
        if kind == "text":  # it may hold the very words that are rewritten in the reply
            gold = with_english_phrases(gold, language_of(answer.text, question))
        grades = [
            await self.compare(replace(answer, text=reading), gold, task)
            for reading in readings_of(answer.text, question, of_number=kind == "number")
        ]
        # Readings that differ only in their working are one answer.
        if len(grades) == 1 or len({result_of(each.extracted or "") for each in grades}) == 1:
            return grades[0]
        return Grade(False, " or ".join(each.extracted or "" for each in grades), ambiguous=True)


def kind_of(task: Task) -> str:
    """The grader that the default picks for a task; for a list of answers, for the first."""
    if task.tool_calls or (task.request.tools and gold_calls(task)):
        return "tool-call"
    if _asks_for_json(task):
        return "json"
    return _kind_of_gold(accepted_answers(task)[0], task)


def is_prose(task: Task) -> bool:
    """Whether a task's gold is a text too long for a right reply to repeat word for word."""
    gold = accepted_answers(task)[0]
    is_long = is_sentence(gold) or len(gold.split()) > MOST_WORDS_OF_AN_ANSWER
    return is_long and kind_of(task) == "text"


async def grade_auto(answer: FinalAnswer, task: Task) -> Grade:
    """The default grader, which goes by what the task's gold answer is."""
    if kind_of(task) == "tool-call":
        return await grade_tool_calls(answer, task)
    if answer.tool_calls:
        return Grade(False, calls_text(answer.tool_calls))  # the gold reply calls no tool
    if _asks_for_json(task):
        return await grade_whole_json(answer, task)
    # Whatever the gold is taken to mean, a reply that repeats it is right.
    repeats_list = task.answer_is_list and (await grade_whole_json(answer, task)).correct
    if repeats_list or answer.text.strip() == task.answer:
        return Grade(True, answer.text.strip())
    return await AgainstGold(_compare_by_kind)(answer, task)


async def grade_whole_json(answer: FinalAnswer, task: Task) -> Grade:
    """The `json` grader. To it a list is data, and not a choice of answers."""
    return await grade_json(answer, final_answer_of(task.answer or "", ""), task)


async def grade_as_written(answer: FinalAnswer, task: Task) -> Grade:
    """The `exact` grader, which takes a gold sentence as it is."""
    grade = Grade.not_found()
    for gold in dict.fromkeys([task.answer or "", *accepted_answers(task)]):
        grade = await grade_exact(answer, gold, task)
        if grade.correct:
            break
    return grade


async def grade_by_gold_pattern(answer: FinalAnswer, task: Task) -> Grade:
    """The `regex` grader: the gold answer is a pattern to search the reply for."""
    matches = _matches(task.answer or "", answer.text.strip(), most=1)
    return Grade(bool(matches), matches[0][0] if matches else None)


def _matches(pattern: str, text: str, most: int | None = None) -> "list[regex.Match[str]]":
    """A user's pattern's matches. `re` has no time limit, and may backtrack for years."""
    try:
        return list(islice(regex.finditer(pattern, text, timeout=_PATTERN_LIMIT_S), most))
    except TimeoutError:
        raise UngradedError(
            f"the pattern {quoted(pattern)} took over {_PATTERN_LIMIT_S:g} s; avoid a repeat "
            "within a repeat"
        ) from None


@dataclass(frozen=True)
class ByPattern:
    """The `regex:PATTERN` grader: the last match, or its first group, goes to the default."""

    pattern: re.Pattern[str]

    async def __call__(self, answer: FinalAnswer, task: Task) -> Grade:
        matches = _matches(self.pattern.pattern, answer.text)
        if not matches:
            return Grade.not_found()
        group = 1 if self.pattern.groups else 0
        return await grade_auto(FinalAnswer(matches[-1][group] or ""), task)


async def _compare_by_kind(answer: FinalAnswer, gold: str, task: Task) -> Grade:
    return await _COMPARISONS[_kind_of_gold(gold, task)](answer, gold, task)


def _kind_of_gold(gold: str, task: Task) -> str:
    """The comparison that suits a gold answer: number, choice, json, math or text."""
    if plain_number(gold) is not None:
        return "number"
    is_letter = re.fullmatch("[a-j]", normalised(gold)) and not gold.islower()
    if task.choices or is_letter:
        return "choice"
    data = parsed_json(gold)
    is_interval = isinstance(data, list) and is_expression(gold) and gold.count(",") == 1
    if isinstance(data, dict | list) and not is_interval:
        return "json"
    return "math" if is_expression(gold) else "text"


def _asks_for_json(task: Task) -> bool:
    """Whether a task sets a JSON `response_format`, and its gold is a JSON object or list."""
    response_format = task.request.response_format or {}
    gold = parsed_json(task.answer or "")
    return response_format.get("type", "text") != "text" and isinstance(gold, dict | list)


async def grade_agreement(answer: FinalAnswer, reference: FinalAnswer, task: Task) -> Grade:
    """Grade a reply as the default grader would, with the reference as its gold reply."""
    has_calls = answer.tool_calls or reference.tool_calls
    if not has_calls and normalised(answer.text) == normalised(reference.text):
        return Grade(True, answer.text.strip())
    gold = reference.text.strip()
    if task.choices:
        letters = stated_letters(gold, task.choices, task.request.prompt)
        gold = " or ".join(letters) if letters else gold
    as_gold = replace(task, answer=gold, tool_calls=reference.tool_calls, answer_is_list=False)
    if not has_calls and is_prose(as_gold):
        # Two paragraphs may agree in different words. Many "not found" grades cause a warning.
        return Grade.not_found()
    return await grade_auto(answer, as_gold)
