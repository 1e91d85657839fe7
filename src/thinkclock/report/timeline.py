"""An episode over time: what was seen, how long the thinking took, and what had changed."""

from collections.abc import Iterator, Mapping, Sequence
from textwrap import shorten
from typing import Any

from thinkclock.report.charts import COLOURS, CONFIG, Spec
from thinkclock.report.grid import Grid
from thinkclock.report.page import Section

Episode = Mapping[str, Any]
MOST_TURNS = 30


def timelines(episodes: Sequence[Episode]) -> Iterator[Section]:
    for at, episode in enumerate(episodes):
        turns = episode["turns"][:MOST_TURNS]
        title = (
            f"Timeline: {episode['task']} at {episode['budget']} under {episode['played_clock']}"
        )
        shown = f"Decisions 1 to {len(turns)} of {len(episode['turns'])}: {episode['outcome']}."
        rows = [
            [
                f"{turn['at_s']:.1f} s",
                _brief(turn["seen"]),
                f"{turn['landed_s'] - turn['at_s']:.2f} s, {turn['tokens']} tokens",
                "unchanged"
                if turn["found"] == turn["seen"]
                else _brief(turn["found"] or "nothing to decide"),
                f"{_brief(turn['action'])} ({turn['result']})",
            ]
            for turn in turns
        ]
        grid = Grid("", ["at", "seen", "thinking", "on landing", "action"], rows, labels=5)
        yield Section(title, [shown, grid], {f"timeline-{at}": _chart(turns)})


def _brief(text: str) -> str:
    return shorten(text.replace("\n", " / "), 240, placeholder=" ...")


def _chart(turns: Sequence[Episode]) -> Spec:
    values = [
        {"decision": number, **{name: turn[name] for name in ("at_s", "landed_s", "result")}}
        for number, turn in enumerate(turns, start=1)
    ]
    x = {"type": "quantitative", "title": "world time (s), from seeing to landing"}
    result = {"field": "result", "scale": {"domain": ["acted", "dropped", "unparsed"]}}
    return {
        "width": 560,
        "height": 18 * len(turns),
        "data": {"values": values},
        "encoding": {"y": {"field": "decision", "type": "ordinal"}},
        "layer": [
            {
                "mark": {"type": "bar", "color": COLOURS[5], "opacity": 0.4},
                "encoding": {"x": x | {"field": "at_s"}, "x2": {"field": "landed_s"}},
            },
            {
                "mark": {"type": "point", "filled": True, "size": 70, "opacity": 1},
                "encoding": {"x": x | {"field": "landed_s"}, "color": result, "shape": result},
            },
        ],
        "config": CONFIG,
    }
