"""Charts as Vega-Lite specifications, and their PNG or SVG."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import vl_convert

from thinkclock.core.errors import InputError
from thinkclock.planning.results import Comparison, Plan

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
        "labelFontSize": 12,
        "labelLimit": 320,
        "symbolOpacity": 1,
        "title": None,
    },
    "title": {"anchor": "start", "fontSize": 14},
}


def curve_points(plan: Plan, comparisons: Sequence[Comparison]) -> list[Spec]:
    """A point for each row; a series for each clock, scenario and model that tells them apart."""
    clocks = len({each.clock for each in comparisons})
    points = []
    for each in comparisons:
        for row in each.rows:
            parts = [
                each.scenario,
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
                    "best": row.arm == each.best.arm and each.best.pass_k > 0,
                }
            )
    return points


def curve_chart(plan: Plan, comparisons: Sequence[Comparison], title: str = "") -> Spec:
    """pass^k against budget, with 95% bands and marked peaks."""
    points = curve_points(plan, comparisons)
    series = list(dict.fromkeys(point["series"] for point in points))
    legend = {"columns": 4 if max(map(len, series)) < 16 else 1} if len(series) > 1 else None
    by_series = {
        "field": "series",
        "type": "nominal",
        "scale": {"domain": series},
        "legend": legend,
    }
    y: Spec = {"field": "rate", "type": "quantitative", "title": f"pass^{plan.question.k}"}
    y["axis"] = {"format": "~%", "tickCount": 6}
    y["scale"] = {"domainMin": 0}
    peak = [{"filter": "datum.best"}]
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
                "mark": {"type": "area", "opacity": 0.13},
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
                "transform": peak,
                "mark": {"type": "text", "dy": -17, "fontWeight": "bold", "fontSize": 12},
                "encoding": {"y": y, "text": {"field": "budget"}},
            },
        ],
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


def picture(spec: Spec, suffix: str) -> str | bytes:
    if suffix.lower() == ".png":
        return vl_convert.vegalite_to_png(spec, scale=2)
    if suffix.lower() == ".svg":
        return vl_convert.vegalite_to_svg(spec)
    raise InputError(f'A chart cannot be saved as "{suffix}"; end its name in .png or .svg.')
