"""The summary tables of a run, of a server's speeds, and of a policy."""

from collections.abc import Mapping, Sequence
from typing import Any

from thinkclock.core.clocks import Speed, Spread
from thinkclock.core.policy import Policy, Step
from thinkclock.core.time import format_duration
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
    """A number to so many decimals, or a dash if it is not known."""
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
