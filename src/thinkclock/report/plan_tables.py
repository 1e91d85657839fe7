"""The tables of a plan, as text that any view can lay out."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias, TypeVar

from thinkclock.core import episodes as causes
from thinkclock.core.prices import format_dollars
from thinkclock.core.time import DeadlineFor, Paused
from thinkclock.planning.results import Comparison, Plan, Row
from thinkclock.report.notices import sentence
from thinkclock.report.text import (
    BEST,
    EXCLUDED,
    MISSING,
    TIED,
    UNMARKED,
    Grid,
    percent,
    percent_range,
)

Item = TypeVar("Item")

NO_CAUSE = "cause not recorded"
"""The name for the lost episodes of a run that does not say why they were lost."""

_USUAL_CAUSES = 2
"""The first two causes of failure, wrong and late, are shown even if they never occur."""
_MOST_CLOCKS_AS_COLUMNS = 6
_PERCENT_WIDTH = len("99.9")

_Columns: TypeAlias = dict[str, Callable[[Row], str]]


def cause_shares(plan: Plan, row: Row) -> dict[str, float]:
    """The share of a budget's trials that failed in each way, by the plan's name for that."""
    if plan.has_loss_causes:
        shares = {
            causes.WRONG: row.wrong,
            causes.LATE: row.late,
            causes.UNPARSED: row.unparsed or 0.0,
            causes.OUT_OF_TIME: row.out_of_time or 0.0,
            causes.ERROR: row.error,
        }
        return {causes.CAUSE_PHRASES[cause]: share for cause, share in shares.items()}
    if plan.played:
        return {NO_CAUSE: row.wrong + row.no_answer, "error": row.error}
    wrong = "wrong"
    late = "right but late"
    if plan.by_agreement:  # with no gold, a reply cannot be known to be wrong
        wrong = "differs"
        late = "agrees but late"
    return {wrong: row.wrong, late: row.late, "no answer": row.no_answer, "error": row.error}


def causes_to_show(plan: Plan, rows: Sequence[Row]) -> list[str]:
    """Wrong and late always show; the rarer causes of failure only where they occur."""
    shares = [cause_shares(plan, row) for row in rows]
    names = list(shares[0])
    rarer = [name for name in names[_USUAL_CAUSES:] if any(each[name] for each in shares)]
    return [*names[:_USUAL_CAUSES], *rarer]


def plan_grids(plan: Plan) -> Iterator[Grid]:
    """The tables that the terminal shows, with the main one first."""
    if len(plan.overall) == 1:
        yield detail_grid(plan, plan.overall[0])
    else:
        yield from clock_grids(plan)
        if plan.has_scores and len(plan.arms) > 1:  # else the table of bests shows it
            title = "Mean score, with its 95% interval"
            yield _budgets_by_clocks(plan, title, lambda _, row: _score(row))
        yield _causes_by_clock(plan)
        if plan.question.steps:
            title = f"A chain of {plan.question.steps} decisions all succeed"
            yield _budgets_by_clocks(plan, title, lambda _, row: percent(row.chain))
    if len({each.scenario for each in plan.scenarios}) > 1:
        yield scenario_grid(plan)


def detail_grid(plan: Plan, comparison: Comparison, title: str = "") -> Grid:
    """Every figure of every budget under one clock. A column that says nothing is left out."""
    rows = comparison.rows
    k = plan.question.k
    columns: dict[str, Callable[[Row], str]] = {}
    columns["budget"] = lambda row: marked_name(plan, comparison, row)
    if len({row.tasks for row in rows}) > 1:
        columns["tasks"] = lambda row: str(row.tasks)
    if k > 1:
        columns["pass^1"] = lambda row: percent(row.pass_1)
    columns[f"pass^{k}"] = lambda row: percent(row.pass_k)
    if comparison.best.is_sampled:
        columns["95% interval"] = lambda row: percent_range(row.low, row.high)
    if k > 1:
        columns[f"pass@{k}"] = lambda row: percent(row.pass_at_k)
    if plan.question.steps:
        columns["chain"] = lambda row: percent(row.chain)
    if plan.has_scores:
        columns["mean score (95% interval)"] = _score
    causes = causes_to_show(plan, rows)
    body = [[*cells(columns, row), *_cause_percents(plan, row, causes)] for row in rows]
    return Grid(title, [*columns, *causes], body)


def clock_grids(plan: Plan) -> list[Grid]:
    """The clocks side by side: every budget's pass^k under each, then the best under each."""
    scores = _budgets_by_clocks(plan, plan.metric, _marked_score)
    if len(plan.overall) > _MOST_CLOCKS_AS_COLUMNS:
        scores = clocks_by_budgets(plan, plan.overall)
    return [scores, _bests(plan, "Best budget under each clock", plan.overall)]


