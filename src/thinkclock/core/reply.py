"""What a model gives back: its trace of thinking, its reply, and the usage of both."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from thinkclock.core.chat import Json, ToolCall, tool_calls_of

Floats: TypeAlias = NDArray[np.float64]

_LONGEST_NAME = 200
_LINE_START = re.compile(r"(?<=\n)(?=[^\n])")
_LIKELY_TOKEN = re.compile(r" ?[A-Za-z]+|\d{1,3}| ?[^\w\s]+\n*|\s+|.")
"""Approximates GPT-4's pre-tokenizer. Most of its matches are one token each."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Usage:
    """The tokens and the time that one reply took, over all the calls that it needed.

    A count or a time that is not known is None, never 0. Times run from the first request.

    Attributes:
        prompt_tokens: Tokens read. A forced answer reads the prompt and the thinking again.
        cached_tokens: Those of the prompt tokens that the server said it took from its cache.
        thinking_tokens: Tokens of thinking, whether or not the server showed them.
        output_tokens: Tokens written: the thinking and the answer together.
        thinking_estimated: Whether the thinking was counted in chunks, for want of a count.
        first_token_s: When the first token came, of thinking or of the answer.
        first_answer_s: When the first token of the answer came.
        seconds: When the last token came.
        abandoned_tokens: The most that is billed beyond `output_tokens`, by a provider that goes
            on with a call after it has been hung up on.
        cache_write_tokens: Those of the prompt tokens that were written to a cache at a premium.
        long_cache_write_tokens: Those of these that are kept for an hour, at a higher one.
    """

    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    thinking_tokens: int | None = None
    output_tokens: int | None = None
    thinking_estimated: bool = False
    first_token_s: float | None = None
    first_answer_s: float | None = None
    seconds: float | None = None
    abandoned_tokens: int = 0
    cache_write_tokens: int | None = None
    long_cache_write_tokens: int | None = None


@dataclass(frozen=True, slots=True)
class PromptCounts:
    """What a server said of a call's prompt when its thinking began. A count it lacks is None.

    A call that is cut never gets its End, so this is all that is ever known of what it read.
    """

    tokens: int | None = None
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    long_cache_write_tokens: int | None = None


class Identity(NamedTuple):
    """What a server calls the model that wrote a reply. It changes when that is upgraded.

    Attributes:
        model: The reply's `model`.
        fingerprint: Its `system_fingerprint`. vLLM gives that only in a call's last chunk.
    """

    model: str | None = None
    fingerprint: str | None = None

    def updated(self, model: object, fingerprint: object) -> "Identity":
        """With each part that a server has just given. Anything but a text is ignored."""
        return Identity(_name_in(model) or self.model, _name_in(fingerprint) or self.fingerprint)

    def differs_from(self, other: "Identity", *, is_hosted: bool) -> bool:
        """Whether a part that both have differs. A hosted model has many fingerprints at once."""
        pairs = list(zip(self, other, strict=True))[: 1 if is_hosted else None]
        return any(one and another and one != another for one, another in pairs)

    def __str__(self) -> str:
        return " ".join(filter(None, self))


def _name_in(value: object) -> str | None:
    return value[:_LONGEST_NAME] if isinstance(value, str) else None


@dataclass(frozen=True, slots=True, kw_only=True)
class End:
    """The last event of a call: why it ended, and the server's counts. An unknown count is None.

    Attributes:
        finish: In the words of Chat Completions: `stop`, `length`, `tool_calls`, ...
        prompt_tokens: The tokens read.
        cached_tokens: Those of them that came from the server's cache.
        thinking_tokens: The tokens of thinking.
        output_tokens: The tokens written, thinking included.
        logprobs: The natural logarithm of each written token's probability; empty if not asked for.
        token_texts: The text of each of those tokens. Without them, a tool call or a JSON answer
            has no confidence.
        identity: The server's own `model` and `system_fingerprint`.
        cache_write_tokens: Those of the prompt tokens that were written to a cache at a premium.
        long_cache_write_tokens: Those of these that are kept for an hour, at a higher one.
    """

    finish: str = "stop"
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    thinking_tokens: int | None = None
    output_tokens: int | None = None
    logprobs: tuple[float, ...] = ()
    token_texts: tuple[str, ...] = ()
    identity: Identity = field(default_factory=Identity)
    cache_write_tokens: int | None = None
    long_cache_write_tokens: int | None = None


@dataclass(frozen=True)
class UsageColumns:
    """The usage of many trials at once, as the planner holds it. What is not known is NaN."""

    output_tokens: Floats
    seconds: Floats

    @classmethod
    def of_tokens(cls, output_tokens: Floats) -> "UsageColumns":
        """Trials that were never run, so that only their tokens are known."""
        return cls(output_tokens, np.full_like(output_tokens, np.nan))


def whole_output(
    prompt: int | None, output: int | None, thinking: int | None, total: int | None
) -> int | None:
    """Output tokens including thinking, whether or not the server's own count includes it."""
    if not thinking or output is None:
        return output
    exceeds_output = thinking > output
    adds_up_apart = total == (prompt or 0) + output + thinking
    if exceeds_output or adds_up_apart:
        return output + thinking
    return output


@dataclass(frozen=True)
class Reply:
    """A model's thinking and its answer, with what they took.

    Attributes:
        thinking: The thinking, as far as the server showed it.
        answer: The text of the answer.
        usage: The tokens and the time.
        finish: Why the answer ended, in the words of Chat Completions: `stop`, `length`, ...
        forced: Whether a stop rule ended the thinking, and not the model or its server.
        fields: The rest of the assistant's message, such as `tool_calls` or `refusal`.
        logprobs: The logarithm of each token's probability in a brief answer, if the server says.
        identity: What the server calls its model.
    """

    thinking: str
    answer: str
    usage: Usage
    finish: str
    forced: bool
    fields: Mapping[str, Any] = field(default_factory=dict)
    logprobs: tuple[float, ...] = ()
    identity: Identity = field(default_factory=Identity)

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        """The tools that the model called, in order."""
        return tool_calls_of(self.fields)


def least_tokens(text: str) -> int:
    """A lower bound on a chunk's tokens, if the server gave no count: one a word, at least 1.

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
    """A streamed piece of thinking, with the cumulative tokens and seconds at its arrival."""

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
        """Append a chunk that holds `tokens` new tokens; None if the server gave no count."""
        if tokens is None:
            tokens = least_tokens(text)
            self.estimated = True
        self.chunks.append(Chunk(text, self.tokens + tokens, at_s))
