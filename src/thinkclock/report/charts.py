"""Charts as Vega-Lite specifications, and their PNG or SVG."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import vl_convert

from thinkclock.core.errors import InputError
from thinkclock.planning.results import Comparison, Plan
from thinkclock.report.tables import FAILURES

Spec: TypeAlias = dict[str, Any]

# Okabe and Ito's palette, without its green. Series also differ in the shape of their points.
COLOURS = ["#0072B2", "#E69F00", "#CC79A7", "#56B4E9", "#D55E00", "#888888", "#B8A800"]
CONFIG: Spec = {
    "font": "sans-serif",
    "view": {"stroke": None},
    "range": {"category": COLOURS},
    "axis": {"labelFontSize": 12, "titleFontSize": 12, "titleFontWeight": 400, "gridOpacity": 0.5},
    "legend": {
        "orient": "top",
        "offset": 26,  # clear of the label on a peak at 100%
        "columns": 4,
        "labelFontSize": 12,
        "labelLimit": 320,
        "symbolOpacity": 1,
        "title": None,
    },
    "title": {"anchor": "start", "fontSize": 14},
}


def curve_points(plan: Plan, comparisons: Sequence[Comparison]) -> list[Spec]:
    """A point for each row; a series for each clock and model that tells them apart."""
    clocks = len({each.clock for each in comparisons})
    points = []
    for each in comparisons:
        for row in each.rows:
            parts = [
                row.model if plan.several_models else None,
                each.clock.label if clocks > 1 else None,
            ]
            points.append(
                {
                    "series": ", ".join(filter(None, parts)) or each.clock.label,
                    "budget": "unnamed" if row.budget is None else row.budget,
                    "rate": round(row.pass_k, 5),
                    "low": row.low and round(row.low, 4),
                    "high": row.high and round(row.high, 4),
                    "best": row.arm == each.best.arm and each.best.works,
                }
            )
    return points


def curve_chart(plan: Plan, comparisons: Sequence[Comparison], title: str = "") -> Spec:
    """pass^k against budget, with 95% bands and marked peaks."""
    points = curve_points(plan, comparisons)
    series = list(dict.fromkeys(point["series"] for point in points))
    legend: Spec | None = {"columns": 1} if max(map(len, series)) > 22 else {}
    by_series = {
        "field": "series",
        "type": "nominal",
        "scale": {"domain": series},
        "legend": legend if len(series) > 1 else None,
    }
    y: Spec = {"field": "rate", "type": "quantitative", "title": f"pass^{plan.question.k}"}
    y["axis"] = {"format": "~%", "tickCount": 6}
    y["scale"] = {"domainMin": 0}
    peak = [{"filter": "datum.best"}]
    highest = {
        "joinaggregate": [{"op": "max", "field": "rate", "as": "top"}],
        "groupby": ["budget"],
    }
    tooltip = [{"field": "series"}, {"field": "budget"}, {"field": "rate", "format": ".1%"}]
    return {
        **({"title": title} if title else {}),
        "width": 560,
        "height": 280,
        "data": {"values": points},
        "encoding": {"x": _budget_axis(plan), "color": by_series},
        "layer": [
            {
                "transform": [{"filter": "datum.low != null"}],
                "mark": {"type": "area", "opacity": min(0.15, 0.35 / len(series))},
                "encoding": {"y": y | {"field": "low"}, "y2": {"field": "high"}},
            },
            {"mark": "line", "encoding": {"y": y}},
            {
                "mark": {"type": "point", "filled": True, "opacity": 1, "size": 45},
                "encoding": {"y": y, "shape": by_series, "tooltip": tooltip},
            },
            {
                "transform": peak,
                "mark": {"type": "point", "size": 240, "strokeWidth": 2, "opacity": 1},
                "encoding": {"y": y},
            },
            {
                "transform": [*peak, highest, {"filter": "datum.rate == datum.top"}],
                "mark": {"type": "text", "dy": -17, "fontWeight": "bold", "fontSize": 12},
                "encoding": {"y": y, "text": {"field": "budget"}},
            },
        ],
        "config": CONFIG,
    }


def causes_chart(plan: Plan, comparison: Comparison) -> Spec:
    """What became of each budget's trials."""
    fields = {"passed": "pass_1", **FAILURES}
    values = [
        {"budget": plan.name(row.arm), "outcome": name, "share": round(share, 4), "order": order}
        for row in comparison.rows
        for order, (name, field) in enumerate(fields.items())
        if (share := getattr(row, field))
    ]
    colours = dict(zip(fields, [COLOURS[0], "#B4BAC1", *COLOURS[1:3], "#555555"], strict=True))
    seen = [name for name in fields if any(each["outcome"] == name for each in values)]
    share = {"format": "%", "tickCount": 5}
    return {
        "width": 560,
        "height": 22 * len(comparison.rows),
        "data": {"values": values},
        "mark": {"type": "bar", "tooltip": True, "stroke": "white", "strokeWidth": 0.5},
        "encoding": {
            "y": {"field": "budget", "type": "ordinal", "sort": None},
            "x": {
                "field": "share",
                "type": "quantitative",
                "title": f"share of trials under {comparison.clock.label}",
                "scale": {"domain": [0, 1]},
                "axis": share,
            },
            "color": {
                "field": "outcome",
                "scale": {"domain": seen, "range": [colours[n] for n in seen]},
            },
            "order": {"field": "order"},
        },
        "config": CONFIG,
    }


def _budget_axis(plan: Plan) -> Spec:
    budgets = list(dict.fromkeys(arm.budget for arm in plan.arms))
    numbers = [budget for budget in budgets if isinstance(budget, int)]
    if len(numbers) < max(2, len(budgets)):
        axis = {"labelAngle": 0, "labelOverlap": True}
        return {"field": "budget", "type": "ordinal", "sort": budgets, "axis": axis}
    least = min(number for number in numbers if number)
    wide = max(numbers) > 12 * least
    scale: Spec = {"type": "symlog", "constant": least} if wide else {}
    return {
        "field": "budget",
        "type": "quantitative",
        "title": "thinking budget (tokens)",
        "scale": scale | {"nice": False, "zero": False, "padding": 16},
        "axis": {"values": numbers, "format": "d", "labelOverlap": "greedy", "labelSeparation": 4},
    }


def picture(spec: Spec, suffix: str) -> bytes:
    if suffix.lower() == ".png":
        return vl_convert.vegalite_to_png(spec, scale=2)
    if suffix.lower() == ".svg":
        return vl_convert.vegalite_to_svg(spec).encode()
    raise InputError(f'A chart cannot be saved as "{suffix}"; end its name in .png or .svg.')
