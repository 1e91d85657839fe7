"""Where a reply states its answer: in a box or tags that mark it, or else in its sentences."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from thinkclock.core.tasks import up_to_closing_brace

_BOX = re.compile(r"\\(?:boxed|fbox)\s?\{")
_LONGEST_MARK = 2000
_MOST_MARKS = 20
"""Limits the marked answers that are read, since a model stuck in a loop may write thousands."""
_TAGS = re.compile(r"<answer>([^<]*(?:<(?!/?answer>)[^<]*)*)</answer>", re.IGNORECASE)
_HASHES = re.compile(r"(?<!#)#### ?(\S[^\n]*)\s*\Z")
"""GSM8K's mark. Anywhere but on the last line, the same four hashes are a Markdown heading."""
_PHRASE = re.compile(
    r"\banswer(?: to [^.:\n]{1,80}?)?\**(?: is(?![a-z])| would be\b| should be\b| ?[:=])"
    r"|^[#* ]{1,8}(?:final )?answer[* ]*$",  # a heading, with the answer on the line below
    re.IGNORECASE | re.MULTILINE,
)
_BEFORE_THE_VALUE = re.compile(
    r"(?:[\s:]|\*\*(?=[\s:])|(?:therefore|thus|indeed|simply|clearly)\b,?){0,40}", re.IGNORECASE
)
_SUPPOSING = re.compile(r"\b(?:if|whether|suppose|assum\w+|unless)\b[^.,\n]*$", re.IGNORECASE)
"""In "if the answer is 41, then", nothing is claimed."""
_REMARK = re.compile(
    r"(?:not|verified|confirmed|checked|supported|based|derived|obtained|found|calculated|"
    r"consistent|reasonable|as follows|(?:in)?correct(?= \w))\b",
    re.IGNORECASE,
)
"""In "the answer is verified by", something is said about the answer, and none is given."""
_DISPLAY = re.compile(r"\\\[.*?\\\]|\$\$.*?\$\$", re.DOTALL)

_HEADING_LINE = re.compile(r"^ {0,3}#{1,6} .*$", re.MULTILINE)
_LIST_OR_STEP_MARK = re.compile(
    r"^[ \t>]*(?:[-*•] +|\d{1,2}[.)] +(?=\S))?(?:\**step \d+[.:]?\**:?)?",
    re.IGNORECASE | re.MULTILINE,
)
_SENTENCE_BREAK = re.compile(r"(?<=[.!?])\s+|\n+")
_BOLD = re.compile(r"\*\*(?=\S)([^*\n]{1,200})\*\*(:?)")
_DELIMITED_MATHS = re.compile(
    r"\\\((.{1,500}?)\\\)|\\\[(.{1,500}?)\\\]|\$\$(.{1,500}?)\$\$"
    # As in Pandoc, so that the signs in "$5 and $6" are money.
    r"|(?<!\\)\$(?=\S)((?:\\\$|[^$\n]){1,500}?)(?<=[^\s\\])\$(?!\d)",
    re.DOTALL,
)
_CHECK = re.compile(
    r"(?:^|(?<=[.!?] ))[#*_ (>-]{0,8}"
    r"(?:(?:let me|let's|let us|we can|you can|to|as a|quick|sanity|double)[ -]){0,3}"
    r"(?:check|checking|verify|verifying|verification|confirm|note)\b",
    re.IGNORECASE | re.MULTILINE,
)
_SECOND_THOUGHTS = re.compile(r"\b(?:wait|actually|mistake|oops|correction|sorry)\b", re.IGNORECASE)
_BETWEEN_TWO_BOXES = re.compile(
    r"(?:[\s$*]|\\[][(),;]|\\q?quad){0,20}(?:,? ?(?:or|and)|[,;])"
    r"(?:[\s$*]|\\[][(),;]|\\q?quad|\w{1,3} ?=){0,20}"
)
_OR_AN_INTEGER = re.compile(r"(?:\$|\\\))?,? or \$?(\d{1,99})\$?(?:\.(?!\d)|$)")
_RECONSIDERING = re.compile(
    r"(?:^|(?<=[.!?$*] ))[*_ (]{0,8}(?:\w{1,4},? )?"
    r"(?:wait(?=[,.:!—]| no| a )|hold on|hang on|actually|oops|sorry|correction|my mistake"
    r"|I (?:made an? (?:mistake|error)|was wrong|forgot)|that(?:'s| is) (?:wrong|not right))\b",
    re.IGNORECASE | re.MULTILINE,
)
_ADMISSION = re.compile(
    r"(?<!no )\b(?:mistake|wrong|incorrect|forgot|missed|oops|correction|should be|instead"
    r"|wait,? no|no,? wait)\b",
    re.IGNORECASE,
)
_CONCLUDING = re.compile(r"[*_ ]*(?:so|therefore|thus|hence|in total|overall)\b", re.IGNORECASE)


