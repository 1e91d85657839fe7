"""`plan`: the best budget, from trials."""

from collections.abc import Mapping
from typing import Any

from thinkclock.api.question import (
    DeadlineOption,
    Words,
    assumptions,
    check_counts,
    clocks_of,
    deadlines_of,
    modelled_walls,
)
from thinkclock.api.results import PlanResult
from thinkclock.core.errors import counted
from thinkclock.formats.sources import read_trials
from thinkclock.planning.choose import choose
from thinkclock.planning.results import Question
from thinkclock.planning.sweep import Sweep
from thinkclock.planning.timing import Draws

DEFAULT_K = 3


def plan(
    trials: Any,
    *,
    deadline: DeadlineOption = None,
    clock: Words = None,
    latency: Words = None,
    first_token: str | None = None,
    jitter: float = 0.0,
    shared_jitter: bool = False,
    k: int | None = None,
    redraw_deadlines: bool = False,
    steps: int | None = None,
    columns: Mapping[str, str] | None = None,
    seed: int = 0,
) -> PlanResult:
    """Find the budget with the highest pass^k.

    `trials` is a path, a Polars or pandas data frame, or a list of them. The other arguments
    are the flags of `thinkclock plan`, written the same way: `deadline="2s..12s"`,
    `clock="paused,wall"`, `latency=["10ms", "20ms"]`. Raises InputError on bad input.
    """
    check_counts(k, steps, seed)
    deadlines, walls = deadlines_of(deadline), modelled_walls(latency, first_token, jitter)
    read = read_trials(trials if isinstance(trials, list | tuple) else [trials], columns or {})
    sweep = Sweep(read)
    notes = [f"From {counted(read.frame.height, 'trial')} of {counted(sweep.shape[0], 'task')}."]
    clocks = clocks_of(clock, walls, bool(deadlines) or read.has("deadline"), notes)
    if k is None:
        k = min(DEFAULT_K, sweep.fewest_attempts)
        if k < DEFAULT_K:
            notes.append(f"k is {k}, because a task has only {counted(k, 'attempt')}.")
    question = Question(clocks, deadlines, k, Draws(redraw_deadlines, shared_jitter), steps, seed)
    notes += [*read.notes, *assumptions(question)]
    return PlanResult(choose(sweep, question), notes, list(read.warnings))
