"""The grader for expressions: the same value, however it is written."""

import re

from thinkclock.core.tasks import FinalAnswer, Grade, Task
from thinkclock.tasks.graders.maths_process import are_equivalent
from thinkclock.tasks.graders.numbers import latex_of, plain_number, same_value
from thinkclock.tasks.graders.prose import (
    MarkedAnswer,
    bold_in,
    content_of,
    marks_in,
    maths_in,
    second_thoughts_on,
    sentences_of,
    without_closing_check,
)

_FUNCTION_NAMES = r"sqrt|pi|sin|cos|tan|log|ln|exp"
_ONLY_TYPESETTING = re.compile(r"\\left|\\right|\\[,;! ]|\s")
_CODE_OR_DATE = re.compile(r"\d+(?:[-/.:]\d+)+|\d+-\d+(?:, ?\d+-\d+)+")
"""Dates, codes and scores, which are not arithmetic: 2024-01-05 must not equal 2024-05-01."""
_ASKS_FOR_AN_ORDER = re.compile(r"\b(?:sort|order|arrange|rank|sequence|reverse)", re.IGNORECASE)


async def grade_maths(answer: FinalAnswer, gold: str, task: Task) -> Grade:
    """Compare the expression that a reply commits to with the gold one."""
    stated = stated_expression(answer.text)
    if stated is None:
        return Grade.not_found()
    for mark in marks_in(answer.text)[:1]:
        later = stated_expression(second_thoughts_on(stated, answer.text[mark.at :]))
        if later is not None and not await _is_equivalent(later, stated, task):
            return Grade(False, f"{stated} or {later}", ambiguous=True)
    gold = _without_delimiters(gold)
    if await _is_equivalent(stated, gold, task):
        return Grade(True, stated)
    # Several boxes are the parts of one answer where the gold has parts too, as roots are.
    offers_several = any(mark.is_several for mark in marks_in(answer.text)[:1])
    return Grade(False, stated, ambiguous=offers_several and "," not in gold)


async def _is_equivalent(stated: str, gold: str, task: Task) -> bool:
    """Whether two expressions have the same value."""
    if _ONLY_TYPESETTING.sub("", stated) == _ONLY_TYPESETTING.sub("", gold):
        return True
    if plain_number(gold) is not None:
        return await same_value(gold, stated)
    if "," in gold and _ASKS_FOR_AN_ORDER.search(task.request.prompt):
        # math-verify takes a bare list to be a set, as the roots of an equation are.
        as_tuples = [f"({text.strip('()[]')})" for text in (gold, stated)]
        return await are_equivalent(*as_tuples)
    return await are_equivalent(latex_of(gold), latex_of(stated))


def is_expression(text: str) -> bool:
    r"""Whether a text is maths, and not words, a code or a date.

    >>> [is_expression(text) for text in (r"\frac{\pi}{2}", "(1, 2)", "2x+1", "2024-01-05", "B12")]
    [True, True, True, False, False]
    """
    text = _without_delimiters(text)
    if _CODE_OR_DATE.fullmatch(text):
        return False
    if re.search(r"\\(?!text)[a-zA-Z]{2,}[{ (\d]|\\(?:pi|infty)\b|[√π]", text):
        return True
    has_words = re.search(r"[^\W\d]{3}", re.sub(rf"\\[a-zA-Z]+|{_FUNCTION_NAMES}", "", text))
    has_operation = re.search(r"[\w)}] ?[+*/^=<>] ?[\w({\\-]|\d[,-] ?-?\w|\w - \w|\(.*\)", text)
    has_digit = re.search(r"\d", text)
    is_coefficient = re.fullmatch(r"-?\d+[a-z]", text)
    is_of_variables = re.fullmatch(r"[a-z](?: [-+=] [a-z])+", text)
    return bool(
        is_coefficient or is_of_variables or (has_operation and has_digit and not has_words)
    )


def stated_expression(reply: str) -> str | None:
    """The expression that a reply commits to, without its delimiters."""
    for mark in marks_in(reply):
        expression = _marked_expression(mark)
        if expression:
            return expression
    for sentence in reversed(sentences_of(without_closing_check(reply))):
        spans = maths_in(sentence)
        if spans:
            return content_of(spans[-1])
        # With no delimiters, an expression is known by being all of a sentence, or its end.
        predicate = re.split(r"\b(?:is|equals|get|gives)\b:?", sentence)[-1]
        for candidate in (*bold_in(sentence)[-1:], predicate):
            bare = candidate.strip(" .*")
            if is_expression(bare) or plain_number(bare) is not None:
                return bare
    return None


def _marked_expression(mark: MarkedAnswer) -> str | None:
    """The expression in a marked answer: all of it, its first maths span, or its first clause."""
    if mark.is_exact:
        return _without_delimiters(mark.text)
    spans = maths_in(mark.text)
    if spans:
        return content_of(spans[0])
    first_sentence = re.split(r"\.\s|,? (?:because|since|which|as)\b", mark.text)[0]
    return first_sentence.strip(" .*")


def _without_delimiters(text: str) -> str:
    spans = maths_in(text)
    if len(spans) == 1 and spans[0][0] == text.strip():
        return content_of(spans[0])
    return text.strip()