class MarkedAnswer(NamedTuple):
    """Something that a reply marks as its answer.

    Attributes:
        at: Where in the reply it starts.
        text: What is marked.
        is_exact: Whether `text` is the answer and nothing else. If not, it is the rest of a line,
            which starts with the answer and may go on to explain it.
        is_several: Whether `text` lists the contents of boxes that stand side by side.
    """

    at: int
    text: str
    is_exact: bool
    is_several: bool = False


def marks_in(reply: str) -> list[MarkedAnswer]:
    """A reply's marks, last first: a reply that changes its mind commits to its last word.

    >>> [mark.text for mark in marks_in(r"\\boxed{41}. No: the answer is 42, as 6 x 7 shows.")]
    ['42, as 6 x 7 shows.', '41']
    """
    marks = [*_boxes(reply), *_phrases(reply)]
    marks += [
        MarkedAnswer(tags.start(), tags[1].strip(), is_exact=True) for tags in _TAGS.finditer(reply)
    ]
    hashes = _HASHES.search(reply[-_LONGEST_MARK:])
    if hashes and not _is_heading(hashes[1]):
        marks.append(MarkedAnswer(len(reply) - len(hashes[0]), hashes[1].strip(), is_exact=True))
    return sorted((mark for mark in marks if mark.text), reverse=True)[:_MOST_MARKS]


def _boxes(reply: str) -> Iterator[MarkedAnswer]:
    """The contents of the last few LaTeX boxes. Those joined by "or" or "and" are one answer."""
    rows: list[tuple[int, list[str]]] = []
    end = 0
    for opening in list(_BOX.finditer(reply))[-_MOST_MARKS:]:
        content = up_to_closing_brace(reply[opening.end() : opening.end() + _LONGEST_MARK])
        if not content:
            continue
        gap = without_latex_text(reply[end : opening.start()])
        if not rows or not _BETWEEN_TWO_BOXES.fullmatch(" ".join(gap.split())):
            rows.append((opening.start(), []))
        rows[-1][1].append(content.strip())
        end = opening.end() + len(content) + 1
        # After a fraction, "or 0.33" would only be the same value in another form.
        unboxed = _OR_AN_INTEGER.match(reply, end)
        if unboxed and content.isdigit():
            rows[-1][1].append(unboxed[1])
    for at, contents in rows:
        distinct = dict.fromkeys(contents)
        yield MarkedAnswer(at, ", ".join(distinct), is_exact=True, is_several=len(distinct) > 1)


def _phrases(reply: str) -> Iterator[MarkedAnswer]:
    """The text after each phrase such as "the answer is", unless it is a supposition or remark."""
    for phrase in _PHRASE.finditer(reply):
        before = reply[max(0, phrase.start() - 80) : phrase.start()]
        after = reply[phrase.end() : phrase.end() + _LONGEST_MARK]
        after = _BEFORE_THE_VALUE.sub("", after, count=1)
        if _SUPPOSING.search(before) or _REMARK.match(after):
            continue
        display = _DISPLAY.match(after)
        line = display[0] if display else after.partition("\n")[0]
        yield MarkedAnswer(phrase.start(), line.strip(), is_exact=False)


