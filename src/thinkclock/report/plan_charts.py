"""The charts of a plan, as Vega-Lite specifications."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from thinkclock.core.episodes import CAUSE_PHRASES, LATE, OUT_OF_TIME, UNPARSED, WRONG
from thinkclock.core.reply import Floats
from thinkclock.planning.results import Comparison, Plan, Row, dominated
from thinkclock.report.charts import COLOURS, CONFIG, NEUTRAL, WIDTH, Spec, rate_axis, stacked
from thinkclock.report.plan_tables import NO_CAUSE, cause_shares, causes_to_show, timed_moment

_CURVE_HEIGHT = 280
_BAR_HEIGHT = 22
_LONGEST_NAME_IN_A_ROW = 22
"""With a longer name than this, a legend lists one series a line."""
_BAND_OPACITY = 0.15
_ALL_BANDS_OPACITY = 0.35
"""Many bands share this opacity between them, so that the lines show where they overlap."""
_WIDEST_LINEAR_RATIO = 12
"""Budgets that span more than this factor get a logarithmic axis."""
_FIRST_SAMPLES = 24
_STEEP_SHARE = 0.04
"""A stated curve is sampled until adjacent samples differ by at most this share of its peak."""
_SHORTENED_IN_THE_MIDDLE = "truncate(datum.label, 26, 'center')"
"""A Vega expression for a bar's label. Its end names the budget, and so has to stay."""
_OUTCOME_COLOURS = {
    "passed": COLOURS[0],
    **dict.fromkeys(("wrong", "differs", CAUSE_PHRASES[WRONG], NO_CAUSE), NEUTRAL),
    **dict.fromkeys(("right but late", "agrees but late", CAUSE_PHRASES[LATE]), COLOURS[1]),
    **dict.fromkeys(("no answer", CAUSE_PHRASES[UNPARSED]), COLOURS[2]),
    CAUSE_PHRASES[OUT_OF_TIME]: COLOURS[3],
    "error": "#666666",
}

_HEIGHT = 220
_WIDEST_LINEAR_FIGURES = 20
"""Figures that span more than this factor get a logarithmic axis."""
_NAME_WIDTH = 0.12
_NAME_HEIGHT = 0.08
"""The shares of a chart that a point's name takes up. It suits a short name on a phone."""
_HOLLOW_SQUARE = "M-.8,-.8H.8V.8H-.8Z M-.45,-.45V.45H.45V-.45Z"
"""An SVG path. Its inner outline runs the other way round, and so is a hole."""
_X = "x"
"""The field of a frontier chart's data that holds a point's cost or time."""
_STANDINGS = {"not beaten": "circle", "beaten on every count": _HOLLOW_SQUARE}
"""The legend label and point shape of an option: on the Pareto frontier, or dominated."""


def curve_chart(
    plan: Plan, comparisons: Sequence[Comparison], title: str = "", height: int = _CURVE_HEIGHT
) -> Spec:
    """pass^k against budget, with 95% bands and marked peaks: a line for each clock and model."""
    points = _curve_points(plan, comparisons)
    series = list(dict.fromkeys(point["series"] for point in points))
    by_series = series_encoding(series)
    rate = rate_axis(plan.metric)
    budget_axis = _budget_axis(plan)
    spec = {
        "width": WIDTH,
        "height": height,
        "data": {"values": points},
        "encoding": {"x": budget_axis, "color": by_series},
        "layer": [
            *_interval_layers(rate, len(series)),
            {"mark": "line", "encoding": {"y": rate}},
            _point_layer(rate, by_series),
            *_peak_layers(rate, is_named=len(comparisons) == 1),
        ],
        "config": CONFIG,
    }
    if title:
        return {"title": title} | spec
    return spec


