"""What the readers of all harnesses share: choosing a score, and adding up what a model spent."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from thinkclock.core.errors import InputError, listed, quoted, suggestion
from thinkclock.core.notices import Note, Notice
from thinkclock.formats.cells import Table
from thinkclock.formats.tables import from_records
from thinkclock.formats.trials import trial_columns

_FULL_MARKS_TOLERANCE = 1e-6
"""A score this close to 1 is full marks, as in tau-bench's own pass^k."""


@dataclass
class Results:
    """The trials that have been read from one file of a harness.

    Attributes:
        path: The file.
        suite: The evaluation's name. It becomes the scenario where there are several.
        records: The trials, keyed by the names of our columns.
        notes: How the figures were taken, in sentences for the user.
        warnings: What may be wrong with them.
        trial_warnings: What may be wrong with some of the trials, and with how many.
    """

    path: Path
    suite: str | None = None
    records: list[dict[str, Any]] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    warnings: list[Notice] = field(default_factory=list)
    trial_warnings: Counter[Notice] = field(default_factory=Counter)

    def note(self, sentence: str) -> None:
        """Say how the figures were taken, once however many trials it holds for."""
        if sentence not in self.notes:
            self.notes.append(sentence)

    def warn_of_trial(self, warning: Notice) -> None:
        """Count one more trial under a warning. The file's name and the count are added to it."""
        self.trial_warnings[warning] += 1

    def choose_score(self, names: Sequence[str], asked: str | None) -> str | None:
        """The name of the score to use, or None if nothing was scored.

        Args:
            names: The file's scores. A name is a scorer or a filter, perhaps with a metric after
                a comma.
            asked: A whole name or either part of one. With None, the first name is chosen.
        """
        fitting = [name for name in names if asked in (None, name, *name.split(","))]
        if asked and not fitting:
            raise InputError(
                f"`score`: {self.path} has no {quoted(asked)}; use one of "
                f"{listed(map(quoted, names))}.{suggestion(asked, names)}"
            )
        if not fitting:
            return None
        chosen = fitting[0]
        others = [quoted(name) for name in names if name != chosen]
        if others:
            self.notes.append(
                f"The score is {quoted(chosen)}; `score` can choose {listed(others)}."
            )
        return chosen

    def add(self, score: Any, error: Any = None, **facts: Any) -> None:
        """Add a trial.

        Args:
            score: From 0 to 1, where only full marks pass. Text is left for the check of the
                column "correct". A trial with None or NaN is an error, not a wrong answer.
            error: Why the trial failed to run, if it did.
            facts: Its other columns.
        """
        if not is_mark(score):
            raise InputError(
                f"{self.path}: task {quoted(facts['task'])} has the score {quoted(score)}, which "
                "is no mark from 0 to 1; choose one that is with `score`."
            )
        correct = score
        if _is_unscored(score):
            correct = None
            if not error:
                error = "not scored"
                self.warn_of_trial(Notice("no_score"))
        elif isinstance(score, int | float):
            correct = score >= 1 - _FULL_MARKS_TOLERANCE
            if score > 0 and not correct:
                self.warn_of_trial(Notice("partial_credit"))
        self._drop_what_cannot_be(facts)
        self.records.append({"correct": correct, "error": error if error else None, **facts})

    def _drop_what_cannot_be(self, facts: dict[str, Any]) -> None:
        """Take out of a trial any figure that its counts of tokens show to be wrong."""
        if facts.pop("is_recounted", False):
            self.warn_of_trial(Notice("tokens_recounted"))
            facts["cost"] = None  # the tool priced its own count
        tokens = facts.get("output_tokens")
        if not isinstance(tokens, int) or not tokens:
            return
        if facts.get("cost") == 0:
            facts["cost"] = None  # tools write that for a model whose price they do not know
        if facts.get("seconds") == 0:
            self.warn_of_trial(Notice("untimed_reply"))
            facts["seconds"] = None
        if (facts.get("cached_tokens") or 0) > (facts.get("prompt_tokens") or math.inf):
            self.warn_of_trial(Notice("tokens_recounted"))
            facts["prompt_tokens"] += facts["cached_tokens"]
            facts["cost"] = None

    def table(self) -> Table:
        """The trials as a table, to be checked like any other."""
        table = from_records(enumerate(self.records, start=1), trial_columns({}), str(self.path))
        table.suite = self.suite
        table.notes = list(self.notes)
        table.warnings = list(self.warnings)
        for warning, trials in self.trial_warnings.items():
            table.warnings.append(warning.with_figures(file=self.path, trials=trials))
        return table


def is_mark(score: Any) -> bool:
    """Whether a score can be read as pass or fail: 0 to 1, text or missing. A logprob cannot."""
    if _is_unscored(score) or isinstance(score, str):
        return True
    return isinstance(score, int | float) and 0 <= score <= 1 + _FULL_MARKS_TOLERANCE


def _is_unscored(score: Any) -> bool:
    return score is None or (isinstance(score, float) and math.isnan(score))


def part(parent: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    """The object under a key of a JSON object. One that is absent or null reads as empty."""
    child: Mapping[str, Any] | None = parent.get(key)
    if not child:
        return {}
    return child


@dataclass(frozen=True, kw_only=True)
class Spending:
    """The tokens and the money that one call took, or several. What is not known is None.

    All fields but the last are named as the columns of a trial.

    Attributes:
        prompt_tokens: Tokens read, cached ones included.
        cached_tokens: Those of them that came from the server's cache.
        thinking_tokens: Tokens of thinking.
        output_tokens: Tokens written: the thinking and the answer together.
        cost: In dollars.
        is_recounted: Whether the tool's own count of output left the thinking out.
    """

    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    thinking_tokens: int | None = None
    output_tokens: int | None = None
    cost: float | None = None
    is_recounted: bool = False


def added_up(calls: Sequence[Spending]) -> Spending:
    """The total usage of several calls.

    If a call lacks its prompt tokens or its cost, that total is unknown. If it lacks its output
    tokens, every total is.
    """
    if not calls or any(call.output_tokens is None for call in calls):
        return Spending()
    prompt_tokens = None
    if all(call.prompt_tokens is not None for call in calls):
        prompt_tokens = _sum_of_stated(call.prompt_tokens for call in calls)
    costs = [call.cost for call in calls if call.cost is not None]
    return Spending(
        prompt_tokens=prompt_tokens,
        output_tokens=_sum_of_stated(call.output_tokens for call in calls),
        # Providers leave these two out of a call that had none.
        cached_tokens=_sum_of_stated(call.cached_tokens for call in calls),
        thinking_tokens=_sum_of_stated(call.thinking_tokens for call in calls),
        cost=sum(costs) if len(costs) == len(calls) else None,
        is_recounted=any(call.is_recounted for call in calls),
    )


def _sum_of_stated(counts: Iterable[int | None]) -> int | None:
    """The sum of the counts that are not None; None if all are."""
    stated = [count for count in counts if count is not None]
    return sum(stated) if stated else None