def clocks_by_budgets(plan: Plan, comparisons: Sequence[Comparison]) -> Grid:
    """Every budget's pass^k, with a line for each clock: for more clocks than fit as columns."""
    body = []
    for each in comparisons:
        rows = [each.row(arm) for arm in plan.arms]
        scores = [MISSING if row is None else _marked_score(each, row) for row in rows]
        body.append([each.load or each.clock.label, *scores])
    return Grid(plan.metric, ["under", *(plan.name(arm) for arm in plan.arms)], body)


def scenario_grid(plan: Plan) -> Grid:
    """The best budget for each scenario, under each clock."""
    by_name = sorted(plan.scenarios, key=lambda each: str(each.scenario))
    return _bests(plan, "Best budget for each scenario", by_name)


def marks_key(plan: Plan) -> str:
    """What the figures and the marks in a plan's tables mean."""
    tied = "cannot be told from the best"
    if not plan.overall[0].best.is_sampled:
        tied = "ties with the best"
    marks = f"{BEST} best, {TIED} {tied}"
    if not all(row.qualifies for row in plan.overall_rows):
        marks += f", {EXCLUDED} outside the limits"
    return f"Rates are in percent. {marks}."


def legend(plan: Plan) -> str:
    """How to read the tables, followed by the plan's notes."""
    sentences = [marks_key(plan)]
    if plan.has_frontier:
        sentences.append("Beaten: another is as good in pass^k, cost and p95, and better in one.")
    return " ".join([*sentences, *map(sentence, plan.notes)])


def marked_name(plan: Plan, comparison: Comparison, row: Row) -> str:
    """A row's budget, with the mark of how it stands in the choice."""
    return f"{plan.name(row.arm)} {_mark(comparison, row)}".rstrip()


def cells(columns: dict[str, Callable[[Item], str]], item: Item) -> list[str]:
    """One line of a table, where each column is a function from the line's item to its text."""
    return [cell_of(item) for cell_of in columns.values()]


def _score(row: Row) -> str:
    """The mean score of some episodes, with its interval."""
    if row.mean_score is None:
        return MISSING
    if row.mean_score_low is None or row.mean_score_high is None:
        return f"{row.mean_score:.2f}"
    return f"{row.mean_score:.2f} ({row.mean_score_low:.2f} to {row.mean_score_high:.2f})"


def _cause_percents(plan: Plan, row: Row, causes: Sequence[str]) -> list[str]:
    """The percentage of a budget's trials that failed by each of these causes."""
    shares = cause_shares(plan, row)
    return [percent(shares[cause]) for cause in causes]


def _marked_score(comparison: Comparison, row: Row) -> str:
    """A row's pass^k in percent, followed by its mark as best, tied or excluded."""
    return f"{percent(row.pass_k)} {_mark(comparison, row)}"


def _mark(comparison: Comparison, row: Row) -> str:
    """The mark of a budget outside the limits; or, if there is a choice, of the best or a tie."""
    best = comparison.best
    if not row.qualifies:
        return EXCLUDED
    if len(comparison.rows) < 2 or not best.works:
        return UNMARKED
    if row.arm == best.arm:
        return BEST
    if row.arm in best.ties:
        return TIED
    return UNMARKED


def _budgets_by_clocks(plan: Plan, title: str, cell_of: Callable[[Comparison, Row], str]) -> Grid:
    """A table with a line for each budget and a column for each clock."""
    body = []
    for arm in plan.arms:
        line = [plan.name(arm)]
        for comparison in plan.overall:
            row = comparison.row(arm)
            line.append(MISSING if row is None else cell_of(comparison, row))
        body.append(line)
    return Grid(title, ["budget", *(each.clock.label for each in plan.overall)], body)


def _causes_by_clock(plan: Plan) -> Grid:
    """Why each budget's trials failed under each clock, with all the causes in one cell."""
    causes = causes_to_show(plan, plan.overall_rows)
    if plan.played:  # the causes are too many, or too long, for one cell
        body = [
            [each.clock.label, plan.name(row.arm), *_cause_percents(plan, row, causes)]
            for each in plan.overall
            for row in each.rows
        ]
        return Grid("Why episodes were lost", ["clock", "budget", *causes], body, labels=2)

    def cell_of(_: Comparison, row: Row) -> str:
        shares = _cause_percents(plan, row, causes)
        return " / ".join(share.rjust(_PERCENT_WIDTH) for share in shares)

    return _budgets_by_clocks(plan, f"Why trials failed: {' / '.join(causes)}", cell_of)


