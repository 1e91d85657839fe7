"""The grader for multiple choice: the same letter."""

import re
from collections.abc import Sequence

from thinkclock.core.tasks import CHOICE_LETTERS, FinalAnswer, Grade, Task
from thinkclock.tasks.graders.prose import bold_in, marks_in, sentences_of, without_latex_text
from thinkclock.tasks.graders.texts import normalised, stated_texts

_LEADING = re.compile(
    r"(?:[(\[*$ ]|\\\()*(?:(?i:option|choice) \(?)?"
    # A capital may stand alone, but "a" and "A" followed by a word are only articles.
    r"(?:([A-Za-z])(?=[).:,\]*$\\]|$)(?!\.\w)"
    r"|([B-HJ-Z]|A(?= (?:is|or|and|because|[-(])))\b(?![+#]))"
)
_ANOTHER = re.compile(r"[)\]*]*(?:,| or| and|/) ?[(*]*([A-J])\b(?! [a-z]|')")
_ALONE = re.compile(r"(?<![\w°'-])(?![AI] (?!is\b)[a-z]|I')([A-J])(?![\w+#-])")
_OPTION_LINE = re.compile(r"^[-*( ]*[A-J][).:]", re.MULTILINE)
_IN_BRACKETS = re.compile(r"(?<!\w)\(([a-j])\)")
_BOTH = re.compile(
    r"\b(?:[Bb]oth|[Ee]ither) \(?([A-J])\)? (?:and|or) \(?([A-J])\)? (?:are|is|could)"
    r"(?! (?:not|wrong|incorrect|too))"
)
_APPROVAL = re.compile(r"(?<!not )\b(?:correct|right|best)\b", re.IGNORECASE)
_DENIED_BEFORE = re.compile(r"(?:\bnot|n't|rule out|unlike|than) (?:option |be )?[(*]*$")
_DENIED_AFTER = re.compile(r"[)*]* (?:is|are|would be) (?:not|wrong|incorrect|false)\b")


async def grade_choice(answer: FinalAnswer, gold: str, task: Task) -> Grade:
    """Compare the letter that a reply picks with the gold one."""
    letter = stated_choice(answer.text, task.choices, task.request.prompt)
    if letter is None:
        return Grade.not_found()
    return Grade(letter.lower() == normalised(gold), letter)


def stated_choice(reply: str, choices: Sequence[str], question: str) -> str | None:
    """The letter that a reply picks, by itself or by its choice's text; `A or B` if it hedges."""
    reply = _with_texts_as_letters(reply, choices)
    for mark in marks_in(reply):
        letter = _leading_letter(mark.text) or _letter_of_text(mark.text, choices)
        if letter is not None:
            return letter

    # A reply that goes through the options one by one opens with a letter that it does not pick.
    goes_through_options = len(_OPTION_LINE.findall(reply)) > 1
    if goes_through_options:
        return _approved_letter(reply)
    return _letter_in_prose(reply) or _letter_of_named_choice(reply, choices, question)


def _with_texts_as_letters(reply: str, choices: Sequence[str]) -> str:
    """A reply in which an option such as "Vitamin C" is its own letter, and no longer a C."""
    for letter, choice in zip(CHOICE_LETTERS, choices, strict=False):
        if len(choice) > 1 and _ALONE.search(choice):
            pattern = rf"(?<!\w){re.escape(choice)}(?!\w)"
            reply = re.sub(pattern, f"({letter})", reply, flags=re.IGNORECASE)
    return reply


def _letter_in_prose(reply: str) -> str | None:
    """The letter that opens a reply; or the last in bold; or the one that it calls correct."""
    opening = _leading_letter(reply.strip())
    if opening is not None:
        return opening
    reply = _IN_BRACKETS.sub(lambda letter: letter[0].upper(), reply)
    letters = _undenied_letters(reply)
    if not letters:
        return None
    for span in reversed(bold_in(reply)):
        letter = _leading_letter(span)
        if letter in letters:
            return letter
    both = _BOTH.search("".join(sentences_of(reply)[-1:]))
    if both:
        return f"{both[1]} or {both[2]}"
    return _approved_letter(reply) or letters[-1]


def _letter_of_named_choice(reply: str, choices: Sequence[str], question: str) -> str | None:
    # The prompt lists every option, so only its first part says what the question is about.
    for reading in stated_texts(reply, question.partition("\nA. ")[0]):
        letter = _letter_of_text(reading, choices)
        if letter is not None:
            return letter
    return None


def _leading_letter(text: str) -> str | None:
    text = without_latex_text(text)
    leading = _LEADING.match(text)
    if leading is None or _DENIED_AFTER.match(text, leading.end()):
        return None
    letter = (leading[1] or leading[2]).upper()
    another = _ANOTHER.match(text, leading.end())
    return f"{letter} or {another[1]}" if another else letter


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