def causes_chart(plan: Plan, comparison: Comparison) -> Spec:
    """What became of each budget's trials under one clock, as stacked bars."""
    segments = _bar_segments(plan, comparison)
    outcomes = ["passed", *causes_to_show(plan, comparison.rows)]
    colours = {name: _OUTCOME_COLOURS[name] for name in outcomes}
    return {
        "width": WIDTH,
        "height": _BAR_HEIGHT * len(comparison.rows),
        "data": {"values": segments},
        "mark": {"type": "bar", "stroke": "white", "strokeWidth": 0.5},
        "encoding": {
            "y": {
                "field": "budget",
                "type": "ordinal",
                "sort": None,
                "title": None,
                "axis": {"labelLimit": 0, "labelExpr": _SHORTENED_IN_THE_MIDDLE},
            },
            "x": {
                "field": "share",
                "type": "quantitative",
                "title": "share of episodes" if plan.played else "share of attempts",
                "scale": {"domain": [0, 1]},
                "axis": {"format": "%", "tickCount": 5},
            },
            "color": {
                "field": "outcome",
                "scale": {"domain": list(colours), "range": list(colours.values())},
                "legend": _legend_beside([segment["budget"] for segment in segments]),
            },
            "order": {"field": "order"},
            "tooltip": [
                {"field": "budget"},
                {"field": "outcome"},
                {"field": "share", "format": ".1%"},
            ],
        },
        "config": CONFIG,
    }


def _curve_points(plan: Plan, comparisons: Sequence[Comparison]) -> list[Spec]:
    """A point for each row, and on a stated curve for enough budgets between them.

    Figures are rounded, since a report holds many of these charts.
    """
    points = []
    for comparison in comparisons:
        best = comparison.best
        names = [_series_name(plan, comparison, row, len(comparisons)) for row in comparison.rows]
        for row, name in zip(comparison.rows, names, strict=True):
            point = {
                "series": name,
                "budget": row.arm.budget_name if row.budget is None else row.budget.value,
                "rate": round(row.pass_k, 5),
                "low": None if row.low is None else round(row.low, 4),
                "high": None if row.high is None else round(row.high, 4),
                "best": row.arm == best.arm and best.works,
                "is_row": True,
                "is_alone": names.count(name) == 1,
            }
            points.append(point)
        if comparison.curve is not None and len(comparison.rows) > 1:
            caps = [row.arm.cap or 0 for row in comparison.rows]
            for budget, rate in _samples(comparison.curve, caps).items():
                if budget not in caps:
                    points.append({"series": names[0], "budget": budget, "rate": round(rate, 4)})
    return points


def _samples(curve: Callable[[Floats], Floats], caps: list[int]) -> dict[int, float]:
    """Sample a curve over the range of `caps`, bisecting steep stretches so cliffs stay sharp."""
    spread = np.geomspace(max(min(caps), 1), max(caps), _FIRST_SAMPLES)
    budgets = np.union1d(spread.round(), caps)
    while True:
        rates = curve(budgets)
        is_steep = np.abs(np.diff(rates)) > _STEEP_SHARE * rates.max()
        can_halve = is_steep & (np.diff(budgets) > 1)
        if not can_halve.any():
            return dict(zip(map(int, budgets), map(float, rates), strict=True))
        middles = (budgets[:-1] + budgets[1:]) // 2
        budgets = np.union1d(budgets, middles[can_halve])


def _series_name(plan: Plan, comparison: Comparison, row: Row, clocks: int) -> str:
    """The name of a row's line: its model, ending and clock, as needed to tell it apart.

    With several clocks it also names the peak, since labels on peaks that lie close would collide.
    """
    model = short_model(plan, row) if plan.several_models else None
    names = [name for name in (model, row.arm.ending) if name]
    if clocks > 1 or not names:
        names.append(comparison.clock.label)
    name = ", ".join(names)
    best = comparison.best
    has_peak = (row.model, row.arm.ending) == (best.arm.model, best.arm.ending) and best.works
    if clocks > 1 and has_peak:
        name += f" (best {best.arm.budget_value})"
    return name


def short_model(plan: Plan, row: Row) -> str | None:
    """A model's name after its last "/", or the full name if short names would collide."""
    models = {arm.model for arm in plan.arms if arm.model}
    if row.model is None or len({each.rpartition("/")[2] for each in models}) < len(models):
        return row.model
    return row.model.rpartition("/")[2]


def series_encoding(series: list[str]) -> Spec:
    """The encoding that gives each line a colour or a shape. A single line has no legend."""
    encoding: Spec = {"field": "series", "type": "nominal"}
    if len(series) == 1:
        return encoding | {"legend": None}
    return encoding | {"scale": {"domain": series}, "legend": _legend_beside(series)}


def _legend_beside(names: Sequence[str]) -> Spec:
    """A legend that fits a phone: one column, if long names take up the width."""
    if max(map(len, names)) > _LONGEST_NAME_IN_A_ROW:
        return {"columns": 1}
    return {}


