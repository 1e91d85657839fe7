"""What a reply used: tokens and time. Clocks are pure functions of it."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]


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
    """

    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    thinking_tokens: int | None = None
    output_tokens: int | None = None
    thinking_estimated: bool = False
    first_token_s: float | None = None
    first_answer_s: float | None = None
    seconds: float | None = None


@dataclass(frozen=True, slots=True)
class PromptCounts:
    """What a server said of a call's prompt when its thinking began. A count it lacks is None.

    A call that is cut never gets its End, so this is all that is ever known of what it read.
    """

    tokens: int | None = None
    cached_tokens: int | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class End:
    """The last event of a call: why it ended, and the server's counts. One it lacks is None.

    Attributes:
        finish: In the words of Chat Completions: `stop`, `length`, `tool_calls`, ...
        prompt_tokens: The tokens read.
        cached_tokens: Those of them that came from the server's cache.
        thinking_tokens: The tokens of thinking.
        output_tokens: The tokens written, thinking included.
        logprobs: The natural logarithm of each written token's probability, if it was asked for.
    """

    finish: str = "stop"
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    thinking_tokens: int | None = None
    output_tokens: int | None = None
    logprobs: tuple[float, ...] = ()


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
    """Output tokens with the thinking, which some servers count inside them and some apart."""
    if not thinking or output is None:
        return output
    exceeds_output = thinking > output
    adds_up_apart = total == (prompt or 0) + output + thinking
    if exceeds_output or adds_up_apart:
        return output + thinking
    return output