def _best_name(plan: Plan, comparison: Comparison) -> str:
    """The best budget; or the nearest, marked, if none is within the limits."""
    best = comparison.best
    if not best.qualifies:
        return f"{plan.name(best.arm)} {EXCLUDED}"
    return plan.name(best.arm) if best.works else MISSING


def _bests(plan: Plan, title: str, comparisons: Sequence[Comparison]) -> Grid:
    """A line for each comparison: what tells it from the others, its best budget, and the score."""
    labels: dict[str, Callable[[Comparison], str]] = {}
    if comparisons[0].scenario is not None:
        labels["scenario"] = lambda each: str(each.scenario)
    if len(plan.overall) > 1:
        labels["clock"] = lambda each: each.clock.label
    labels["budget"] = lambda each: _best_name(plan, each)

    figures: dict[str, Callable[[Comparison], str]] = {}
    figures[plan.metric] = lambda each: percent(each.best.pass_k)
    if comparisons[0].best.is_sampled:
        figures["95% interval"] = lambda each: percent_range(each.best.low, each.best.high)
    if any(each.best.expected is not None for each in comparisons):
        figures["on new tasks"] = lambda each: percent(each.best.expected)
    if any(each.best_row.mean_score is not None for each in comparisons):
        figures["mean score"] = lambda each: _score(each.best_row)

    columns = labels | figures
    body = [cells(columns, comparison) for comparison in comparisons]
    return Grid(title, list(columns), body, labels=len(labels))


def service_grids(plan: Plan, comparisons: Sequence[Comparison]) -> Iterator[Grid]:
    """For each comparison, a table of its times and one of its costs, as far as those are known.

    The last of them shows the frontier, if the plan has one.
    """
    for comparison in comparisons:
        if plan.has_times and comparison.has_times:
            yield _grid(
                plan,
                comparison,
                f"time to {timed_moment(plan)}",
                _time_columns(comparison),
                is_frontier=plan.has_frontier and not plan.has_costs,
            )
        if plan.has_costs:
            yield _grid(plan, comparison, "cost", _cost_columns(plan), is_frontier=True)


def format_seconds(seconds: float | None) -> str:
    """A time for a column of seconds, to about three digits.

    >>> format_seconds(0.0421), format_seconds(1.5), format_seconds(35.23), format_seconds(1254.2)
    ('0.042', '1.50', '35.2', '1254')
    """
    if seconds is None:
        return MISSING
    decimals = sum(seconds < limit for limit in (100, 10, 0.1))
    return f"{seconds:.{decimals}f}"


def timed_moment(plan: Plan) -> str:
    """The event that a plan's latencies are measured to, in words for a title."""
    if plan.question.deadline_for is DeadlineFor.FIRST_ANSWER:
        return "the first answer token"
    return "the end of the reply"


def _time_columns(comparison: Comparison) -> _Columns:
    """The latency columns: p50, p95 and, unless the clock is paused, the on-time rate."""
    columns: _Columns = {}
    if not isinstance(comparison.clock, Paused):
        columns["on time"] = lambda row: percent(row.on_time)
    columns["p50 s"] = lambda row: format_seconds(row.p50_seconds)
    columns["p95 s"] = lambda row: format_seconds(row.p95_seconds)
    return columns


def _cost_columns(plan: Plan) -> _Columns:
    """The cost columns: dollars per request and per success, and p95 latency if it is known."""
    columns: _Columns = {}
    columns["a request"] = lambda row: _dollars(row.mean_cost)
    columns["a success"] = lambda row: _dollars(row.cost_per_success)
    if plan.has_times:  # Dominance also depends on p95, so show it.
        columns["p95 s"] = lambda row: format_seconds(row.p95_seconds)
    return columns


def _grid(
    plan: Plan, comparison: Comparison, subject: str, figures: _Columns, *, is_frontier: bool
) -> Grid:
    """A table of `figures` for each budget.

    With `is_frontier`, it adds pass^k, sorts by it, and flags the Pareto-dominated rows.
    """
    rows = list(comparison.rows)
    columns: _Columns = {"budget": lambda row: marked_name(plan, comparison, row)}
    if is_frontier:
        title = f"The frontier of success and {subject}"
        rows.sort(key=lambda row: (-round(row.pass_k, 9), row.dominated))
        columns[f"pass^{plan.question.k}"] = lambda row: percent(row.pass_k)
        columns |= figures
        columns["beaten"] = lambda row: "yes" if row.dominated else ""
    else:
        title = subject.capitalize()
        columns |= figures
    if len(plan.overall) > 1:
        title += f", under {comparison.clock.label}"
    return Grid(title, list(columns), [cells(columns, row) for row in rows])


def _dollars(dollars: float | None) -> str:
    return MISSING if dollars is None else format_dollars(dollars)
