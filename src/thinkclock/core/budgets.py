"""A budget: a cap on thinking tokens, `unlimited`, or a provider's effort label."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from thinkclock.core.errors import InputError, quoted

Budget: TypeAlias = int | str | None
"""None stands for trials that do not name their budget."""

UNLIMITED = "unlimited"
NO_THINKING = (0, "none", "off")
EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
MAX_BUDGET = 100_000_000


def parse_budget(text: str, where: str) -> int | str:
    """
    >>> [parse_budget(text, "--budgets") for text in ("256", "256.0", " High ")]
    [256, 256, 'high']
    """
    word = text.strip().lower()
    # Three decimals are refused: "1.000" is a thousand in much of the world.
    number = re.fullmatch(r"(\d{1,9})(?:[.,]0{1,2})?|\d(?:\.\d+)?e\+?0?\d", word)
    if number and (tokens := float(number[1] or word)).is_integer() and tokens <= MAX_BUDGET:
        return int(tokens)
    if re.fullmatch(r"[a-z][a-z0-9_-]{0,39}", word) and word not in {"nan", "inf", "na", "null"}:
        return word
    raise InputError(
        f"{where}: {quoted(text)} is not a budget; use a whole number of tokens with no "
        f"separator (1024), {UNLIMITED}, or an effort label such as low."
    )


def parse_budgets(budgets: str | Iterable[int | str]) -> list[int | str]:
    """The distinct budgets of a list or a comma-separated text, smallest first."""
    items = budgets.split(",") if isinstance(budgets, str) else budgets
    parsed = {parse_budget(str(item), "--budgets") for item in items}
    if not parsed:
        raise InputError("--budgets is empty; give at least one, such as 0,64,256.")
    return sorted(parsed, key=budget_order)


def budget_order(budget: Budget) -> tuple[int, int, str]:
    """A sort key that puts less thinking first."""
    if budget is None or budget in NO_THINKING:
        return 0, 0, str(budget)
    if isinstance(budget, int):
        return 1, budget, ""
    if budget in EFFORTS:
        return 2, EFFORTS.index(budget), ""
    return (4 if budget == UNLIMITED else 3), 0, budget


def budget_name(budget: Budget) -> str:
    return "unnamed" if budget is None else str(budget)


def overshoots(thinking_tokens: Any, budget: Any) -> Any:
    """Whether thinking ran past its cap by more than closing it takes. For numbers or columns."""
    return thinking_tokens > budget * 1.1 + 8


def no_effect(spent: Mapping[int, float]) -> str | None:
    """The verdict, if thinking ran past the smallest budget and as far as under the largest."""
    if len(spent) < 2 or not overshoots(spent[low := min(spent)], low):
        return None
    if spent[low] < 0.8 * spent[high := max(spent)]:
        return None
    return (
        f"The budget has no effect on this server: it thought for {spent[low]:,.0f} tokens at a "
        f"budget of {low}, and for {spent[high]:,.0f} at {high}."
    )


def whole_output(
    prompt: int | None, output: int | None, thinking: int | None, total: int | None
) -> int | None:
    """Output tokens with the thinking, which some servers count inside them and some apart."""
    if not thinking or output is None:
        return output
    apart = thinking > output or total == (prompt or 0) + output + thinking
    return output + thinking * apart
