"""`simulate`: the best budget, from a stated curve."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from thinkclock.api.arguments import FilePath
from thinkclock.api.question import DeadlineOption, QuestionSettings, Words, clocks_of
from thinkclock.api.results.base import call_text
from thinkclock.api.results.plan import BudgetPlan, PlanResult
from thinkclock.core import defaults
from thinkclock.core.budgets import Budget
from thinkclock.core.errors import InputError, check_range, quoted
from thinkclock.core.notices import Note
from thinkclock.core.time import DeadlineFor
from thinkclock.formats.curves import read_points
from thinkclock.formats.tables import SUFFIXES
from thinkclock.planning.findings import with_assumptions
from thinkclock.planning.results import Plan, Question
from thinkclock.planning.simulator import Curve, Simulator, Tabulated, parse_curve

_MOST_DIFFICULTY = 5


def simulate(
    curve: FilePath | Mapping[int, float],
    *,
    deadline: DeadlineOption = None,
    deadline_for: str = defaults.DEADLINE_FOR,
    on_time: float | None = None,
    clock: Words = None,
    latency: Words = None,
    first_token: str | None = None,
    jitter: float = defaults.JITTER,
    shared_jitter: bool = False,
    speed: FilePath | None = None,
    budgets: str | Iterable[int] | None = None,
    difficulty: float = 0.0,
    k: int = defaults.K,
    redraw_deadlines: bool = False,
    steps: int | None = None,
    require: float | None = None,
) -> PlanResult:
    """Find the thinking budget with the highest pass^k, for a stated curve of accuracy.

    pass^k is the chance that all of k attempts at a task are right and on time. Every task spends
    its whole budget. The figures are integrated, not sampled, so they have no intervals.

    Args:
        curve: Accuracy at a budget of B tokens. `saturating:H` is B / (B + H). `plateau:H,TOP` is
            the same until it reaches TOP. `overthinking:H,PEAK` falls again after PEAK tokens. For
            straight lines between points, give `table:64=0.2,256=0.6`, or a file with the columns
            `budget` and `accuracy`. In Python, also a dict such as `{64: 0.2, 256: 0.6}`.
        deadline: The time allowed for a task: `5s`, a uniform range `2s..12s`, `exponential:5s`,
            `lognormal:5s,0.6`, or a file of observed deadlines. In Python, also a number of
            seconds.
        deadline_for: `last-token`, or `first-answer` if only the first token of the answer has to
            come by the deadline, as in voice and streamed chat. A curve has no answer tokens, so
            the figures are the same.
        on_time: Choose only among the budgets with at least this share of their replies on
            time, right or not, such as 0.95.
        clock: What thinking is charged: `wall` (the time at `latency` or `speed`), `token` or
            `token:RATE` (its tokens, at so many a second) or `paused` (nothing). Write
            `paused,wall` to compare several. By default `wall` if there is a deadline, and `paused`
            if not. In Python, also a list.
        latency: The wall clock's time for each token, such as `20ms`. Write `10ms,20ms` to compare
            several. In Python, also a list.
        first_token: The wait for the first token, such as `300ms`. Needs `latency`.
        jitter: The sigma, up to 3, of a lognormal factor on the time. Needs `latency`.
        shared_jitter: Draw that factor once for each task, not for each attempt.
        speed: A result file of vllm bench serve, GuideLLM or llama-bench. Each load in it gives
            a wall clock, in place of `latency`, `first_token` and `jitter`.
        budgets: The numbers of tokens to compare, such as `64,256`. By default every whole budget
            is searched, up to 131,072 or the end of a table. In Python, also a list.
        difficulty: How much tasks differ: each needs a lognormal multiple of the curve's
            tokens, with this sigma, up to 5.
        k: How many attempts at a task must all pass.
        redraw_deadlines: Draw a random deadline for each attempt, not once for each task.
        steps: Also give the chance that a chain of this many decisions all succeed.
        require: A pass^k from 0 to 1 that the best budget must reach. If it falls short, the result
            says what deadline or speed would reach it, and the command exits with code 1.
            In Python, the result's `met` says whether it is reached.

    Returns:
        The best budget, and the rates of the budgets around it. It prints as a summary, and can
        save a chart, a report or a table.

    Raises:
        InputError: If an argument cannot be used. The message says which, and what to do.

    Example:
        >>> import thinkclock
        >>> thinkclock.simulate("saturating:192", deadline="2s..12s", latency="20ms").budget
        318
    """
    # This comes first, while the arguments are the only local names.
    arguments = dict(locals())
    call = call_text("simulate", arguments)
    settings = QuestionSettings.parse(arguments)
    simulator = _simulator(curve, difficulty, budgets)

    notes = ["Modelled from the stated curve; nothing was measured or sampled."]
    if settings.deadline_for is DeadlineFor.FIRST_ANSWER:
        notes.append("The answer begins as the budget ends; its own tokens are not charged.")
    clock_notes: list[Note] = []
    clocks = clocks_of(settings.clock_names, settings.walls, bool(settings.deadlines), clock_notes)
    if settings.deadlines.by_scenario:
        raise InputError("`deadline`: a curve has no scenarios; give one deadline, such as 5s.")
    if budgets is None:
        smallest, largest = simulator.curve.span
        notes.append(f"The best is found among all whole budgets from {smallest} to {largest:,}.")

    def solve(question: Question) -> Plan:
        answer = with_assumptions(simulator.solve(question), settings.speeds)
        return answer.with_remarks(notes=notes)

    name = "the given points" if isinstance(curve, Mapping) else str(curve)
    subject = f"No model was measured. Accuracy follows a stated curve: {name}."
    answer = solve(settings.question(clocks, k)).with_remarks(notes=clock_notes)
    return PlanResult(BudgetPlan(answer, solve, subject), settings, call)


def _simulator(
    curve: FilePath | Mapping[int, float], difficulty: float, budgets: str | Iterable[int] | None
) -> Simulator:
    """The simulator that these arguments of `simulate` describe."""
    check_range("`difficulty`", difficulty, 0, _MOST_DIFFICULTY)
    parsed_curve = _read_curve(curve)
    if budgets is None:
        return Simulator(parsed_curve, difficulty)
    caps = [_cap_on(parsed_curve, budget) for budget in Budget.parse_list(budgets, "`budgets`")]
    return Simulator(parsed_curve, difficulty, tuple(caps))


def _read_curve(curve: FilePath | Mapping[int, float]) -> Curve:
    """The curve that a mapping of points, a file or a formula states."""
    if isinstance(curve, Mapping):
        return Tabulated(tuple(sorted(curve.items())))
    path = str(curve).removeprefix("table:")
    # A table's ending marks a file even if it is missing, so that the error says so.
    if os.path.isfile(path) or path.lower().endswith(SUFFIXES):
        return Tabulated(read_points(Path(path)))
    return parse_curve(str(curve))


def _cap_on(curve: Curve, budget: Budget) -> int:
    """A budget's number of tokens. Refuses one at which the curve has no value."""
    if budget.tokens is None:
        raise InputError(f"`budgets`: a curve has no value at {quoted(budget)}; use tokens.")
    smallest, largest = curve.span
    if isinstance(curve, Tabulated) and not smallest <= budget.tokens <= largest:
        raise InputError(f"`budgets`: {budget} is outside the table; use {smallest} to {largest}.")
    return budget.tokens
