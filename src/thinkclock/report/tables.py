"""The tables of a plan and of the study, as text that any view can lay out."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from thinkclock.core.policy import Policy, Step
from thinkclock.core.speeds import Speed, Spread
from thinkclock.planning.results import Comparison, Plan, Row
from thinkclock.planning.study import Study, best_row
from thinkclock.report.grid import BEST, TIED, Grid
from thinkclock.report.words import percent, span

FAILURES = {"wrong": "wrong", "late": "late", "no answer": "no_answer", "error": "error"}


def plan_grids(plan: Plan) -> Iterator[Grid]:
    if len(plan.overall) == 1:
        yield detail_grid(plan, plan.overall[0])
    else:
        yield from side_by_side(plan)
    if len({each.scenario for each in plan.scenarios}) > 1:
        yield scenario_grid(plan)


def scenario_grid(plan: Plan) -> Grid:
    return _bests(plan, "Best budget for each scenario", plan.scenarios)


def legend(plan: Plan) -> str:
    sampled = plan.overall[0].best.low is not None
    tied = "cannot be told from the best" if sampled else "ties with the best"
    return f"Rates are in percent. {BEST} best, {TIED} {tied}. Late is right but not on time."


def detail_grid(plan: Plan, comparison: Comparison) -> Grid:
    k, rows = plan.question.k, comparison.rows
    columns: dict[str, Callable[[Row], str]] = {}
    if len({row.tasks for row in rows}) > 1:
        columns["tasks"] = lambda row: str(row.tasks)
    columns["pass^1"] = lambda row: percent(row.pass_1)
    columns[f"pass^{k}"] = lambda row: percent(row.pass_k)
    if comparison.best.low is not None:
        columns["95% interval"] = lambda row: span(row.low, row.high)
    if k > 1:
        columns[f"pass@{k}"] = lambda row: percent(row.pass_at_k)
    if plan.question.steps:
        columns["chain"] = lambda row: percent(row.chain)
    failures = _failures(rows)
    body = [
        [
            f"{plan.name(row.arm)} {_mark(comparison, row)}".rstrip(),
            *(cell(row) for cell in columns.values()),
            *(percent(getattr(row, field)) for field in failures.values()),
        ]
        for row in rows
    ]
    return Grid("", ["budget", *columns, *failures], body)


def _failures(rows: Sequence[Row]) -> dict[str, str]:
    """Wrong and late always show; the rarer causes only where they occur."""
    return {
        name: field
        for name, field in FAILURES.items()
        if name in ("wrong", "late") or any(getattr(row, field) for row in rows)
    }


def _mark(comparison: Comparison, row: Row) -> str:
    if len(comparison.rows) < 2 or not comparison.best.works:
        return " "
    return (
        BEST if row.arm == comparison.best.arm else TIED if row.arm in comparison.best.ties else " "
    )


def side_by_side(plan: Plan) -> Iterator[Grid]:
    def matrix(title: str, cell: Callable[[Comparison, Row], str]) -> Grid:
        body = [
            [plan.name(arm)]
            + [cell(each, row) if (row := each.row(arm)) else "-" for each in plan.overall]
            for arm in plan.arms
        ]
        return Grid(title, ["budget", *(each.clock.label for each in plan.overall)], body)

    def causes(row: Row) -> str:
        return " / ".join(percent(getattr(row, field)).rjust(4) for field in failures.values())

    failures = _failures([row for each in plan.overall for row in each.rows])
    yield matrix(f"pass^{plan.question.k}", lambda c, row: f"{percent(row.pass_k)} {_mark(c, row)}")
    yield _bests(plan, "Best budget under each clock", plan.overall)
    yield matrix(f"Why trials failed: {' / '.join(failures)}", lambda _, row: causes(row))
    if steps := plan.question.steps:
        yield matrix(f"A chain of {steps} decisions all succeed", lambda _, row: percent(row.chain))


def _bests(plan: Plan, title: str, comparisons: Sequence[Comparison]) -> Grid:
    columns: dict[str, Callable[[Comparison], str]] = {}
    if comparisons[0].scenario is not None:
        comparisons = sorted(comparisons, key=lambda each: each.scenario or "")
        columns["scenario"] = lambda each: each.scenario or ""
    if len(plan.overall) > 1:
        columns["clock"] = lambda each: each.clock.label
    columns["budget"] = lambda each: plan.name(each.best.arm) if each.best.works else "-"
    labels = len(columns)
    columns[f"pass^{plan.question.k}"] = lambda each: percent(each.best.pass_k)
    if comparisons[0].best.low is not None:
        columns["95% interval"] = lambda each: span(each.best.low, each.best.high)
        columns["on new tasks"] = lambda each: percent(each.best.expected)
    body = [[cell(each) for cell in columns.values()] for each in comparisons]
    return Grid(title, list(columns), body, labels)


def study_grids(study: Study) -> Iterator[Grid]:
    def points(rate: float) -> str:
        return f"{rate * 100:.2f}"

    def bests(title: str, label: str, comparisons: dict[str, Comparison]) -> Grid:
        rows = {name: best_row(each) for name, each in comparisons.items()}
        body = [[n, str(r.budget), points(r.pass_1), points(r.pass_k)] for n, r in rows.items()]
        return Grid(title, [label, "best budget", "pass^1", "pass^3"], body)

    wall, *_, paused = study.clocks.overall
    gap = paused.best.pass_k / wall.best.pass_k
    yield bests("Latency", "clock", {each.clock.label: each for each in study.latency.overall})
    yield bests(
        f"Clocks: paused scores {gap:.1f} times the wall clock's best",
        "clock",
        {each.clock.label: each for each in study.clocks.overall},
    )
    overshoot = [row for row in wall.rows if 128 <= int(row.budget or 0) <= 768]
    yield Grid(
        "Overshoot, at 20 ms",
        ["budget", *(str(row.budget) for row in overshoot)],
        [["pass^3", *(points(row.pass_k) for row in overshoot)]],
    )
    yield bests("Deadlines, at 20 ms", "range", study.deadlines)
    average, loss = study.averaging, study.relative_loss
    yield Grid(
        "Order of averaging",
        ["mean of cubes", "cube of the mean", "too low by"],
        [
            [
                f"{average['mean_of_cubes']:.4f}",
                f"{average['cube_of_mean']:.4f}",
                f"{average['too_low_by']:.1%}",
            ]
        ],
        labels=0,
    )
    yield Grid(
        "Relative loss",
        ["from", "to", "points", "of what there was", f"left after {loss['steps']} steps"],
        [
            [
                f"{loss['before']:.0%}",
                f"{loss['after']:.0%}",
                f"{loss['points'] * 100:.0f}",
                f"{loss['relative']:.1%}",
                f"{loss['chain_left']:.1%}",
            ]
        ],
        labels=0,
    )
    yield Grid(
        "What holds",
        ["the study says", "recomputed"],
        [[each.claim, f"{each.verdict}. {each.evidence}"] for each in study.holds],
        labels=2,
    )
    yield Grid(
        "Beyond the study: best budgets at 20 ms, and the pass^3 that the paused best loses",
        ["case", "wall", "pass^3", "paused", "pass^3", "reversal"],
        [
            [
                v.case,
                str(v.wall_budget),
                points(v.wall_pass_k),
                str(v.paused_budget),
                points(v.paused_pass_k),
                points(v.reversal),
            ]
            for v in study.variations
        ],
    )


def run_grid(rows: Sequence[Mapping[str, Any]]) -> Grid:
    def mean(value: float | None, digits: int) -> str:
        return "-" if value is None else f"{value:.{digits}f}"

    clock = ["clock"] * ("played_clock" in rows[0])
    body = [
        [
            *(row["played_clock"] for _ in clock),
            *(str(row[name]) for name in ("budget", "trials")),
            percent(row["accuracy"]),
            str(row["errors"]),
            mean(row["mean_thinking_tokens"], 0),
            mean(row["mean_seconds"], 2),
        ]
        for row in rows
    ]
    header = [*clock, "budget", "trials", "right %", "errors", "mean thinking", "mean seconds"]
    return Grid("", header, body, 1 + len(clock))


def speed_grid(speeds: Sequence[Speed]) -> Grid:
    def cell(spread: Spread) -> str:
        return " / ".join("-" if each is None else f"{each * 1000:.2f}" for each in spread)

    body = [[speed.load, cell(speed.first_token), cell(speed.per_token)] for speed in speeds]
    return Grid(
        "Serving speed in ms: mean / median / p99", ["load", "first token", "each token"], body
    )


def policy_grid(policy: Policy) -> Grid:
    def cell(steps: Sequence[Step]) -> str:
        later = (f"{step.budget} from {step.from_s:.3g}s" for step in steps[1:])
        return ", ".join([str(steps[0].budget), *later])

    rows = {**policy.scenarios, "any other" if policy.scenarios else "any": policy.steps}
    body = [[name, cell(steps)] for name, steps in rows.items()]
    return Grid("Policy", ["scenario", "budget, by the time left"], body, labels=2)
