"""The summary tables of a run, a server's speeds, a policy and the reference study."""

from collections.abc import Mapping, Sequence
from typing import Any

from thinkclock.core.policy import Policy, Step
from thinkclock.core.time import Speed, Spread, format_duration
from thinkclock.planning.results import Comparison, Plan
from thinkclock.planning.study import HOLDS, Averaging, Claim, RelativeLoss, Study, Variation
from thinkclock.report.text import MISSING, Grid, percent

_RATE_TITLES = {"accuracy": "right %", "agreement": "agreement %"}


def run_grid(rows: Sequence[Mapping[str, Any]]) -> Grid:
    """A run's trials by budget, from the `rows` of its JSON. Episodes also name their clock."""
    is_played = "played_clock" in rows[0]
    rate = "agreement" if "agreement" in rows[0] else "accuracy"
    labels = ["clock", "budget"] if is_played else ["budget"]
    body = []
    for row in rows:
        line = [
            f"{row['budget']} {row.get('ending') or ''}".rstrip(),
            str(row["trials"]),
            percent(row[rate]),
            str(row["errors"]),
            _decimal(row["mean_thinking_tokens"], digits=0),
            _decimal(row["mean_seconds"], digits=2),
        ]
        if is_played:
            line.insert(0, row["played_clock"])
        body.append(line)
    header = [*labels, "trials", _RATE_TITLES[rate], "errors", "mean thinking", "mean seconds"]
    return Grid("", header, body, labels=len(labels))


def speed_grid(speeds: Sequence[Speed]) -> Grid:
    """The times that a serving benchmark measured at each load."""
    title = "Serving speed in ms: mean / median / p99"
    body = [
        [speed.load, _milliseconds(speed.first_token), _milliseconds(speed.per_token)]
        for speed in speeds
    ]
    return Grid(title, ["load", "first token", "each token"], body)


def policy_grid(policy: Policy) -> Grid:
    """The steps of each scenario that has its own, and then those of all others."""
    body = [[scenario, _steps(steps)] for scenario, steps in policy.scenarios.items()]
    the_rest = "any other" if policy.scenarios else "any"
    body.append([the_rest, _steps(policy.steps)])
    return Grid(_policy_title(policy), ["scenario", "budget, by the time left"], body, labels=2)


def stop_rule_grid(policy: Policy) -> Grid:
    """The policy's rules for stopping when sure, from that of an idle server to the cheapest."""
    body = [
        [
            f"{rule.cap:,}",
            "never" if rule.threshold is None else f"above {rule.threshold:g}",
            f"{rule.mean_tokens:,.0f}",
            percent(rule.success),
        ]
        for rule in reversed(policy.frontier)
    ]
    title = "Its stop rules: the first for an idle server, and the later ones as load rises"
    header = ["cap", "stop at a confidence", "mean tokens", "right %, as fitted"]
    return Grid(title, header, body, labels=0)


def _policy_title(policy: Policy) -> str:
    """What a policy was fitted for: its model and its load, or else its speed."""
    title = "Policy"
    if policy.model is not None:
        title += f" for {policy.model}"
    if policy.load is not None:
        return f"{title} (load: {policy.load})"
    if policy.speed is not None:
        return f"{title}, at {format_duration(policy.speed.latency_s)} a token"
    return title


def _decimal(value: float | None, digits: int) -> str:
    """A number rounded to `digits` decimals, or a dash if it is not known."""
    if value is None:
        return MISSING
    return f"{value:.{digits}f}"


def _milliseconds(spread: Spread) -> str:
    """A time's mean, median and 99th percentile, as one cell."""
    times_s = (spread.mean_s, spread.median_s, spread.p99_s)
    times_ms = [None if time_s is None else time_s * 1000 for time_s in times_s]
    return " / ".join(_decimal(time_ms, digits=2) for time_ms in times_ms)


def _steps(steps: Sequence[Step]) -> str:
    """Steps as one cell, such as "32, 64 from 2.5s". The first holds from no time at all."""
    first, *later = steps
    later_texts = [f"{step.budget} from {step.from_s:.3g}s" for step in later]
    return ", ".join([str(first.budget), *later_texts])


