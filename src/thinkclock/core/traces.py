"""A trace: one stretch of thinking, chunk by chunk, so that it can be cut at any point."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from thinkclock.core.requests import Json
from thinkclock.core.usage import End, PromptCounts

NO_THINKING_REMEDY = (
    "Some models think only under their chat template's own system text, so try without yours, or "
    "with one that asks for thinking in its tags; and see that the server has thinking switched "
    "on. A server does not open the thinking for the model, as the embedded engine does."
)
"""What to try when a model leaves its thinking empty. Checks before and after the fact say it."""

_LINE_START = re.compile(r"(?<=\n)(?=[^\n])")
_LIKELY_TOKEN = re.compile(r" ?[A-Za-z]+|\d{1,3}| ?[^\w\s]+\n*|\s+|.")
"""How tokenizers of the GPT-4 kind split a text before they look its pieces up. Most of these
pieces are one token."""


def least_tokens(text: str) -> int:
    """The tokens of a chunk that its server did not count: one, or one for each word.

    Most servers send one token to a chunk. A gateway, or speculative decoding, may send several.
    """
    return max(1, len(text.split()))


def split_into_lines(text: str, tokens: int | None) -> list[tuple[str, int | None]]:
    r"""A chunk's lines, each with its share of the tokens.

    Under speculative decoding a step may end in the middle of a chunk. Split like this, every
    step ends with a chunk, as it does at one token a chunk. The server counts only the whole
    chunk, so each share is an estimate; they add up to its count.

    >>> split_into_lines(" is 12.\n\nNow add", 6)
    [(' is 12.\n\n', 4), ('Now add', 2)]
    """
    if tokens == 1 or text.isspace():
        return [(text, tokens)]
    lines = _LINE_START.split(text)
    if tokens is None:
        return [(line, None) for line in lines]
    if len(lines) == 1 or tokens < len(lines):
        return [(text, tokens)]

    shares: list[tuple[str, int | None]] = []
    pieces = [len(_LIKELY_TOKEN.findall(line)) for line in lines]
    for index, line in enumerate(lines):
        share = round(tokens * pieces[index] / sum(pieces[index:]))
        lines_left = len(lines) - index - 1
        share = max(1, min(share, tokens - lines_left))  # every line has a token
        shares.append((line, share))
        tokens -= share
    return shares


class Chunk(NamedTuple):
    """Some thinking, with all the tokens and seconds that were spent once it had arrived."""

    text: str
    tokens: int
    at_s: float


@dataclass(frozen=True)
class Sequel:
    """How a call went on after its last thinking, when no stop rule had hung up on it.

    Attributes:
        answer: The text of the model's own answer.
        fields: The rest of its message, such as `tool_calls`.
        first_answer_s: When that answer began; None if the call ended without one.
        seconds: When the call ended.
        end: Why it did, and the server's counts for all of it.
    """

    answer: str
    fields: Json
    first_answer_s: float | None
    seconds: float
    end: End


@dataclass
class Trace:
    """The thinking of one call, as it arrived.

    Attributes:
        chunks: The thinking so far.
        estimated: Whether any chunk's tokens were guessed, because the server did not count them.
        sequel: What followed the thinking, if nothing stopped it.
        prompt: What the server said of the call's prompt when the thinking began.
    """

    chunks: list[Chunk] = field(default_factory=list)
    estimated: bool = False
    sequel: Sequel | None = None
    prompt: PromptCounts = field(default_factory=PromptCounts)

    @property
    def has_own_answer(self) -> bool:
        """Whether the model ended the thinking by itself, and went on to answer."""
        return self.sequel is not None and self.sequel.first_answer_s is not None

    @property
    def is_complete(self) -> bool:
        """Whether the model ended the thinking by itself, so that no higher cap would add to it."""
        if self.sequel is None:
            return False
        return self.has_own_answer or self.sequel.end.finish != "length"

    @property
    def text(self) -> str:
        """All of the thinking."""
        return "".join(chunk.text for chunk in self.chunks)

    @property
    def tokens(self) -> int:
        """The tokens of all the thinking."""
        return self.chunks[-1].tokens if self.chunks else 0

    def add(self, text: str, tokens: int | None, at_s: float) -> None:
        """Take in a chunk that holds `tokens` new tokens; None if the server did not say."""
        if tokens is None:
            tokens = least_tokens(text)
            self.estimated = True
        self.chunks.append(Chunk(text, self.tokens + tokens, at_s))
