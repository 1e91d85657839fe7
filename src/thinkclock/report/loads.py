"""A plan under the loads of a serving benchmark: success and the best budget as load rises."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from thinkclock.core.time import ModelledWall, format_duration
from thinkclock.planning.results import Comparison, Plan
from thinkclock.report.charts import CONFIG, NEUTRAL, WIDTH, Spec, rate_axis
from thinkclock.report.text import MISSING, Grid, percent, percent_range

_LOAD = re.compile(r"(?P<server>.*?) ?(?P<load>(?P<number>[\d.]+|all)(?:/s| at once))")
"""Matches a load's name as `formats.speeds` writes it, such as "vllm 10/s" or "8 at once"."""


class Load(NamedTuple):
    """The parts of a load's name, such as "vllm 10/s", and a number by which loads are ordered."""

    server: str
    amount: float
    name: str


def load_of(comparison: Comparison) -> Load:
    """Parse the name of a comparison's load. An unrecognised one is ordered by time per token."""
    clock = comparison.clock
    if not isinstance(clock, ModelledWall) or clock.load is None:
        return Load("", 0, clock.label)
    found = _LOAD.fullmatch(clock.load)
    if found is None:
        return Load("", clock.latency_s, clock.load)
    amount = math.inf if found["number"] == "all" else float(found["number"])
    server = found["server"].removesuffix(clock.run_label).strip()
    return Load(server, amount, found["load"])


def in_order_of_load(comparisons: Sequence[Comparison]) -> list[Comparison]:
    """Other clocks as they came, and then each server's loads from the lightest."""
    loaded = sorted((each for each in comparisons if each.load), key=load_of)
    return [*(each for each in comparisons if not each.load), *loaded]


def loaded_comparisons(plan: Plan) -> list[Comparison]:
    """The comparisons at a benchmark's loads, in order; empty unless there are several."""
    loaded = in_order_of_load([each for each in plan.overall if each.load])
    return loaded if len(loaded) > 1 else []


def load_grid(plan: Plan) -> Grid:
    """For each load: how fast the server is, the best budget, and how that does."""
    body = []
    for each in loaded_comparisons(plan):
        assert isinstance(each.clock, ModelledWall)
        best = each.best
        body.append(
            [
                str(each.load),
                _best_name(plan, each),
                format_rate(each.requests_per_s(each.best_row) if best.works else None),
                percent(best.pass_1),
                percent(best.pass_k),
                percent_range(best.low, best.high),
                percent(best.expected),
                percent(each.best_row.on_time) if best.works else MISSING,
                format_duration(each.clock.first_token_s),
                format_duration(each.clock.latency_s),
            ]
        )
    header = ["benchmark's load", "best budget", "your requests/s", "right and on time"]
    header += [plan.metric, "95% interval", "on new tasks", "on time", "first token", "each token"]
    return Grid("", header, body, labels=2)


def format_rate(requests_per_s: float | None) -> str:
    """A modelled rate of requests, to two significant digits or else to the whole request."""
    if requests_per_s is None:
        return MISSING
    return f"{requests_per_s:.2g}" if requests_per_s < 10 else f"{requests_per_s:,.0f}"


def load_chart(plan: Plan) -> Spec:
    """The best pass^k at each load: a line for each server, and a colour for each best budget."""
    comparisons = loaded_comparisons(plan)
    loads = sorted(map(load_of, comparisons), key=lambda load: load.amount)
    values = [
        {
            "server": load_of(each).server,
            "load": load_of(each).name,
            "best": _best_name(plan, each),
            "rate": round(each.best.pass_k, 5),
        }
        for each in comparisons
    ]
    server: Spec = {"field": "server", "legend": {"title": "server"}}
    if len({load.server for load in loads}) == 1:
        server["legend"] = None
    best = {"field": "best", "sort": None, "legend": {"title": "best budget"}}
    tooltip = [{"field": "load"}, {"field": "best"}, {"field": "rate", "format": ".1%"}]
    return {
        "width": WIDTH,
        "height": 260,
        "data": {"values": values},
        "encoding": {
            "x": {
                "field": "load",
                "type": "ordinal",
                "title": "the benchmark's load",
                "sort": list(dict.fromkeys(load.name for load in loads)),
                "axis": {"labelAngle": -35},
            },
            "y": rate_axis(f"{plan.metric} at the best budget"),
        },
        "layer": [
            {
                "mark": {"type": "line", "color": NEUTRAL},
                "encoding": {"detail": {"field": "server"}},
            },
            {
                "mark": {"type": "point", "filled": True, "opacity": 1, "size": 130},
                "encoding": {"color": best, "shape": server, "tooltip": tooltip},
            },
        ],
        "config": CONFIG,
    }


def _best_name(plan: Plan, comparison: Comparison) -> str:
    return plan.name(comparison.best.arm) if comparison.best.works else "none works"
