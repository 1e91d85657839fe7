"""The choice of budget from episodes, each under the clock that it was played with."""

from dataclasses import replace

import polars as pl

from thinkclock.core.clocks import Paused
from thinkclock.core.errors import InputError, listed
from thinkclock.core.trials import Trials
from thinkclock.planning.choose import choose
from thinkclock.planning.results import Comparison, Plan, Question
from thinkclock.planning.sweep import Sweep

NOTE = (
    "Each episode counts under the clock that it was played with. Wrong is a lost episode, by "
    "slowness or not; no answer is one that reached its horizon."
)


def sweeps_by_clock(trials: Trials) -> dict[str, Sweep]:
    played = trials.frame["played_clock"]
    if played.has_nulls():
        raise InputError("Episodes and other trials cannot be compared; plan on each apart.")
    return {
        name: Sweep(replace(trials, frame=trials.frame.filter(pl.col("played_clock") == name)))
        for name in played.unique().sort()
    }


def choose_played(sweeps: dict[str, Sweep], question: Question) -> Plan:
    comparisons, warnings = list[Comparison](), list[str]()
    for clock in question.clocks:
        if clock.label not in sweeps or question.deadlines:
            asked = "under a --deadline" if question.deadlines else f"under {clock.label}"
            raise InputError(
                f"These episodes were played under {listed(sweeps)}, and not {asked}. The model "
                "was told its clock, so they cannot be rescored; play them again."
            )
        # The world has already charged the time, so nothing more is charged here.
        plan = choose(sweeps[clock.label], replace(question, clocks=(Paused(),)))
        comparisons += [replace(each, clock=clock) for each in plan.comparisons]
        warnings += plan.warnings
    return Plan(question, tuple(comparisons), (NOTE,), tuple(dict.fromkeys(warnings)), played=True)