def _interval_layers(rate: Spec, series_count: int) -> list[Spec]:
    """The 95% band around each line, or a bar through a lone point. A stated curve has none."""
    opacity = min(_BAND_OPACITY, _ALL_BANDS_OPACITY / series_count)
    extent = {"y": rate | {"field": "low"}, "y2": {"field": "high"}}
    band = {
        "transform": [{"filter": "datum.low != null"}],
        "mark": {"type": "area", "opacity": opacity},
        "encoding": extent,
    }
    bar = {
        "transform": [{"filter": "datum.low != null && datum.is_alone"}],
        "mark": {"type": "rule", "opacity": 0.4, "strokeWidth": 3},
        "encoding": extent,
    }
    return [band, bar]


def _point_layer(rate: Spec, by_series: Spec) -> Spec:
    """A point at each budget, which shows its figures under the pointer."""
    tooltip = [{"field": "series"}, {"field": "budget"}, {"field": "rate", "format": ".1%"}]
    return {
        "transform": [{"filter": "datum.is_row"}],
        "mark": {"type": "point", "filled": True, "opacity": 1, "size": 45},
        "encoding": {"y": rate, "shape": by_series, "tooltip": tooltip},
    }


def _peak_layers(rate: Spec, *, is_named: bool) -> list[Spec]:
    """A ring around each best budget, and maybe its name above it."""
    only_peaks = [{"filter": "datum.best"}]
    ring = {
        "transform": only_peaks,
        "mark": {"type": "point", "size": 240, "strokeWidth": 2, "opacity": 1},
        "encoding": {"y": rate},
    }
    name = {
        "transform": only_peaks,
        "mark": {"type": "text", "dx": 16, "dy": -15, "fontWeight": "bold", "fontSize": 12},
        "encoding": {"y": rate, "text": {"field": "budget"}},
    }
    return [ring, name] if is_named else [ring]


def _budget_axis(plan: Plan) -> Spec:
    """A numeric axis if there are several budgets and all are numbers; else one that lists them."""
    budgets = list(dict.fromkeys(arm.budget_value for arm in plan.arms))
    caps = [budget for budget in budgets if isinstance(budget, int)]
    if len(caps) < 2 or len(caps) < len(budgets):
        axis = {"labelAngle": 0, "labelOverlap": True}
        return {"field": "budget", "type": "ordinal", "sort": budgets, "axis": axis}
    scale: Spec = {}
    least_above_zero = min(cap for cap in caps if cap > 0)
    if max(caps) > _WIDEST_LINEAR_RATIO * least_above_zero:
        # Unlike a plain logarithm, this scale has room for a budget of 0.
        scale = {"type": "symlog", "constant": least_above_zero}
    return {
        "field": "budget",
        "type": "quantitative",
        "title": "thinking budget (tokens)",
        "scale": scale | {"nice": False, "zero": False, "padding": 16},
        "axis": {"values": caps, "format": "d", "labelOverlap": "greedy", "labelSeparation": 4},
    }


def _bar_segments(plan: Plan, comparison: Comparison) -> list[Spec]:
    """A segment for each outcome that occurs at each budget, with its place in the bar."""
    segments = []
    for row in comparison.rows:
        budget = plan.name(row.arm._replace(model=short_model(plan, row)))
        shares = {"passed": row.pass_1}
        shares.update(cause_shares(plan, row))
        for order, (outcome, share) in enumerate(shares.items()):
            if share:
                segments.append(
                    {"budget": budget, "outcome": outcome, "share": round(share, 4), "order": order}
                )
    return segments


def frontier_chart(plan: Plan, comparison: Comparison) -> Spec:
    """The panels of the frontier, as one chart."""
    return stacked(*frontier_panels(plan, comparison))


def frontier_panels(plan: Plan, comparison: Comparison) -> list[Spec]:
    """A panel for each of cost and p95 time that is known, with a point for each option."""
    costs = [row.mean_cost for row in comparison.rows]
    times_s = [row.p95_seconds for row in comparison.rows]
    time_title = f"p95 seconds to {timed_moment(plan)}"
    if len(plan.overall) > 1:
        time_title += f",\nunder {comparison.clock.label}"
    return [
        _panel(plan, comparison, xs, title)
        for xs, title in [(costs, "mean dollars a request"), (times_s, time_title)]
        if any(x is not None for x in xs)
    ]


