"""Budgets: how much a model may think, how its reply ends, and a caller's own limit on both.

Left to itself, a model whose thinking was cut often solves the problem again in its answer, so
the budget bounds little. A brief answer prevents that; but a full one, with no thinking at all,
may be the better use of the same time. So the ending is chosen together with the budget.
"""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import total_ordering
from typing import Any

from thinkclock.core.chat import Json, Request
from thinkclock.core.errors import InputError, check_kind, listed, quoted

BOXED_PREFIX = "The answer is \\boxed{"
JSON_PREFIX = "```json\n"
LINE_PREFIX = "Final answer:"

_FENCE = "```"
_FIRST_LINE = re.compile(r"\s*\S.*(?=\n)")

UNLIMITED = "unlimited"
EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
"""The labels whose order is known, least thinking first."""
MAX_BUDGET = 100_000_000

_OFF_LABELS = ("none", "off")
_NUMBER = re.compile(
    # Three decimals are refused: "1.000" is a thousand in much of the world.
    r"(?P<whole>\d{1,9})(?:[.,]0{1,2})?"
    r"|\d(?:\.\d+)?e\+?0?\d"  # as a spreadsheet writes a large number
)
_LABEL = re.compile(r"[a-z][a-z0-9_-]{0,39}")
_MISSING_VALUES = ("nan", "inf", "na", "null")
"""Words that a table has where a budget is missing, and that would otherwise pass as labels."""

EFFORT_TOKENS = {"minimal": 128, "low": 1024, "medium": 8192, "high": 24_576}
"""Each effort label in tokens, to compare it with a numeric budget. Our own convention."""

EFFORT_FIELD = "reasoning_effort"
TOKENS_FIELD = "thinking_token_budget"
_FIELDS = (EFFORT_FIELD, TOKENS_FIELD, "reasoning_budget_tokens", "thinking_budget_tokens")
_NO_LIMIT = (None, -1, "auto", "default")


class Ending(StrEnum):
    """What follows the thinking."""

    BRIEF = "brief"
    """An answer that starts with a prefix, and is stopped as soon as it closes."""
    FULL = "full"
    """The model's own reply, with no prefix."""

    @classmethod
    def parse(cls, written: str, where: str) -> "Ending":
        """Read an ending as a user or a file writes it. `where` names the place, for an error."""
        try:
            return cls(written.strip().lower())
        except ValueError:
            raise InputError(
                f"{where}: {quoted(written)} is not an ending; use brief or full."
            ) from None

    @classmethod
    def parse_list(cls, written: str | Iterable[str], where: str) -> tuple["Ending", ...]:
        """The distinct endings of a list or a comma-separated text."""
        items = written.split(",") if isinstance(written, str) else written
        endings = {cls.parse(str(item), where) for item in items}
        if not endings:
            raise InputError(f"{where} is empty; give brief, full or both.")
        return tuple(sorted(endings))


def brief_length(prefix: str, answer: str) -> int | None:
    r"""The length of the brief answer at the start of `answer`; None if it has not ended yet.

    A brief answer ends when it closes the code fence or brace that `prefix` opened, or else at the
    end of its first line.

    >>> brief_length(BOXED_PREFIX, r"\frac{1}{2}}. To see why")
    12
    >>> brief_length(LINE_PREFIX, " Paris\nIt has been")
    6
    """
    if prefix.count(_FENCE) % 2 == 1:
        before, fence, _ = answer.partition(_FENCE)
        return len(before + fence) if fence else None

    line = _FIRST_LINE.match(answer)
    depth = prefix.count("{") - prefix.count("}")
    if depth > 0:
        for index, character in enumerate(line[0] if line else answer):
            depth += {"{": 1, "}": -1}.get(character, 0)
            if depth == 0:
                return index + 1
    return line.end() if line else None


