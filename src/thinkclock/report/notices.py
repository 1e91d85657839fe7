"""Notices in words, and those that a measurement prints to stderr while it runs."""

import sys
from collections.abc import Iterable, Sequence

from thinkclock.core.notices import Note, Notice, spelt
from thinkclock.formats.runs.folder import Run
from thinkclock.formats.runs.tables import check_warnings
from thinkclock.formats.runs.verdicts import Suspicion, Verdicts
from thinkclock.formats.runs.views import trial_views
from thinkclock.report.catalogue import worded
from thinkclock.report.terminal import plain, render
from thinkclock.report.trial_text import beside_gold

_TASKS_BEFORE_SUSPECTING = 5
"""With fewer, a few hard tasks at the top of a file would raise a false alarm."""


def sentence(note: Note) -> str:
    """A notice as a sentence. A plain string only has its settings rewritten, by `spelt`.

    >>> sentence(Notice("too_few_attempts", budget=64, model=None, tasks=1, k=3))
    'Left out of budget 64: 1 task with fewer than 3 attempts.'
    """
    text = note if isinstance(note, str) else worded(note)
    return spelt(text)


def sentences(notes: Iterable[Note]) -> list[str]:
    """Each of some notices in words."""
    return [sentence(note) for note in notes]


def paragraph(notes: Iterable[Note]) -> str:
    """Some notices in words, one after another."""
    return " ".join(sentences(notes))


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
