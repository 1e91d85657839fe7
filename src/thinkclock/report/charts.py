"""The style that all charts share, and the drawing of one as PNG or SVG.

A chart is a Vega-Lite specification. The library that draws them is slow to load and large, so
it is imported here alone, and only when something is drawn.
"""

from functools import cache
from typing import Any, TypeAlias

from thinkclock.core.errors import InputError
from thinkclock.report.text import printable_json

Spec: TypeAlias = dict[str, Any]
"""A Vega-Lite specification, or a part of one."""

# Okabe and Ito's palette, without its green. Series also differ in the shape of their points.
COLOURS = ["#0072B2", "#E69F00", "#CC79A7", "#56B4E9", "#D55E00", "#888888", "#B8A800"]
NEUTRAL = "#9AA1A9"
WIDTH = 560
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
        "symbolBaseFillColor": NEUTRAL,
    },
    "title": {"anchor": "start", "fontSize": 14},
}
_PNG_SCALE = 2
"""Pixels to each unit of a chart's size, so that it is sharp on a dense screen."""


def rate_axis(title: str, field: str = "rate") -> Spec:
    """The encoding of a rate, in percent from 0."""
    return {
        "field": field,
        "type": "quantitative",
        "title": title,
        "axis": {"format": "~%", "tickCount": 5},
        "scale": {"domainMin": 0},
    }


def stacked(*specs: Spec) -> Spec:
    """Charts one below the other, each with its own legends."""
    parts = [{key: value for key, value in spec.items() if key != "config"} for spec in specs]
    independent = {"scale": {"color": "independent", "shape": "independent"}}
    return {"vconcat": parts, "resolve": independent, "spacing": 30, "config": CONFIG}


def picture(spec: Spec, suffix: str) -> bytes:
    """Draw a chart, as the contents of a file whose name ends in `suffix`: .png or .svg."""
    import vl_convert

    # The library aborts the whole process on a character that SVG does not allow.
    spec = printable_json(spec)
    if suffix.lower() == ".png":
        return vl_convert.vegalite_to_png(spec, scale=_PNG_SCALE)
    if suffix.lower() == ".svg":
        return vl_convert.vegalite_to_svg(spec).encode()
    raise InputError(f'A chart cannot be saved as "{suffix}"; end its name in .png or .svg.')


@cache
def drawing_script() -> str:
    """JavaScript that lets a page draw charts offline, with the global function `vegaEmbed`."""
    import vl_convert

    script = vl_convert.javascript_bundle("window.vegaEmbed = vegaEmbed;")
    # The page holds this inside a script element, which that text would close.
    return script.replace("</script", r"<\/script")