def _is_heading(text: str) -> bool:
    """Whether the text after #### is a Markdown heading, and not a GSM8K-style answer."""
    return (
        re.match(r"(?:step|part|check|answer|final)\b|\d+\.\s+\w", text, re.IGNORECASE) is not None
    )


def second_thoughts_on(answer: str, rest: str) -> str:
    """What a reply says once it doubts its answer; empty if it does not, or only checks it.

    Args:
        answer: The answer that the reply gave.
        rest: The reply from that answer on.

    >>> second_thoughts_on("12", "12. Wait, it is 14.")
    'Wait, it is 14.'
    >>> second_thoughts_on("12", "12. Wait, is it? Yes, 12 / 3 = 4.")
    ''
    """
    doubt = _RECONSIDERING.search(rest, 1)
    if doubt is None:
        return ""
    thoughts = rest[doubt.start() :]
    is_upheld = mentions(thoughts, answer) and not admits_an_error(thoughts)
    return "" if is_upheld else thoughts


def admits_an_error(thoughts: str) -> bool:
    """Whether a reply's second thoughts say that it was wrong."""
    return _ADMISSION.search(thoughts) is not None


def mentions(text: str, answer: str) -> bool:
    """Whether a text has an answer in it, other than as a part of a longer word or number."""
    whole = rf"(?<![A-Za-z\d])(?<!\d[.,]){re.escape(answer)}(?![.,]?\d)(?!(?<=[A-Za-z])[A-Za-z])"
    return re.search(whole, text) is not None


def without_closing_check(reply: str) -> str:
    """A reply up to the check or note that it ends with, whose figures are not its answer.

    A check that leads to second thoughts, or on to a conclusion, is part of the working.

    >>> without_closing_check("It is 391. Check: 391 / 17 = 23.")
    'It is 391. '
    """
    for check in _CHECK.finditer(reply):
        before = reply[: check.start()]
        after = reply[check.start() :]
        if not re.search(r"\d", before):
            continue
        if _SECOND_THOUGHTS.search(after) or any(map(is_concluding, sentences_of(after))):
            return reply
        return before
    return reply


def sentences_of(text: str) -> list[str]:
    """The sentences and lines of a text, without its headings, bullets and step numbers."""
    # Displayed maths often spans lines, and is one statement all the same.
    text = _DELIMITED_MATHS.sub(lambda maths: " ".join(maths[0].split()), text)
    body = _HEADING_LINE.sub("", text)
    if not body.strip():
        body = text.lstrip("# ")
    body = _LIST_OR_STEP_MARK.sub("", body)
    return [sentence.strip() for sentence in _SENTENCE_BREAK.split(body) if sentence.strip()]


def is_concluding(sentence: str) -> bool:
    """Whether a sentence opens with a word such as "therefore"."""
    return _CONCLUDING.match(sentence) is not None


def bold_in(text: str) -> list[str]:
    """The spans in bold, apart from labels such as **Total:**."""
    spans = _BOLD.findall(text)
    return [span for span, colon in spans if not colon and not span.rstrip().endswith(":")]


def maths_in(text: str) -> list[re.Match[str]]:
    """The spans between LaTeX's delimiters. `content_of` gives what is inside one."""
    return list(_DELIMITED_MATHS.finditer(text))


def content_of(maths: re.Match[str]) -> str:
    """A span of maths without its delimiters."""
    return "".join(maths.groups("")).strip()


def without_maths_delimiters(text: str) -> str:
    """A text in which each span of maths is replaced by its content."""
    return _DELIMITED_MATHS.sub(content_of, text)


def without_latex_text(text: str) -> str:
    r"""A text with the commands that only set its type removed.

    >>> without_latex_text(r"\text{\textbf{New} York}")
    'New York'
    """
    wrapper = r"\\(?:text|textbf|textit|textrm|mathrm|mathbf|mbox)\s?\{([^{}]*)\}"
    for _ in range(3):  # they nest
        text = re.sub(wrapper, r"\1", text)
    return text.replace("\\ ", " ")
