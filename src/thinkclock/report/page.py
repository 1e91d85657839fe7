"""A report as one HTML file that works offline, and results in a notebook.

Python works out and lays out everything that a control can show. The page's script only picks one
of those views, and draws its charts.
"""

import gzip
import json
from base64 import b64encode
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import jinja2

from thinkclock.report import charts
from thinkclock.report.charts import Spec
from thinkclock.report.controls import BudgetMap
from thinkclock.report.text import Grid, printable, printable_json

MOST_ROWS = 200
"""The most rows shown of any one table, and the most warnings."""


@dataclass(frozen=True)
class Section:
    """A part of the page under one heading.

    Attributes:
        title: The heading.
        parts: Its paragraphs and tables.
        charts: The charts above those, each by an id that is unique on the page.
        intro: A sentence above the charts, on how to read them.
    """

    title: str
    parts: Sequence[str | Grid] = ()
    charts: dict[str, Spec] = field(default_factory=dict)
    intro: str = ""


@dataclass(frozen=True)
class View:
    """One whole answer.

    Attributes:
        headline: The advice.
        lead: What a reader who never ran the command needs beside it, each under a short name.
        warnings: What to know before relying on it.
        sections: The evidence.
        deadline, latency: What the sliders read while it is shown, if there are any.
    """

    headline: str
    lead: Mapping[str, str]
    warnings: Sequence[str] = ()
    sections: Sequence[Section] = ()
    deadline: str = ""
    latency: str = ""


@dataclass(frozen=True)
class Controls:
    """What the sliders can show.

    Attributes:
        views: A row for each latency, with a view for each deadline.
        start: The row and the column of the question as it was asked.
        map: The best budget in each of them.
    """

    views: Sequence[Sequence[View]]
    start: tuple[int, int]
    map: BudgetMap


@dataclass(frozen=True)
class EpisodePage:
    """One episode, as the report's picker shows it.

    Attributes:
        label: Its line in the picker.
        cause: Why it was lost, or that it passed, for the filter.
        decisive: The decision that settled it, as texts under their names.
        picture: What the model saw then, as a `data:` URL, or nothing.
        timeline: Its decisions.
    """

    label: str
    cause: str
    decisive: Mapping[str, str]
    picture: str
    timeline: Section


def page(
    asked: View,
    command: str,
    *,
    controls: Controls | None = None,
    opening: View | None = None,
    episodes: Sequence[EpisodePage] = (),
    fixed: Sequence[Section] = (),
) -> str:
    """A report, as a whole HTML document.

    Args:
        asked: The answer to the question as it was asked.
        command: What made the report, for it to name.
        controls: The answers at other deadlines and latencies, if there are any.
        opening: What comes before the controls and that answer, if anything.
        episodes: The episodes that a reader can pick from.
        fixed: Sections that the controls do not change.
    """
    level = 1 if opening is None else 2
    fixed_sections = [*fixed, *(opening.sections if opening else ())]
    data = {
        "charts": _charts_in([*asked.sections, *fixed_sections]),
        "views": [
            [_packed_view(view, level) for view in row]
            for row in (controls.views if controls else ())
        ],
        "episodes": [_packed_episode(episode) for episode in episodes],
    }
    return _render(
        "page.html",
        asked=asked,
        level=level,
        controls=controls,
        opening=opening,
        episodes=episodes,
        fixed=fixed,
        command=command,
        data=_compressed(data),
        vega=charts.drawing_script(),
    )


def fragment(parts: Iterable[str | Grid]) -> str:
    """Paragraphs and tables as HTML for a notebook. Empty parts are skipped."""
    return _render("parts.html", parts=list(filter(None, parts)))


def _packed_view(view: View, level: int) -> dict[str, Any]:
    """A view as data for the page's script: its HTML, its charts and its slider labels."""
    return {
        "html": str(_macros().view(view, level)),
        "charts": _charts_in(view.sections),
        "deadline": view.deadline,
        "latency": view.latency,
    }


def _packed_episode(episode: EpisodePage) -> dict[str, Any]:
    """An episode as data for the page's script: its HTML, its charts and its picker entry."""
    return {
        "html": str(_macros().episode(episode)),
        "charts": episode.timeline.charts,
        "label": episode.label,
        "cause": episode.cause,
    }


def _charts_in(sections: Sequence[Section]) -> dict[str, Spec]:
    return {name: spec for section in sections for name, spec in section.charts.items()}


def _compressed(data: dict[str, Any]) -> str:
    """JSON as gzip in base64. Views differ in little but their figures, so they shrink tenfold."""
    text = json.dumps(printable_json(data), separators=(",", ":"))
    return b64encode(gzip.compress(text.encode(), compresslevel=6, mtime=0)).decode()


def _macros() -> Any:
    """The Jinja macros of parts.html, callable from Python."""
    return _templates().get_template("parts.html").module


def _render(template: str, **values: Any) -> str:
    """Fill in one of the templates."""
    return _templates().get_template(template).render(values).strip()


@cache
def _templates() -> jinja2.Environment:
    """The templates, set up so that users' text is never markup."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("thinkclock.report"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_printable_unless_markup,
    )
    templates.globals["most_rows"] = MOST_ROWS
    return templates


def _printable_unless_markup(value: object) -> object:
    """What a template shows for a value. Jinja's own markup, a subclass of str, is left alone."""
    if type(value) is str:
        return printable(value)
    return value
