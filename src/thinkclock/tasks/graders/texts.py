"""The graders for words and for multiple choice: the same words, or the same letter.

Case, spacing and the marks around an answer make no difference.
"""

import re
import unicodedata
from collections.abc import Sequence

from thinkclock.core.tasks import CHOICE_LETTERS, FinalAnswer, Grade, Task
from thinkclock.tasks.graders.prose import (
    MarkedAnswer,
    admits_an_error,
    bold_in,
    content_of,
    is_concluding,
    marks_in,
    maths_in,
    second_thoughts_on,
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
_QUOTATION_MARKS = "\"'`“”„«»\u2018\u2019\u201a\u2039\u203a『』"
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
    bare = words.rstrip(" .!*)" + _QUOTATION_MARKS).lstrip(" *(" + _QUOTATION_MARKS)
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
    question = task.request.prompt
    readings = [answer.text.strip(), *stated_texts(answer.text, question)]
    for mark in marks_in(answer.text)[:1]:
        thoughts = second_thoughts_on(readings[1].strip(" .*"), answer.text[mark.at :])
        later = stated_texts(thoughts, question) if admits_an_error(thoughts) else []
        if later and normalised(readings[1]) not in map(normalised, later):
            return Grade(False, f"{readings[1]} or {later[0]}", ambiguous=True)
    for reading in readings:
        if _without_article(normalised(reading)) == _without_article(normalised(gold)):
            return Grade(True, reading)
    likeliest = readings[1] if len(readings) > 1 else readings[0]
    return Grade(False, likeliest, found=len(likeliest.split()) <= MOST_WORDS_OF_AN_ANSWER)


def stated_texts(reply: str, question: str) -> list[str]:
    """The candidate readings of the answer that a reply commits to, likeliest first.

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


def _readings_of_mark(mark: MarkedAnswer) -> list[str]:
    """The spans of a marked answer that may be the answer itself, likeliest first."""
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
    """Whether a reply negates a bold span, or offers it as one of several alternatives."""
    bold = re.escape(f"**{span}**")
    return (
        re.search(rf"(?:\bnot|n't|\bor) {bold}|{bold},? (?:or|is not|isn't)\b", reply) is not None
    )


def _without_article(words: str) -> str:
    return re.sub(r"^(?:the|an?) (?=\S)", "", words)


_ELISION = r"['\u2019](?!s\b)\w"
"""What follows a capital that is a French word, and no option: C'est, D'après."""
_CIRCLED_NUMBERS = str.maketrans(
    {chr(ord("①") + index): f"({letter})" for index, letter in enumerate(CHOICE_LETTERS[:10])}
)
_LEADING = re.compile(
    r"(?:[(\[*$ ]|\\\()*(?:(?i:option|choice) [(*]*)?"
    # A capital may stand alone, but "a" and "A" followed by a word are only articles.
    r"(?:([A-Za-z])(?=[).:,\]*$\\]|$)(?!\.\w)"
    rf"|([B-HJ-Z]|A(?= (?:is|or|and|because|[-(])))\b(?![+#]|{_ELISION}))"
)
_ANOTHER = re.compile(r"[)\]*]*(?:,| or| and|/) ?[(*]*([A-J])\b(?! [a-z]|')")
_ALONE = re.compile(rf"(?<![\w°'-])(?![AI] (?!is\b)[a-z]|I')([A-J])(?![\w+#-]|{_ELISION})")
_OPTION_LINE = re.compile(r"^[-*( ]*[A-J][).:]", re.MULTILINE)
_IN_BRACKETS = re.compile(r"(?<!\w)\(([a-j])\)")
_BOTH = re.compile(
    r"\b(?:[Bb]oth|[Ee]ither) \(?([A-J])\)? (?:and|or) \(?([A-J])\)? (?:are|is|could)"
    r"(?! (?:not|wrong|incorrect|too))"
)
_APPROVAL = re.compile(r"(?<!not )\b(?:correct|right|best)\b", re.IGNORECASE)
_DENIED_BEFORE = re.compile(r"(?:\bnot|n't|rule out|unlike|than) (?:option |be )?[(*]*$")
_DENIED_AFTER = re.compile(
    r"[)*]* (?:is|(?:and [A-J] )?are|would be) (?:not|wrong|incorrect|false)\b"
)


async def grade_choice(answer: FinalAnswer, gold: str, task: Task) -> Grade:
    """Compare the letter that a reply picks with the gold one."""
    letters = stated_letters(answer.text, task.choices, task.request.prompt)
    if not letters:
        return Grade.not_found()
    if len(letters) > 1:
        return Grade(False, " or ".join(letters), ambiguous=True)
    return Grade(letters.lower() == normalised(gold), letters)


def stated_letters(reply: str, choices: Sequence[str], question: str) -> str | None:
    """The letter that a reply picks, by itself or by its choice's text; `AB` if it offers two."""
    reply = _with_texts_as_letters(reply, choices)
    for mark in marks_in(reply):
        letters = _leading_letters(mark.text) or _letter_of_text(mark.text, choices)
        if letters is not None:
            return _unless_retracted(letters, reply[mark.at :], choices, question)

    # A reply that goes through the options one by one opens with a letter that it does not pick.
    goes_through_options = len(_OPTION_LINE.findall(reply)) > 1
    if goes_through_options:
        return _approved_letter(reply)
    opening = _leading_letters(reply.strip())
    if opening is not None:
        return _unless_retracted(opening, reply, choices, question)
    return _letters_in_prose(reply) or _letter_of_named_choice(reply, choices, question)


def _unless_retracted(letters: str, rest: str, choices: Sequence[str], question: str) -> str:
    """A pick, with any other that the rest of the reply makes when it thinks again."""
    thoughts = second_thoughts_on(letters, rest)
    later = _letters_in_prose(thoughts) or _letter_of_named_choice(thoughts, choices, question)
    return "".join(dict.fromkeys(letters + (later or "")))


def _with_texts_as_letters(reply: str, choices: Sequence[str]) -> str:
    """Replace an option's text, such as "Vitamin C", by its letter, so it is not read as C."""
    # Options are often numbered ①, ② and so on, unless those name the statements that they list.
    if choices and all(choice == choice.translate(_CIRCLED_NUMBERS) for choice in choices):
        reply = reply.translate(_CIRCLED_NUMBERS)
    for letter, choice in zip(CHOICE_LETTERS, choices, strict=False):
        if len(choice) > 1 and _ALONE.search(choice):
            pattern = rf"(?<!\w){re.escape(choice)}(?!\w)"
            reply = re.sub(pattern, f"({letter})", reply, flags=re.IGNORECASE)
    return reply


def _letters_in_prose(reply: str) -> str | None:
    """The last letter in bold; or two that are both offered; or the one that is called correct."""
    reply = _IN_BRACKETS.sub(lambda letter: letter[0].upper(), reply)
    letters = _undenied_letters(reply)
    if not letters:
        return None
    for span in reversed(bold_in(reply)):
        letter = _leading_letters(span)
        if letter in letters:
            return letter
    both = _BOTH.search("".join(sentences_of(reply)[-1:]))
    if both:
        return both[1] + both[2]
    return _approved_letter(reply) or letters[-1]


def _letter_of_named_choice(reply: str, choices: Sequence[str], question: str) -> str | None:
    """The letter of the option whose text a reply gives as its answer."""
    # The prompt lists every option, so only its first part says what the question is about.
    for reading in stated_texts(reply, question.partition("\nA. ")[0]):
        letter = _letter_of_text(reading, choices)
        if letter is not None:
            return letter
    return None


def _leading_letters(text: str) -> str | None:
    """The option letter that opens a text, unless it is called wrong; `AB` for a hedge."""
    text = without_latex_text(text)
    leading = _LEADING.match(text)
    if leading is None or _DENIED_AFTER.match(text, leading.end()):
        return None
    letter = (leading[1] or leading[2]).upper()
    another = _ANOTHER.match(text, leading.end())
    return letter + another[1] if another else letter


def _letter_of_text(text: str, choices: Sequence[str]) -> str | None:
    """The letter of the choice that a text spells out."""
    for letter, choice in zip(CHOICE_LETTERS, choices, strict=False):
        if normalised(choice) == normalised(text):
            return letter
    return None


def _undenied_letters(text: str) -> list[str]:
    """The capitals that stand alone, apart from those that are said to be wrong."""
    letters = []
    for letter in _ALONE.finditer(text):
        before = text[max(0, letter.start() - 24) : letter.start()]
        if not _DENIED_BEFORE.search(before) and not _DENIED_AFTER.match(text, letter.end()):
            letters.append(letter[1])
    return letters


def _approved_letter(reply: str) -> str | None:
    """The letter of the last line that calls one correct, or of a last line that is no option."""
    lines = [line for line in reply.splitlines() if _undenied_letters(line)]
    for line in reversed(lines):
        if _APPROVAL.search(line):
            approving = [each for each in sentences_of(line) if _APPROVAL.search(each)][-1]
            return (_undenied_letters(approving) or _undenied_letters(line))[0]
    if lines and not _OPTION_LINE.match(lines[-1]):
        return _undenied_letters(lines[-1])[-1]
    return None