def _panel(plan: Plan, comparison: Comparison, xs: Sequence[float | None], title: str) -> Spec:
    """Success against cost or latency, with the Pareto frontier drawn as a step line."""
    is_below_stairs = dominated([row.pass_k for row in comparison.rows], xs)
    points = [
        _point(plan, comparison, row) | {_X: x, "on_stairs": not is_below}
        for row, x, is_below in zip(comparison.rows, xs, is_below_stairs, strict=True)
        if x is not None
    ]
    x_axis = _x_axis([point[_X] for point in points], title)
    _choose_named(points, is_logarithmic="type" in x_axis["scale"])
    position = {"x": x_axis, "y": rate_axis(plan.metric)}
    return {
        "width": WIDTH,
        "height": _HEIGHT,
        "data": {"values": points},
        "encoding": position,
        "layer": _layers(plan, comparison, title),
        "config": CONFIG,
    }


def _choose_named(points: list[Spec], *, is_logarithmic: bool) -> None:
    """Set `is_named` on each point whose label would not overlap another.

    The best option gets its label first, and then those on the Pareto frontier.
    """

    def across(point: Spec) -> float:
        return math.log(point[_X]) if is_logarithmic else float(point[_X])

    width = max(map(across, points)) - min(map(across, points))
    height = max(point["rate"] for point in points)
    named: list[Spec] = []
    for point in sorted(points, key=lambda each: (not each["best"], not each["on_stairs"])):
        point["is_named"] = not any(
            abs(across(point) - across(other)) <= _NAME_WIDTH * width
            and abs(point["rate"] - other["rate"]) <= _NAME_HEIGHT * height
            for other in named
        )
        if point["is_named"]:
            named.append(point)


def _point(plan: Plan, comparison: Comparison, row: Row) -> Spec:
    """One option's data record in a frontier chart, without its cost or latency."""
    on_frontier, beaten = _STANDINGS
    return {
        "series": _model_name(plan, row),
        "budget": row.arm.budget_name,
        "option": plan.name(row.arm),
        "rate": round(row.pass_k, 5),
        "standing": beaten if row.dominated else on_frontier,
        "best": row.arm == comparison.best.arm and comparison.best.works,
    }


def _model_name(plan: Plan, row: Row) -> str:
    return short_model(plan, row) or "unnamed"


def _x_axis(xs: Sequence[float], title: str) -> Spec:
    """The axis of cost or time. It is logarithmic if the values are positive and far apart."""
    scale: Spec = {"padding": 32, "nice": False, "zero": False}
    if min(xs) > 0 and max(xs) / min(xs) > _WIDEST_LINEAR_FIGURES:
        scale = {"padding": 32, "nice": False, "type": "log"}
    axis = {"format": "~g", "tickCount": 5, "labelOverlap": True, "title": title.splitlines()}
    return {"field": _X, "type": "quantitative", "scale": scale, "axis": axis}


def _layers(plan: Plan, comparison: Comparison, x_title: str) -> list[Spec]:
    """The staircase, the points, a ring around the choice, and the names of budgets."""
    # Every model is listed, so that each keeps its colour on a panel from which another is absent.
    models = dict.fromkeys(_model_name(plan, row) for row in comparison.rows)
    colour = series_encoding(list(models))
    shape = {
        "field": "standing",
        "type": "nominal",
        "scale": {"domain": list(_STANDINGS), "range": list(_STANDINGS.values())},
        "legend": {"orient": "bottom", "offset": 12},
    }
    tooltip = [
        {"field": "option"},
        {"field": "rate", "title": plan.metric, "format": ".1%"},
        {"field": _X, "title": x_title.replace("\n", " "), "format": ".3~g"},
    ]
    on_stairs = [{"filter": "datum.on_stairs"}]
    stairs = {
        "transform": on_stairs,
        "mark": {"type": "line", "interpolate": "step-after", "color": NEUTRAL},
    }
    points = {
        "mark": {"type": "point", "filled": True, "opacity": 1, "size": 70},
        "encoding": {"color": colour, "shape": shape, "tooltip": tooltip},
    }
    ring = {
        "transform": [{"filter": "datum.best"}],
        "mark": {"type": "point", "size": 280, "strokeWidth": 2, "opacity": 1},
        "encoding": {"color": colour},
    }
    names = {
        "transform": [{"filter": "datum.is_named"}],
        "mark": {"type": "text", "dy": -16, "fontSize": 12},
        "encoding": {"text": {"field": "budget"}, "color": colour},
    }
    return [stairs, points, ring, names]
