"""Notices in words, and those that a measurement prints to stderr while it runs."""

import re
import string
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from thinkclock.core.errors import counted, listed, quoted
from thinkclock.core.notices import Note, Notice, spelt
from thinkclock.core.prices import format_dollars
from thinkclock.core.time import format_duration
from thinkclock.formats.runs.folder import Run
from thinkclock.formats.runs.tables import check_warnings
from thinkclock.formats.runs.verdicts import Suspicion, Verdicts
from thinkclock.formats.runs.views import trial_views
from thinkclock.report.catalogue import NOTES, WARNINGS
from thinkclock.report.terminal import plain, render
from thinkclock.report.trial_text import beside_gold

TEMPLATES = NOTES | {code: text for group in WARNINGS.values() for code, text in group.items()}

_OPTIONAL_PART = re.compile(r"\[([^][]*)\]")
_FIGURE = re.compile(r"\{(\w+)")

_TASKS_BEFORE_SUSPECTING = 5
"""With fewer, a few hard tasks at the top of a file would raise a false alarm."""


def sentence(note: Note) -> str:
    """A notice in words. A note that is already worded only has its settings spelt.

    >>> sentence(Notice("too_few_attempts", budget=64, model=None, tasks=1, k=3))
    'Left out of budget 64: 1 task with fewer than 3 attempts.'
    """
    text = note if isinstance(note, str) else _worded(note)
    return spelt(text)


def sentences(notes: Iterable[Note]) -> list[str]:
    """Each of some notices in words."""
    return [sentence(note) for note in notes]


def paragraph(notes: Iterable[Note]) -> str:
    """Some notices in words, one after another."""
    return " ".join(sentences(notes))


def _worded(notice: Notice) -> str:
    figures = notice.figures
    if notice.code not in TEMPLATES:  # a later release stored it in a run
        return f"{notice.code}: {figures}"
    template = _without_unknown_parts(TEMPLATES[notice.code], figures)
    text = _Formatter().format(template, **figures)
    if "clocks" in figures:
        return f"{listed(figures['clocks'])}: {text}"
    return text


def _without_unknown_parts(template: str, figures: Mapping[str, Any]) -> str:
    """A template less each [optional part] that lacks a figure, and less the brackets."""

    def kept(part: re.Match[str]) -> str:
        is_known = all(figures.get(name) not in (None, []) for name in _FIGURE.findall(part[1]))
        return part[1] if is_known else ""

    return _OPTIONAL_PART.sub(kept, template)


class _Formatter(string.Formatter):
    """Adds the format specs that the catalogue's docstring lists."""

    def format_field(self, value: Any, format_spec: str) -> str:
        if format_spec.startswith("#"):
            return counted(value, format_spec.removeprefix("#"))
        match format_spec:
            case "list":
                return listed(value)
            case "quoted":
                return listed(map(quoted, value)) if isinstance(value, list) else quoted(value)
            case "time":
                return format_duration(value)
            case "dollars":
                return format_dollars(value)
        return format(value, format_spec)


class Notices:
    """Prints how the tasks were read, and says so once if the grading starts to look broken.

    Args:
        shown: Whether to print anything.

    Attributes:
        told: What it has printed, which need not be printed again with the result.
    """

    def __init__(self, *, shown: bool) -> None:
        self._shown = shown
        self._has_suspected = False
        self.told: list[str] = []

    def before_run(self, notes: Sequence[Note], warnings: Sequence[Notice]) -> None:
        """Say how the tasks were read."""
        if not self._shown:
            return
        _print(render([paragraph(notes)]))
        self._warn(sentences(warnings))

    def between_waves(self, run: Run) -> None:
        """Pass on what the check found, and look at the verdicts so far."""
        if not self._shown:
            return
        self._warn([each for each in sentences(check_warnings(run)) if each not in self.told])
        if self._has_suspected:
            return
        suspicion = Verdicts(run).suspicion(_TASKS_BEFORE_SUSPECTING)
        if suspicion is None:
            return
        self._has_suspected = True
        warning = sentence(suspicion.warning)
        self._warn([f"{warning} The run goes on; Ctrl-C stops it, and loses nothing."])
        examples = examples_of(suspicion, run)
        _print(render(examples))
        self.told += examples

    def _warn(self, warnings: Sequence[str]) -> None:
        for warning in warnings:
            _print(plain(f"warning: {warning}").plain)
        self.told += warnings


def examples_of(suspicion: Suspicion, run: Run) -> list[str]:
    """The replies that raise a suspicion, each beside its gold."""
    return [beside_gold(view) for view in trial_views(run, suspicion.examples)]


def _print(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
