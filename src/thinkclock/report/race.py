"""The demo's race, in words, a table and a chart."""

from thinkclock.core.chat import Json
from thinkclock.report.charts import COLOURS, CONFIG, NEUTRAL, WIDTH, Spec
from thinkclock.report.text import Grid

_OUTCOMES = {"right": "right and on time", "wrong": "wrong", "late": "late"}
_BAR_CELLS = 24


def headline(race: Json) -> str:
    """How many requests each way of serving got right and on time."""
    timeout, fixed, _, governed = (way["right"] for way in race["ways"])
    return (
        f"Of {race['requests']} requests, thinkclock answered {governed} right and on time. The "
        f"best fixed budget managed {fixed}, and a plain timeout {timeout}."
    )


def method(race: Json) -> dict[str, str]:
    """What was recorded, what was modelled, and what ran, each under a short name."""
    shortest_s, longest_s = race["deadlines_s"]
    return {
        "Recorded": (
            f"{race['traces']} traces of SmolLM3-3B, two for each problem from GSM8K (as JSON "
            "and as a tool call): their tokens, and the answer after each step of thinking."
        ),
        "Modelled": (
            f"A server that takes {race['token_s'] * 1000:g} ms a token and slows with load, "
            f"{race['requests_per_s']:g} request a second, and deadlines of {shortest_s} to "
            f"{longest_s} s. A cut in mid-step gets the previous step's answer."
        ),
        "Real": (
            "The governor, in virtual time, with no policy. The fixed budget is the best in "
            f"hindsight of {len(race['fixed_budgets'])}, among them thinking off, which managed "
            f"{race['fixed_budgets'][0]['right']}. The budget per deadline assumes the speed "
            "that did best in hindsight, which the governor has to find out as it goes."
        ),
    }


def grid(race: Json, *, with_bars: bool) -> Grid:
    """Each way's counts. A terminal, which has no chart, gets a bar beside them."""
    rows = []
    for way in race["ways"]:
        bar = "█" * round(_BAR_CELLS * way["right"] / race["requests"])
        rows.append([way["way"], *[bar] * with_bars, *(str(way[name]) for name in _OUTCOMES)])
    header = ["served by", *[""] * with_bars, *_OUTCOMES.values()]
    return Grid("", header, rows, labels=1 + with_bars)


def chart(race: Json) -> Spec:
    """A bar for each way, split by how its requests ended."""
    values = [
        {"way": way["way"], "outcome": outcome, "order": order, "requests": way[name]}
        for way in race["ways"]
        for order, (name, outcome) in enumerate(_OUTCOMES.items())
    ]
    colours = {"domain": list(_OUTCOMES.values()), "range": [COLOURS[0], NEUTRAL, COLOURS[1]]}
    bars = {
        "mark": "bar",
        "encoding": {
            "color": {"field": "outcome", "scale": colours, "legend": {"offset": 8}},
            "order": {"field": "order"},
        },
    }
    counts = {
        "transform": [{"filter": "datum.order == 0"}],
        "mark": {"type": "text", "align": "right", "dx": -6, "color": "white", "fontSize": 14},
        "encoding": {"text": {"field": "requests"}},
    }
    return {
        "data": {"values": values},
        "width": WIDTH - 120,
        "height": 160,
        "encoding": {
            "y": {
                "field": "way",
                "sort": None,
                "title": None,
                "axis": {"ticks": False, "labelPadding": 6},
            },
            "x": {
                "field": "requests",
                "type": "quantitative",
                "title": "Requests",
                "axis": {"tickCount": 5},
            },
        },
        "layer": [bars, counts],
        "config": CONFIG,
    }
