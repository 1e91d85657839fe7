"""The results of the commands that make and read runs."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import polars as pl

from thinkclock.api.results.base import Result
from thinkclock.core.budgets import Budget
from thinkclock.core.chat import Json
from thinkclock.core.errors import counted
from thinkclock.core.notices import Notice, spelt
from thinkclock.core.prices import Price, format_dollars
from thinkclock.core.trials import CODED_COLUMNS, COLUMNS, PROBE_COLUMNS, Trials
from thinkclock.formats.probes import probe_columns, to_probes
from thinkclock.formats.runs.folder import Run, read_run
from thinkclock.formats.runs.tables import check_warnings, probe_notes, probe_table, run_table
from thinkclock.formats.runs.verdicts import Verdicts
from thinkclock.formats.runs.views import EpisodeView, TrialView
from thinkclock.formats.trials import to_trials, trial_columns
from thinkclock.planning.batching import single_stream
from thinkclock.report.notices import examples_of, paragraph, sentences
from thinkclock.report.tables import run_grid
from thinkclock.report.text import Grid
from thinkclock.report.trial_text import body_text, view_texts
from thinkclock.run.failures import DOES_NOT_FIT
from thinkclock.run.measure.dry_run import TEMPLATE_TOKENS, Bounds


class RunResult(Result):
    """What `measure`, `play` and `grade` return: a run's folder, and a summary of each budget.

    It can be passed to `plan`, `show` and `grade` in place of the folder's path.

    Attributes:
        path: The run's folder.
        probes: A Polars data frame of its probes, if it was measured with `probes=True`.
    """

    def __init__(
        self,
        run: Run,
        warnings: Sequence[Notice] = (),
        *,
        read_as: Sequence[str] = (),
        told: Sequence[str] = (),
    ) -> None:
        """Made by `measure`, `play` and `grade`, not by users.

        Args:
            run: The run.
            warnings: Those that the run itself does not hold, such as on its file of tasks.
            read_as: How that file was read.
            told: What has been printed already.
        """
        self.path: Path = run.path
        self._is_played = run.is_played
        self._read_as = list(read_as)
        self._told = told
        verdicts = Verdicts(run)
        self._ungraded = len(verdicts.awaited)
        self._self_agreement = verdicts.self_agreement
        suspicion = verdicts.suspicion()
        self._suspect_replies = [] if suspicion is None else examples_of(suspicion, run)
        self._trials = _graded_trials(run, verdicts)
        self._notes = [*self._trials.notes, *probe_notes(run)]
        self._until_clear = None if run.rounds is None else run.rounds.summary
        self._warnings = [
            *warnings,
            *check_warnings(run),
            *self._trials.warnings,
            *_error_warnings(run),
        ]

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def table(self) -> pl.DataFrame:
        """A row for each trial, with its times as recorded."""
        return self._trials.frame.cast(COLUMNS)

    @property
    def probes(self) -> pl.DataFrame:
        """The run's table of probes, as `plan` reads it; empty if it has none.

        `thinking_tokens`, `answer` and `confidence` are what a `StopRule` sees. A row with no
        `confidence` is no probe, but a trial with a brief ending that was cut from that trace.
        """
        table = probe_table(read_run(self.path), probe_columns({}))
        if table is None:
            return pl.DataFrame(schema=PROBE_COLUMNS)
        [probes] = to_probes([table])
        return probes.frame

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints. Its `rows` sum up each budget; for episodes, under each clock."""
        return {
            "run": str(self.path),
            "rows": self._summary_rows(),
            "ungraded": self._ungraded,
            "self_agreement": self._self_agreement,
            "until_clear": self._until_clear,
            "read_as": self._read_as,
            "notes": sentences(self._notes),
            **self._warning_keys(),
        }

    def _summary_rows(self) -> list[dict[str, Any]]:
        """A row of aggregates for each budget and ending; for episodes, each clock and budget."""
        groups = ["played_clock", "budget"] if self._is_played else ["budget", "ending"]
        summary = self.table.group_by(groups).agg(
            trials=pl.len(),
            accuracy=pl.col("correct").fill_null(False).mean(),
            errors=pl.col("error").count(),
            mean_thinking_tokens=pl.col("thinking_tokens").mean(),
            mean_seconds=pl.col("seconds").mean(),
        )
        if self._trials.by_agreement:
            summary = summary.rename({"accuracy": "agreement"})
        rows = summary.to_dicts()
        for row in rows:
            row["budget"] = Budget.parse(row["budget"], str(self.path))
        rows.sort(key=lambda row: (row.get("played_clock"), row["budget"], row.get("ending") or ""))
        return [row | {"budget": row["budget"].value} for row in rows]

    def _parts(self) -> Iterator[str | Grid]:
        noun = "episode" if self._is_played else "trial"
        yield f"{self.path} holds {counted(self.table.height + self._ungraded, noun)}."
        yield self._until_clear or ""
        if self.table.is_empty():
            yield f"None is graded yet. Next: thinkclock grade {self.path}"
            return
        yield run_grid(self._summary_rows())
        yield paragraph(self._notes)
        untold_replies = [each for each in self._suspect_replies if each not in self._told]
        if untold_replies:
            yield "The grading may be broken. Here is how it took some of the replies:"
            yield from untold_replies
        next_command = f"thinkclock plan {self.path}"
        if not self._is_played and not self._trials.has("deadline"):
            next_command += " --deadline 5s"
        yield f"Next: {next_command}"


