"""What a measurement says on stderr as it goes, because it could not wait until the end."""

import sys
from collections.abc import Sequence

from thinkclock.formats.runs.folder import Run
from thinkclock.formats.runs.verdicts import Suspicion, Verdicts
from thinkclock.formats.runs.views import trial_views
from thinkclock.report.terminal import plain, render
from thinkclock.report.trial_text import beside_gold

_TASKS_BEFORE_SUSPECTING = 5
"""With fewer, a few hard tasks at the top of a file would set the alarm off."""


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

    def before_run(self, notes: Sequence[str], warnings: Sequence[str]) -> None:
        """Say how the tasks were read."""
        if not self._shown:
            return
        _print(render([" ".join(notes)]))
        self._warn(warnings)

    def between_waves(self, run: Run) -> None:
        """Pass on what the check found, and look at the verdicts so far."""
        if not self._shown:
            return
        if run.check is not None:
            self._warn([each for each in run.check.warnings if each not in self.told])
        if self._has_suspected:
            return
        suspicion = Verdicts(run).suspicion(_TASKS_BEFORE_SUSPECTING)
        if suspicion is None:
            return
        self._has_suspected = True
        self._warn([f"{suspicion.warning} The run goes on; Ctrl-C stops it, and loses nothing."])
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
