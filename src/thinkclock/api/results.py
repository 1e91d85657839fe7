"""What `plan`, `simulate` and `reproduce` return."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeAlias

import polars as pl

from thinkclock.core.budgets import Budget
from thinkclock.formats.files import write_file
from thinkclock.planning.findings import findings
from thinkclock.planning.results import Comparison, Plan
from thinkclock.planning.study import TASKS, Study
from thinkclock.report import charts, tables, terminal, words
from thinkclock.report.grid import Grid

FilePath: TypeAlias = str | os.PathLike[str]


class Result(ABC):
    """Prints as the command's own output."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""

    @abstractmethod
    def _parts(self) -> Iterator[str | Grid]: ...

    @property
    def table(self) -> pl.DataFrame:
        """The `rows` of `to_dict`."""
        return _frame(self.to_dict()["rows"])

    @property
    def warnings(self) -> list[str]:
        return list(self.to_dict()["warnings"])

    def __repr__(self) -> str:
        return terminal.render([*self._parts(), "\n".join(self.warnings)])


class Charted(Result):
    """A result whose rows compare budgets: one for each clock, scenario, model and budget."""

    @property
    @abstractmethod
    def chart(self) -> dict[str, Any]:
        """pass^k against budget, as a Vega-Lite specification."""

    @property
    def best(self) -> pl.DataFrame:
        """A row for each clock and scenario: the `best` of `to_dict`."""
        return _frame(self.to_dict()["best"])

    def save_chart(self, path: FilePath) -> None:
        """Write the chart as PNG or SVG, by the file's ending."""
        write_file(Path(path), charts.picture(self.chart, Path(path).suffix))


class PlanResult(Charted):
    """The best budget, how sure that is, and why."""

    def __init__(self, plan: Plan, notes: list[str], warnings: list[str]) -> None:
        self._plan = replace(
            plan,
            notes=(*notes, *plan.notes),
            warnings=(*warnings, *plan.warnings, *findings(plan)),
        )

    @property
    def budget(self) -> Budget:
        """The best budget for all tasks together, under the first clock."""
        return self._plan.overall[0].best.arm.budget

    def to_dict(self) -> dict[str, Any]:
        return self._plan.to_dict()

    @property
    def chart(self) -> dict[str, Any]:
        return charts.curve_chart(self._plan, self._plan.overall)

    def _parts(self) -> Iterator[str | Grid]:
        plan = self._plan
        yield words.headline(plan)
        first, *others = tables.plan_grids(plan)
        yield first
        if len(plan.overall) == 1:
            yield " ".join(words.confidence(plan, plan.overall[0]))
        yield from others
        yield " ".join([tables.legend(plan), *plan.notes])


class StudyResult(Charted):
    """The reference study, recomputed."""

    _METHOD = (
        f"The reference study, recomputed: {TASKS:,} tasks with deadlines of 2 to 12 s, right "
        "with chance B / (B + 192). Every figure is modelled; rates are in percent."
    )

    def __init__(self, study: Study) -> None:
        self._study = study

    def to_dict(self) -> dict[str, Any]:
        study = self._study
        tagged: list[tuple[dict[str, str], Comparison]] = [
            *(({"table": "latency", "deadline": "2s..12s"}, c) for c in study.latency.overall),
            *(({"table": "clocks", "deadline": "2s..12s"}, c) for c in study.clocks.overall),
            *(({"table": "deadlines", "deadline": name}, c) for name, c in study.deadlines.items()),
        ]
        return {
            "k": study.latency.question.k,
            "rows": [tag | row for tag, each in tagged for row in each.row_records()],
            "best": [tag | each.best_record() for tag, each in tagged],
            "kept_deadlines": study.kept_deadlines.to_dict()["best"],
            "averaging": study.averaging,
            "relative_loss": study.relative_loss,
            "holds": [asdict(claim) for claim in study.holds],
            "variations": [asdict(variation) for variation in study.variations],
            "notes": [self._METHOD],
            "warnings": [],
        }

    @property
    def chart(self) -> dict[str, Any]:
        plan = self._study.latency
        return charts.curve_chart(plan, plan.overall, "Slower serving moves the best budget down")

    def _parts(self) -> Iterator[str | Grid]:
        yield self._METHOD
        yield from tables.study_grids(self._study)


def _frame(records: list[dict[str, Any]]) -> pl.DataFrame:
    """Budgets stay numbers unless there are labels among them."""
    labels = any(isinstance(record.get("budget"), str) for record in records)
    frame = [{key: value for key, value in each.items() if key != "tied_pairs"} for each in records]
    for record in frame if labels else []:
        record["budget"] = str(record["budget"])
        if "ties" in record:
            record["ties"] = [str(tie) for tie in record["ties"]]
    return pl.DataFrame(frame, infer_schema_length=None)