_OVERSHOOT_BUDGETS = range(128, 768 + 1)
"""The budgets on either side of the peak that the study prints."""


def study_grids(study: Study) -> list[Grid]:
    """The study's own tables, and then what goes beyond it."""
    wall, _, paused = study.clocks.overall
    ratio = paused.best.pass_k / wall.best.pass_k
    clocks_title = f"Clocks: paused scores {ratio:.1f} times the wall clock's best"
    return [
        _bests("Latency", "clock", _by_clock(study.latency)),
        _bests(clocks_title, "clock", _by_clock(study.clocks)),
        _overshoot(wall),
        _bests("Deadlines, at 20 ms", "range", study.deadlines),
        _averaging(study.averaging),
        _relative_loss(study.relative_loss),
        _variations(study.variations),
    ]


def _points(rate: float) -> str:
    """A rate in percent, to the two decimals that the study prints."""
    return f"{rate * 100:.2f}"


def _by_clock(plan: Plan) -> dict[str, Comparison]:
    """A plan's comparisons, by the label of their clock."""
    return {comparison.clock.label: comparison for comparison in plan.overall}


def _bests(title: str, what_varies: str, comparisons: Mapping[str, Comparison]) -> Grid:
    """A line for each named comparison, with its best budget and that budget's scores."""
    body = []
    for name, comparison in comparisons.items():
        best = comparison.best_row
        body.append([name, best.arm.budget_name, _points(best.pass_1), _points(best.pass_k)])
    return Grid(title, [what_varies, "best budget", "pass^1", "pass^3"], body)


def _overshoot(wall: Comparison) -> Grid:
    """How pass^3 rises and falls around the best budget."""
    rows = [row for row in wall.rows if row.arm.cap in _OVERSHOOT_BUDGETS]
    header = ["budget", *(row.arm.budget_name for row in rows)]
    scores = ["pass^3", *(_points(row.pass_k) for row in rows)]
    return Grid("Overshoot, at 20 ms", header, [scores])


def _averaging(averaging: Averaging) -> Grid:
    """pass^3 averaged in the right order and in the wrong one."""
    figures = {
        "mean of cubes": f"{averaging.mean_of_cubes:.4f}",
        "cube of the mean": f"{averaging.cube_of_mean:.4f}",
        "too low by": f"{averaging.too_low_by:.1%}",
    }
    return _one_line("Order of averaging", figures)


def _relative_loss(loss: RelativeLoss) -> Grid:
    """A fall in pass^1, in points, as a share, and over a chain."""
    figures = {
        "from": f"{loss.before:.0%}",
        "to": f"{loss.after:.0%}",
        "points": f"{loss.points * 100:.0f}",
        "of what there was": f"{loss.relative:.1%}",
        f"left after {loss.steps} steps": f"{loss.chain_left:.1%}",
    }
    return _one_line("Relative loss", figures)


def _one_line(title: str, figures: Mapping[str, str]) -> Grid:
    """A table of a single line of figures, each under its name."""
    return Grid(title, list(figures), [list(figures.values())], labels=0)


def claims_grid(claims: list[Claim]) -> Grid:
    """Each claim beside its verdict."""
    body = [[each.claim, f"{each.verdict}. {each.evidence}"] for each in claims]
    return Grid("What holds", ["the study says", "recomputed"], body, labels=2)


def claims_headline(claims: list[Claim]) -> str:
    """How many of the claims hold."""
    holding = sum(each.verdict == HOLDS for each in claims)
    return f"Recomputed, {holding} of the reference study's {len(claims)} claims hold."


def _variations(variations: list[Variation]) -> Grid:
    """The best budgets under curves and deadlines that the study did not try."""
    title = "Beyond the study: best budgets at 20 ms, and the pass^3 that the paused best loses"
    body = [
        [
            each.case,
            str(each.wall_budget),
            _points(each.wall_pass_k),
            str(each.paused_budget),
            _points(each.paused_pass_k),
            _points(each.reversal),
        ]
        for each in variations
    ]
    return Grid(title, ["case", "wall", "pass^3", "paused", "pass^3", "reversal"], body)
