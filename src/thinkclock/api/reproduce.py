"""`reproduce`: the reference study, and its result."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from thinkclock.api.results.base import ChartedResult
from thinkclock.planning.results import Comparison
from thinkclock.planning.study import DEADLINE_RANGE, SIMULATOR, TASKS, Study, range_name, run_study
from thinkclock.planning.what_if import neighbourhood
from thinkclock.report import page, plan_charts
from thinkclock.report.plan_page import PlanViews
from thinkclock.report.tables import claims_grid, claims_headline, study_grids
from thinkclock.report.text import Grid

_METHOD = (
    f"The reference study, recomputed: {TASKS:,} tasks with deadlines of 2 to 12 s, right "
    "with chance B / (B + 192). Every figure is modelled; rates are in percent."
)


class StudyResult(ChartedResult):
    """The reference study, recomputed: what `reproduce` returns.

    Print it for the study's tables and the verdicts on its claims. `to_dict` gives everything as
    JSON, and `save_chart`, `save_report` and `save_table` write files. Rates are fractions.

    Attributes:
        table: A Polars data frame with every budget's rates. Its column `table` says which of
            the study's tables a row belongs to (`latency`, `clocks` or `deadlines`), and
            `deadline` under which range of deadlines.
        best: A Polars data frame with the best budget for each line of those tables.
        chart: pass^k against budget at each latency, as a Vega-Lite specification.
        warnings: Always empty, since nothing was measured.
        notices: Always empty too.
    """

    def __init__(self, study: Study) -> None:
        """Made by `reproduce`, not by users."""
        self._study = study

    def to_dict(self) -> dict[str, Any]:
        """The whole result as plain dicts, lists and numbers: what `--json` prints.

        Returns:
            `k`; `rows` and `best`, as in `table` and `best`; `kept_deadlines`, the best budgets
            if a task keeps one deadline for all its attempts; `averaging` and `relative_loss`,
            the study's two worked examples; `holds`, a verdict on each claim; `variations`, the
            question under other curves and deadlines; and `notes`, `warnings` and `notices`.
        """
        study = self._study
        rows = []
        best = []
        for table, deadline, comparison in self._table_lines():
            place = {"table": table, "deadline": deadline}
            rows += [place | record for record in comparison.row_records()]
            best.append(place | comparison.best_record())
        return {
            "k": study.latency.question.k,
            "rows": rows,
            "best": best,
            "kept_deadlines": [each.best_record() for each in study.kept_deadlines.overall],
            "averaging": asdict(study.averaging),
            "relative_loss": asdict(study.relative_loss),
            "holds": [asdict(claim) for claim in study.holds],
            "variations": [asdict(variation) for variation in study.variations],
            "notes": [_METHOD],
            **self._warning_keys(),
        }

    @property
    def chart(self) -> dict[str, Any]:
        """pass^k against budget, with a line for each latency, as a Vega-Lite specification."""
        plan = self._study.latency
        title = "Slower serving moves the best budget down"
        return plan_charts.curve_chart(plan, plan.overall, title)

    def _table_lines(self) -> Iterator[tuple[str, str, Comparison]]:
        """Each comparison, after the names of its table and of its range of deadlines."""
        usual_range = range_name(DEADLINE_RANGE)
        for comparison in self._study.latency.overall:
            yield "latency", usual_range, comparison
        for comparison in self._study.clocks.overall:
            yield "clocks", usual_range, comparison
        for deadline_range, comparison in self._study.deadlines.items():
            yield "deadlines", deadline_range, comparison

    def _parts(self) -> Iterator[str | Grid]:
        yield _METHOD
        yield claims_grid(self._study.holds)
        yield from study_grids(self._study)

    def _page(self, command: str) -> str:
        claims = self._study.holds
        verdicts = page.Section("Claim by claim", [claims_grid(claims)])
        plan = self._study.latency
        views = PlanViews(_METHOD)
        view = views.view(plan)
        return page.page(
            view,
            command,
            opening=page.View(claims_headline(claims), {}, sections=[verdicts]),
            controls=views.controls(neighbourhood(plan, SIMULATOR.solve), view),
            fixed=[page.Section("The study's tables", study_grids(self._study))],
        )

    def _call_text(self) -> str:
        return "thinkclock.reproduce()"


def reproduce() -> StudyResult:
    """Recompute the reference study, and test which of its claims hold.

    The study asks how the best thinking budget moves with the clock, the latency and the
    deadlines, for 2,000 simulated tasks. It is recomputed with the same clocks and estimators that
    `plan` and `simulate` use. It reads no file and calls no model. In Python, it takes no
    arguments and raises no `InputError`.

    Returns:
        The study's tables, a verdict on each claim, and the same question under other curves and
        deadlines. It prints as those tables, and can save a chart, a report or a table.

    Example:
        >>> import thinkclock
        >>> study = thinkclock.reproduce()
        >>> study.best.filter(table="latency").select("latency_s", "budget").rows()
        [(0.01, 256), (0.02, 192), (0.04, 128), (0.08, 64)]
    """
    return StudyResult(run_study())
