"""The graders for words: the same words, apart from case, spacing and the marks around them."""

import re
import unicodedata

from thinkclock.core.tasks import FinalAnswer, Grade, Task
from thinkclock.tasks.graders.prose import (
    Mark,
    bold_in,
    content_of,
    is_concluding,
    marks_in,
    maths_in,
    sentences_of,
    without_latex_text,
)

_EXPLANATION = re.compile(
    r" \(| [-\N{EN DASH}] | ?\N{EM DASH}|[;:] |,? (?:because|since)\b|, (?:as|which|not|the|an?)\b"
    r"|, \w+ed by\b"
)
_YES_OR_NO = re.compile(r"[*_]*(yes|no|true|false)[*_]*(?:[,.!:;]|$)", re.IGNORECASE)
_DOUBT = re.compile(r"\b(?:not|never|or|neither|unlike)\b|n't\b", re.IGNORECASE)
_VERB = re.compile(r"(?: (?:is|are|was|were)|(?<=[Ii]t)'s)(?: called| named| known as)?:? ")
_BEFORE_AN_ANSWER = re.compile(r" (?:as|by|on|at|in|clearly|definitely|mostly) ")
_LABEL = re.compile(r"[*_]*\w+(?: \w+){0,2}[*_]*:[*_]* +(.+)")
"""As in "**Sentiment:** positive"."""
_OPENING_NAME = re.compile(r"(?:[A-Z][\w.'-]* )+(?=wrote |\w+ed )")
"""As in "William Shakespeare wrote it"."""
_PLEASANTRY = re.compile(r"(?:sure|certainly|of course|(?:good|great) question)\W*", re.IGNORECASE)
MOST_WORDS_OF_AN_ANSWER = 8


def normalised(text: str) -> str:
    """A text in the form in which texts are compared.

    >>> normalised("**New  York**.")
    'new york'
    """
    text = unicodedata.normalize("NFKC", without_latex_text(text))
    if any(character.isalnum() for character in text):
        text = "".join(each for each in text if unicodedata.category(each) != "So")  # emoji
    words = " ".join(text.casefold().split())
    bare = words.rstrip(" .!*\"'`)”").lstrip(" *\"'`(“")
    return bare or words  # the answer may be a mark itself


async def grade_exact(answer: FinalAnswer, gold: str, task: Task) -> Grade:
    """Whether the whole reply, or what it last marks as its answer, is the gold text."""
    readings = [answer.text.strip()]
    readings += [mark.text for mark in marks_in(answer.text)[:1]]
    for reading in readings:
        if normalised(reading) == normalised(gold):
            return Grade(True, reading)
    return Grade(False, readings[-1])


async def grade_text(answer: FinalAnswer, gold: str, task: Task) -> Grade:
    """As `grade_exact`, but the answer may also stand in a sentence, or come with its reasons."""
    readings = [answer.text.strip(), *stated_texts(answer.text, task.request.prompt)]
    for reading in readings:
        if _without_article(normalised(reading)) == _without_article(normalised(gold)):
            return Grade(True, reading)
    likeliest = readings[1] if len(readings) > 1 else readings[0]
    return Grade(False, likeliest, found=len(likeliest.split()) <= MOST_WORDS_OF_AN_ANSWER)


def stated_texts(reply: str, question: str) -> list[str]:
    """The answer that a reply commits to, in each extent that it may have, likeliest first.

    "St. Louis, the largest" may end at either mark, and only the gold answer can say which.
    """
    marks = marks_in(reply)
    if marks:
        return _readings_of_mark(marks[0])
    sentences = [each for each in sentences_of(reply) if not _PLEASANTRY.fullmatch(each)]
    if not sentences:
        return []
    # A reply gives its answer at once, unless it works up to a conclusion.
    key_sentence = sentences[-1] if is_concluding(sentences[-1]) else sentences[0]
    yes_or_no = _YES_OR_NO.match(key_sentence)
    if yes_or_no:
        return [yes_or_no[1]]
    emphasised = bold_in(key_sentence) or bold_in(sentences[-1])
    if len(emphasised) == 1 and not _is_denied(emphasised[0], reply):
        return emphasised
    return _readings_of_sentence(key_sentence, question)


def predicate_on_topic(text: str, question: str) -> str | None:
    """The answer in a lone sentence that restates its question: "The capital is Paris"."""
    parts = _VERB.split(text)
    if len(parts) != 2 or len(sentences_of(text)) != 1 or _DOUBT.search(text):
        return None
    subject, predicate = parts
    is_on_topic = len(subject.split()) > 1 and normalised(subject) in normalised(question)
    return predicate.rstrip(".") if is_on_topic else None


def _readings_of_mark(mark: Mark) -> list[str]:
    if mark.is_exact:
        return [mark.text]
    first_sentence = re.split(r"(?<=[.!?])\s", mark.text)[0]
    claim = _EXPLANATION.split(first_sentence)[0]
    readings = [claim, first_sentence, mark.text]
    yes_or_no = _YES_OR_NO.match(claim)
    if yes_or_no:
        readings.insert(0, yes_or_no[1])
    elif not _DOUBT.search(claim):
        set_off = bold_in(claim) + [content_of(maths) for maths in maths_in(claim)]
        if len(set_off) == 1:
            readings = set_off + readings
    return readings


def _readings_of_sentence(sentence: str, question: str) -> list[str]:
    """The answer in "The capital is Paris", in "Paris is the capital", or in "Paris"."""
    claim = _EXPLANATION.split(sentence)[0]
    labelled = _LABEL.fullmatch(sentence)
    if labelled:
        return [_EXPLANATION.split(labelled[1])[0], claim]
    if _DOUBT.search(claim):
        return [claim]

    *before, predicate = _VERB.split(claim)
    end_of_predicate = _BEFORE_AN_ANSWER.split(f" {predicate}")[-1].strip()
    opening_name = _OPENING_NAME.match(claim)
    subjects = before[:1]
    if opening_name and not subjects:
        subjects = [opening_name[0].strip()]
    # What the question names is what the sentence is about, and not its answer.
    subjects = [each for each in subjects if normalised(each) not in normalised(question)]
    return [predicate, *subjects, end_of_predicate]


def _is_denied(span: str, reply: str) -> bool:
    bold = re.escape(f"**{span}**")
    return (
        re.search(rf"(?:\bnot|n't|\bor) {bold}|{bold},? (?:or|is not|isn't)\b", reply) is not None
    )


def _without_article(words: str) -> str:
    return re.sub(r"^(?:the|an?) (?=\S)", "", words)