def _graded_trials(run: Run, verdicts: Verdicts) -> Trials:
    """A run's trials as they were recorded, apart from those that await a verdict."""
    if run.trials and len(verdicts.awaited) == len(run.trials):
        return Trials(pl.DataFrame(schema=CODED_COLUMNS), warnings=tuple(verdicts.warnings()))
    trials = to_trials([run_table(run, trial_columns({}))])
    return single_stream(trials, as_recorded=True)


def _error_warnings(run: Run) -> Iterator[Notice]:
    """For each kind of error, how many trials or episodes ended in it, and the first message."""
    trials = [entry.facts for entry in run.trials.values()]
    episodes = [entry.facts for entry in run.episodes.values()]
    call_errors = [each.error for each in trials if each.error]
    call_errors += [each.error for each in episodes if each.error]
    too_long = [error for error in call_errors if DOES_NOT_FIT in error]
    others = [error for error in call_errors if DOES_NOT_FIT not in error]
    unit = "episodes" if run.is_played else "trials"
    if too_long:
        yield Notice("context_exceeded", error=too_long[0], **{unit: len(too_long)})
    if others:
        yield Notice("calls_failed", error=others[0], **{unit: len(others)})

    verdicts = [trial.verdict for trial in trials if trial.verdict is not None]
    grader_errors = [verdict.grader_error for verdict in verdicts if verdict.grader_error]
    if grader_errors:
        yield Notice("grader_failed", trials=len(grader_errors), error=grader_errors[0])


class CostResult(Result):
    """What `measure` returns from a dry run: what it would send, and the most that would take."""

    def __init__(
        self,
        bounds: Bounds,
        price: Price | None,
        request: Json,
        read_as: Sequence[str],
        warnings: Sequence[Notice],
    ) -> None:
        self._request = request
        self._read_as = list(read_as)
        self._bounds = bounds
        self._dollars = None
        if price is not None:
            self._dollars = price.dollars(
                float(bounds.prompt_tokens), 0.0, float(bounds.output_tokens)
            )
        self._warnings = list(warnings)

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints.

        Returns:
            One of `rows`, with `trials`, `calls`, `max_prompt_tokens`, `max_output_tokens` and,
            given a price, `max_cost` in dollars; the first `request`, in its provider's form;
            `read_as`, which says how the tasks were read; `warnings` and `notices`.
        """
        row = {
            "trials": self._bounds.trials,
            "calls": self._bounds.calls,
            "max_output_tokens": self._bounds.output_tokens,
            "max_prompt_tokens": self._bounds.prompt_tokens,
            "max_cost": self._dollars,
        }
        return {
            "rows": [row],
            "request": self._request,
            "read_as": self._read_as,
            **self._warning_keys(),
        }

    def _parts(self) -> Iterator[str | Grid]:
        yield " ".join(self._read_as)
        yield "The first task, as it will be sent under the largest budget:"
        yield body_text(self._request)
        bounds = self._bounds
        yield (
            f"{bounds.trials:,} trials would take at most {bounds.calls:,} calls and "
            f"{bounds.output_tokens:,} output tokens."
        )
        if self._dollars is not None:
            yield (
                f"They would cost at most {format_dollars(self._dollars)}, reading at most "
                f"{bounds.prompt_tokens:,} tokens. That takes no cache, a token for each byte of "
                f"a prompt, and {TEMPLATE_TOKENS} more for its template, so expect less."
            )
        yield "Nothing was called. Pictures, retries, any judge and the check are not counted."


class TraceResult(Result):
    """What `show` returns: stored trials or episodes, with their text."""

    def __init__(self, views: Sequence[TrialView | EpisodeView], matching: int) -> None:
        self._views = views
        self._matching = matching

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints: the trials as `rows`, and how many were `matching` in all."""
        rows = [view.to_dict() for view in self._views]
        return {"rows": rows, "matching": self._matching, **self._warning_keys()}

    def _parts(self) -> Iterator[str | Grid]:
        extent = f"Showing {len(self._views):,} of {counted(self._matching, 'matching trial')}."
        if len(self._views) < self._matching:
            extent += spelt(" `limit` shows more.")
        yield extent
        yield from view_texts(self._views)