@total_ordering
@dataclass(frozen=True)
class Budget:
    """How much a model may think: a cap in tokens, a label, or no limit.

    Budgets sort by how much thinking they allow, and print as users write them.

    Attributes:
        tokens: The cap on thinking tokens, if the budget is a number.
        label: A provider's word for an effort, such as `low`. With neither field set, the
            budget is unlimited.
        ending: How the reply goes on after that thinking, if one is chosen. Files and JSON give
            it apart from `value`.

    >>> [str(budget) for budget in sorted([Budget(), Budget(label="low"), Budget(64)])]
    ['64', 'low', 'unlimited']
    """

    tokens: int | None = None
    label: str | None = None
    ending: Ending | None = None

    @classmethod
    def parse(cls, written: int | str, where: str) -> "Budget":
        """Read a budget as a user or a file writes it. `where` names the place, for an error.

        >>> [Budget.parse(text, "here").value for text in ("256", "256.0", " High ")]
        [256, 256, 'high']
        """
        word = str(written).strip().lower()
        number = _NUMBER.fullmatch(word)
        if number:
            tokens = float(number["whole"] or word)
            if tokens.is_integer() and tokens <= MAX_BUDGET:
                return cls(int(tokens))
        if word == UNLIMITED:
            return cls()
        if _LABEL.fullmatch(word) and word not in _MISSING_VALUES:
            return cls(label=word)
        raise InputError(
            f"{where}: {quoted(written)} is not a budget; use a whole number of tokens with no "
            f"separator (1024), {UNLIMITED}, or an effort label such as low."
        )

    @classmethod
    def parse_list(cls, written: str | Iterable[int | str], where: str) -> tuple["Budget", ...]:
        """The distinct budgets of a list or a comma-separated text, smallest first."""
        check_kind(where, written, Iterable, "a text or a list")
        items = written.split(",") if isinstance(written, str) else written
        budgets = {cls.parse(item, where) for item in items}
        if not budgets:
            raise InputError(f"{where} is empty; give at least one, such as 0,64,256.")
        return tuple(sorted(budgets))

    def with_ending(self, ending: str | None) -> "Budget":
        """The same amount of thinking, with the ending of that name, or with none."""
        return replace(self, ending=None if ending is None else Ending(ending))

    @property
    def ending_name(self) -> str | None:
        """The ending as JSON gives it."""
        return None if self.ending is None else self.ending.value

    @property
    def value(self) -> int | str:
        """The amount of thinking as JSON and the public functions give it: a number or a word."""
        if self.tokens is not None:
            return self.tokens
        return self.label or UNLIMITED

    @property
    def is_unlimited(self) -> bool:
        """Whether the model may think for as long as it likes."""
        return self.tokens is None and self.label is None

    @property
    def is_off(self) -> bool:
        """Whether the model may not think at all."""
        return self.tokens == 0 or self.label in _OFF_LABELS

    def __str__(self) -> str:
        if self.ending is None:
            return str(self.value)
        return f"{self.value} {self.ending}"

    def __lt__(self, other: "Budget") -> bool:
        return (self._rank(), self.ending or "") < (other._rank(), other.ending or "")

    def _rank(self) -> tuple[int, int, str]:
        """A sort key: no thinking, then numbers, known labels, other labels, and unlimited."""
        if self.is_off:
            return 0, 0, str(self.value)
        if self.tokens is not None:
            return 1, self.tokens, ""
        if self.label in EFFORTS:
            return 2, EFFORTS.index(self.label), ""
        if self.label is not None:
            return 3, 0, self.label
        return 4, 0, ""


def overshoots(thinking_tokens: Any, cap: Any) -> Any:
    """Whether thinking exceeded its cap by more than 10% plus 8 tokens. For numbers or columns."""
    # A server ends a thought at a convenient token, and counts its closing tag as thinking.
    return thinking_tokens > cap * 1.1 + 8


