"""Probes: brief answers forced partway through the thinking, to measure the model's confidence.

Measuring, fitting and serving all share this module's probe schedule and confidence formula.
"""

import inspect
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from statistics import fmean
from typing import Protocol

from thinkclock.core.chat import Request, ToolCall, calls_text
from thinkclock.core.errors import InputError, quoted
from thinkclock.core.reply import Chunk

PROBE_TOKENS = 24
"""The cap on a probe's output tokens. A probe that hits it gets a confidence of 0."""
STRUCTURED_PROBE_TOKENS = 128
"""The same for a probe that is a whole tool call or JSON answer."""
LEAST_SPACING = 64
"""Probes are at least this many tokens of thinking apart, and the first comes no sooner."""
SPACING_SHARE = 1 / 8
"""In a long trace the spacing is this share of the thinking so far, so it grows geometrically."""

_ROUNDING = 1e-3
"""The tolerance for a logprob that rounding has put just above 0."""
_BLANK_LINE = "\n\n"
_STRUCTURE_OR_VALUE = re.compile(
    r"""
    "(?:[^"\\]|\\.)*+"\s*:         # a key
    | <[^<>]*>                     # a tag, such as <tool_call>
    | ```\w*                       # a code fence
    | "(?P<text>(?:[^"\\]|\\.)*+)"
    | (?P<word>[^\s{}\[\],:"<>`]+)  # a number, true, false or null
    """,
    re.VERBOSE | re.DOTALL,
)


@dataclass(frozen=True)
class Probe:
    """What a model would answer if its thinking ended at one step.

    Attributes:
        thinking_tokens: How much it had thought by then.
        answer: Its brief answer, without the words around it: `42`, and not `\\boxed{42}`. For a
            schema it is the JSON, and for a tool call `name(arguments)`.
        confidence: The mean probability of that answer's tokens; 0 if it is empty or unfinished.
            In JSON or a tool call, only the values count.
    """

    thinking_tokens: int
    answer: str
    confidence: float


class StopRule(Protocol):
    """Decides from a request's probes whether its thinking may stop. A plain function will do.

    It must not keep state between calls: one rule serves many requests at once, and is replayed
    on stored probes too.
    """

    def __call__(self, probes: Sequence[Probe], /) -> bool:
        """Whether to stop now, and answer from the last probe's step.

        Args:
            probes: The request's probes so far, in order. There is at least one.
        """
        ...


@dataclass(frozen=True)
class Above:
    """The stop rule that is sure of a probe whose confidence is above a threshold."""

    threshold: float

    def __call__(self, probes: Sequence[Probe], /) -> bool:
        return probes[-1].confidence > self.threshold


def says_stop(rule: StopRule, probes: Sequence[Probe]) -> bool:
    """Ask a rule. What it returns is checked, since a word such as "no" would count as true."""
    verdict = rule(probes)
    if isinstance(verdict, str):
        raise InputError(f"`stop_rule` returned {quoted(verdict)}; return True or False.")
    return bool(verdict)


def check_stop_rule(rule: object, where: str) -> None:
    """Refuse what cannot be called as a stop rule. `where` names the setting."""
    if not _is_plain_function_of_one_argument(rule):
        raise InputError(
            f"{where} is {quoted(repr(rule))}; give a plain function of a request's probes that "
            "returns whether to stop, such as lambda probes: probes[-1].confidence > 0.95."
        )


def _is_plain_function_of_one_argument(rule: object) -> bool:
    if isinstance(rule, type) or not callable(rule) or inspect.iscoroutinefunction(rule):
        return False
    try:
        inspect.signature(rule).bind([])
    except TypeError:
        return False
    except ValueError:
        return True  # some functions that are written in C have no signature
    return True


def most_probe_tokens(request: Request) -> int:
    """The cap on each of a request's probes."""
    if not request.is_structured:
        return PROBE_TOKENS
    # Such a probe may become the reply, so the caller's own cap holds for it.
    return min(STRUCTURED_PROBE_TOKENS, request.max_tokens or STRUCTURED_PROBE_TOKENS)


def bare_answer(brief_answer: str, prefix: str, calls: Sequence[ToolCall] = ()) -> str:
    r"""A probe's tool calls; or else its text, without the prefix and what closes that.

    >>> bare_answer(r"The answer is \boxed{\frac{1}{2}}", r"The answer is \boxed{")
    '\\frac{1}{2}'
    """
    if calls:
        return calls_text(calls)
    written = brief_answer.removeprefix(prefix).strip()
    if prefix.count("{") > prefix.count("}"):
        written = written.removesuffix("}")
    return written.removesuffix("```").strip()


def next_probe_from(last_probed_tokens: int) -> int:
    """The thinking tokens at which the next probe is due. Pass 0 for the first probe.

    The probe is made at the first end of a reasoning step (a blank line) from there on.

    >>> next_probe_from(0), next_probe_from(100), next_probe_from(4000)
    (64, 164, 4500)
    """
    spacing = max(LEAST_SPACING, int(last_probed_tokens * SPACING_SHARE))
    return last_probed_tokens + spacing


def ends_step(chunks: Sequence[Chunk], index: int) -> bool:
    """Whether a chunk completes a blank line, whose first half may be in the chunk before."""
    before = chunks[index - 1].text[-1:] if index > 0 else ""
    return _BLANK_LINE in before + chunks[index].text


def probe_places(chunks: Sequence[Chunk]) -> list[int]:
    """The positions, in thinking tokens, at which a complete trace is probed."""
    places = []
    due_tokens = next_probe_from(0)
    for index, chunk in enumerate(chunks):
        if chunk.tokens >= due_tokens and ends_step(chunks, index):
            places.append(chunk.tokens)
            due_tokens = next_probe_from(chunk.tokens)
    return places


def most_probe_places(thinking_tokens: int) -> int:
    """The most probes that a trace of this length can get, with the one at its end."""
    count = 0
    tokens = 0
    while tokens < thinking_tokens:
        tokens = next_probe_from(tokens)
        count += 1
    return count


def confidence_of(logprobs: Sequence[float], finish: str) -> float | None:
    """The mean probability of a probe's tokens (Yang et al. 2025, DEER); None if it is unknown.

    Args:
        logprobs: The natural logarithm of each token's probability.
        finish: Why the probe ended. One that ran into its cap has no answer to be sure of.
    """
    # A server may send null, NaN, or the probabilities themselves. Treat those as unknown.
    is_valid = all(each is not None and each <= _ROUNDING for each in logprobs)
    if not logprobs or not is_valid:
        return None
    if finish == "length":
        return 0.0
    return min(1.0, fmean(math.exp(each) for each in logprobs))


def logprobs_of_values(logprobs: Sequence[float], token_texts: Sequence[str]) -> list[float]:
    """The logprobs of the tokens that spell the values in some JSON or a tool call.

    Keys and braces follow from the schema, and say nothing of how sure the model is. A tool's
    name is a value.

    >>> logprobs_of_values([-0.1, -0.2, -0.3, -0.4, -0.5], ['{"', 'total', '":', ' 18', '}'])
    [-0.4]
    """
    is_value = bytearray(sum(map(len, token_texts)))
    for match in _STRUCTURE_OR_VALUE.finditer("".join(token_texts)):
        if match.lastgroup is not None:
            start, end = match.span(match.lastgroup)
            is_value[start:end] = [True] * (end - start)
    spans = pairwise(accumulate(map(len, token_texts), initial=0))
    return [
        logprob
        for logprob, (start, end) in zip(logprobs, spans, strict=True)
        if any(is_value[start:end])
    ]