def no_effect(spent: Mapping[int, float]) -> str | None:
    """A message saying that the server ignores thinking budgets, or None if it obeys them.

    It ignores them if thinking overshoots the smallest cap, and is at least 80% as long there as
    under the largest.

    Args:
        spent: The thinking tokens that it spent under each cap.
    """
    if len(spent) < 2:
        return None
    smallest = min(spent)
    largest = max(spent)
    about_as_long = spent[smallest] >= 0.8 * spent[largest]
    if not (overshoots(spent[smallest], smallest) and about_as_long):
        return None
    return (
        f"The budget has no effect on this server: it thought for {spent[smallest]:,.0f} tokens "
        f"at a budget of {smallest}, and for {spent[largest]:,.0f} at {largest}."
    )


_OFF = Budget(label="none")


def take_ceiling(request: Request) -> tuple[Request, Budget | None]:
    """Strip the caller's own thinking limits from a request, and return the lowest with it.

    They are stripped because a server might let them override the budget that we send.

    >>> request, ceiling = take_ceiling(Request([], extra={"reasoning": {"effort": "low"}}))
    >>> request.extra, str(ceiling)
    ({}, 'low')
    """
    extra = dict(request.extra)
    written = [extra.pop(name, None) for name in _FIELDS]
    if isinstance(extra.get("reasoning"), dict):
        written += _take_from_reasoning(extra)
    if isinstance(extra.get("thinking"), dict) and tokens_in(extra["thinking"]) is not None:
        written.append(tokens_in(extra.pop("thinking")))
    limits = [limit for limit in map(_limit, written) if limit is not None]
    return replace(request, extra=extra), min(limits, key=most_tokens, default=None)


def tokens_in(thinking: Json) -> Any:
    """The token limit in an Anthropic or DeepSeek `thinking` object: 0 if disabled, or None."""
    # `between_tools` is how the Claude models that refuse `disabled` turn their thinking off.
    is_off = thinking.get("type") in ("disabled", "between_tools")
    return 0 if is_off else thinking.get("budget_tokens")


def most_tokens(budget: Budget) -> float:
    """A budget in tokens. Labels go by EFFORT_TOKENS; any other, like unlimited, is infinite."""
    if budget.is_off:
        return 0
    if budget.tokens is not None:
        return budget.tokens
    return EFFORT_TOKENS.get(budget.label or "", math.inf)


def effort_within(effort: Budget, ceiling: Budget) -> Budget:
    """Clamp an effort label to the highest one that `ceiling` allows.

    >>> [str(effort_within(Budget(label="high"), Budget(n))) for n in (0, 2000, 30_000)]
    ['none', 'low', 'high']
    """
    if ceiling.label is not None:
        lower = min(replace(effort, ending=None), ceiling)
    elif most_tokens(effort) <= most_tokens(ceiling):
        lower = effort
    else:
        # Few models take "minimal", so it is sent only where the caller has named it.
        fitting = [Budget(label=label) for label in ("low", "medium", "high")]
        fitting = [each for each in fitting if most_tokens(each) <= most_tokens(ceiling)]
        lower = max(fitting, default=_OFF)
    return replace(lower, ending=effort.ending)


def _take_from_reasoning(extra: Json) -> list[Any]:
    """Remove and return the limits in a `reasoning` object, as OpenRouter writes it."""
    reasoning = dict(extra.pop("reasoning"))
    written = [reasoning.pop("effort", None), reasoning.pop("max_tokens", None)]
    if reasoning.get("enabled") is False:
        del reasoning["enabled"]
        written.append(_OFF.label)
    if reasoning:
        extra["reasoning"] = reasoning
    return written


def _limit(written: object) -> Budget | None:
    """Parse one thinking limit from a request. None if the value means no limit, as -1 does."""
    if written in _NO_LIMIT:
        return None
    if type(written) is int and written >= 0:
        return Budget(min(written, MAX_BUDGET))
    labels = (_OFF.label, *EFFORTS)
    if str(written).lower() not in labels:
        raise InputError(
            f"The request limits its thinking to {quoted(written)}; use a whole number of tokens, "
            f"or one of {listed(labels)}."
        )
    return Budget(label=str(written).lower())
