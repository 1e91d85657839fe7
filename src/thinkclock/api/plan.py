"""`plan`: the best budget, from trials."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from thinkclock.api.arguments import FilePath
from thinkclock.api.question import (
    DeadlineOption,
    QuestionSettings,
    Words,
    capacity_questions,
    clocks_of,
)
from thinkclock.api.results.base import call_text
from thinkclock.api.results.plan import BudgetPlan, PlanResult, StoppingResult
from thinkclock.core import defaults
from thinkclock.core.budgets import MAX_BUDGET
from thinkclock.core.errors import InputError, check_kind, check_range, counted, listed
from thinkclock.core.notices import Note, Notice
from thinkclock.core.policy import FittedRule
from thinkclock.core.prices import PriceOption, Prices, prices_of
from thinkclock.core.probes import StopRule, check_stop_rule
from thinkclock.core.time import parse_clock
from thinkclock.core.trials import Probes, Trials
from thinkclock.formats.policies import PolicyLike, policy_of
from thinkclock.formats.sources import Reader
from thinkclock.planning.batching import single_stream
from thinkclock.planning.capacity import (
    Capacities,
    CapacityQuestion,
    capacities_from_probes,
    capacities_from_trials,
)
from thinkclock.planning.choose import choose, choose_played, played_under, sweeps_by_clock
from thinkclock.planning.costs import priced
from thinkclock.planning.findings import omitted_wait, with_assumptions
from thinkclock.planning.policies import model_by_deadline
from thinkclock.planning.replay import MeanLimit
from thinkclock.planning.results import Comparison, Plan, Question, Solver
from thinkclock.planning.stopping import Stopping, fit_stopping
from thinkclock.planning.sweep import Sweep

_MOST_NAMES = 6


def plan(
    trials: Any,
    *,
    deadline: DeadlineOption = None,
    deadline_for: str = defaults.DEADLINE_FOR,
    on_time: float | None = None,
    price: PriceOption = None,
    max_cost: float | None = None,
    mean_tokens: float | None = None,
    capacity: float | None = None,
    per_stream: str | None = None,
    clock: Words = None,
    latency: Words = None,
    first_token: str | None = None,
    jitter: float = defaults.JITTER,
    shared_jitter: bool = False,
    speed: FilePath | None = None,
    k: int | None = None,
    redraw_deadlines: bool = False,
    steps: int | None = None,
    columns: Mapping[str, str] | None = None,
    score: str | None = None,
    as_recorded: bool = False,
    require: float | None = None,
    policy: PolicyLike | None = None,
    seed: int = defaults.SEED,
    stop_rule: StopRule | Mapping[str, StopRule] | None = None,
) -> PlanResult:
    """Find the thinking budget with the highest pass^k, from trials.

    pass^k is the chance that all of k attempts at a task are right and on time. No model is
    called, so one set of trials answers for any deadline, clock or serving speed. From probes, it
    also fits a rule that stops thinking when the model is sure.

    Each task counts alike, however many attempts it has. A trial with no known time is not on
    time, and counts as the slowest in p50 and p95. A failed call counts by its time, but as late
    under `on_time`. Runs that are saved as one policy must share their control and answer prefixes.

    Args:
        trials: Tables, runs, other tools' logs, or folders of those. A table has a row for each
            attempt, with the columns `task` and `correct`, and usually `budget` and `seconds` or
            `output_tokens`. For a file that does not name its budget, write `FILE=BUDGET`. A table
            may hold probes instead, with `thinking_tokens`, `confidence`, `finished` and
            `answer_tokens`. In Python, one of these or a list; also a Polars or pandas data frame,
            or the result of `measure` or `play`.
        deadline: The time allowed for a task: `5s`, a uniform range `2s..12s`, `exponential:5s`,
            `lognormal:5s,0.6`, a file of observed deadlines, or the log of `serve`. For one
            scenario, write `SCENARIO=DEADLINE`, as in `chat=2s`; several may be given. By default
            each trial has the one in its deadline column. In Python, also a number of seconds, a
            dict such as `{"chat": "2s"}`, or a list such as `["chat=2s", "10s"]`.
        deadline_for: `last-token`, or `first-answer` if only the first token of the answer has to
            come by the deadline, as in voice and streamed chat. Clocks then charge
            `first_answer_seconds` or `thinking_tokens`.
        on_time: Choose only among the budgets with at least this share of their replies on
            time, right or not, such as 0.95.
        price: Dollars for a million tokens of input and of output, and perhaps of cached input:
            `1.25,10` or `1.25,10,0.125`. For one model, write `MODEL=IN,OUT`, as in `o3=2,8`;
            several may be given. A trial with its own `cost` keeps that. In Python, also a tuple
            such as `(1.25, 10)`, a dict such as `{"o3": "2,8"}`, or a list such as `["o3=2,8",
            "1,4"]`.
        max_cost: Choose only among the budgets that cost at most this many dollars a request,
            on average.
        mean_tokens: With probes, choose the best stop rule that writes at most this many tokens
            a request, on average. It needs no deadline or times.
        capacity: Also say how many requests a second one server carries with this share right
            and on time, such as 0.75. Of stop rules, the one that carries the most is then
            chosen, and if none reaches that share, none qualifies. Needs `deadline`, and `speed`
            or `per_stream`.
        per_stream: For `capacity`, what each other stream adds to `latency`, such as `0.25ms`.
        clock: What a trial is charged: `wall` (its seconds), `token` or `token:RATE` (its tokens,
            at so many a second) or `paused` (nothing). Write `paused,wall` to compare several. By
            default `wall` if there is a deadline, and `paused` if not. In Python, also a list.
        latency: Model the wall clock at this time for each token, such as `20ms`, in place of the
            recorded seconds. Write `10ms,20ms` to compare several. In Python, also a list.
        first_token: The modelled wait for the first token, such as `300ms`. Needs `latency`.
        jitter: The sigma, up to 3, of a lognormal factor on the modelled time. Needs `latency`.
        shared_jitter: Draw that factor once for each task, not for each attempt.
        speed: A result file of vllm bench serve, GuideLLM or llama-bench, or the log of `serve`.
            Each load in it gives a modelled wall clock, in place of `latency`, `first_token` and
            `jitter`.
        k: How many attempts at a task must all pass. By default 3, or the fewest attempts that
            any task has.
        redraw_deadlines: Draw a random deadline for each attempt, not once for each task.
        steps: Also give the chance that a chain of this many decisions all succeed.
        columns: A table's own name for one of our columns, as in `correct=reward`; several may be
            given. In Python, a dict such as `{"correct": "reward"}`.
        score: Which scorer, filter or metric to use, in a log that has several.
        as_recorded: Keep the times of a run's batched calls, not correcting them to those of a
            single stream.
        require: A pass^k from 0 to 1 that the best budget must reach. If it falls short, the result
            says what deadline or speed would reach it, and the command exits with code 1.
            In Python, the result's `met` says whether it is reached.
        policy: A policy that is in use, to score on these trials beside one that is fitted to them.
        seed: Seeds the estimates for new tasks: of the best budget, and of a policy's gain.
        stop_rule: In Python, a `StopRule` of your own to replay on probes beside the fitted one, or
            a dict of them by name. The result's `own_rules` says how each does.

    Returns:
        The best budget, every budget's rates with their intervals, and any warnings. It prints
        as a summary, has a `policy`, and can save a chart, a report or a table. Its choice is a
        stop rule for probes alone, and for a run with probes under `mean_tokens` or `stop_rule`,
        or under `max_cost` with no deadline.

    Raises:
        InputError: If the trials or an argument cannot be used. The message says what was
            found, where, and what to do.

    Example:
        >>> import polars as pl
        >>> import thinkclock
        >>> trials = pl.DataFrame({
        ...     "task": ["a", "b", "a", "b", "a", "b"],
        ...     "budget": [64, 64, 256, 256, 1024, 1024],
        ...     "correct": [True, False, True, True, True, True],
        ...     "seconds": [1.1, 1.2, 3.9, 4.2, 15.0, 17.5],
        ... })
        >>> thinkclock.plan(trials, deadline="5s").budget
        256
        >>> thinkclock.plan(trials, deadline="2s").budget
        64
    """
    # This comes first, while the arguments are the only local names.
    arguments = dict(locals())
    call = call_text("plan", arguments)
    settings = QuestionSettings.parse(arguments)
    prices = prices_of(price)
    check_kind("`columns`", columns, Mapping, "a dict")
    reader = Reader(dict(columns) if columns else {}, score)
    sources = trials if isinstance(trials, list | tuple) else [trials]
    load_questions = capacity_questions(capacity, per_stream, settings)
    check_range("`mean_tokens`", mean_tokens, 1, MAX_BUDGET)
    own_rules = _named_rules(stop_rule)
    live_policy = None if policy is None else policy_of(policy)
    measured, probes = reader.read(sources)
    wants_stop_rule = mean_tokens is not None or bool(own_rules)
    if wants_stop_rule and not probes:
        setting = "`stop_rule`" if own_rules else "`mean_tokens`"
        raise InputError(
            f"{setting} needs probes, and there are none; measure with `probes=True`, or give a "
            "table of them."
        )

    only_cost_limits = max_cost is not None and not settings.deadlines
    if probes and (measured is None or wants_stop_rule or only_cost_limits):
        if live_policy is not None:
            raise InputError("`policy` is scored on trials under a deadline, and not on probes.")
        if len(probes) > 1:
            models = listed(str(each.model) for each in probes)
            raise InputError(f"The probes are of several models, {models}; plan on one.")
        limit = MeanLimit(
            tokens=math.inf if mean_tokens is None else mean_tokens,
            dollars=math.inf if max_cost is None else max_cost,
        )
        return _plan_probes(probes[0], limit, own_rules, prices, settings, load_questions, call)
    assert measured is not None  # the sources hold one or the other
    measured = priced(single_stream(measured, as_recorded=as_recorded), prices)
    # These columns have served their purpose, and planning needs their memory.
    measured = replace(measured, frame=measured.frame.drop("attempt", "prompt_tokens"))
    result = plan_trials(measured, settings, call, probes=probes, load_questions=load_questions)
    return result if live_policy is None else result._with_score_of(live_policy)


def _named_rules(given: StopRule | Mapping[str, StopRule] | None) -> dict[str, StopRule]:
    """The rules of a `stop_rule` argument. A single function goes by its own name."""
    if given is None:
        return {}
    if isinstance(given, Mapping):
        rules = {str(name): rule for name, rule in given.items()}
    else:
        rules = {getattr(given, "__name__", type(given).__name__): given}
    for rule in rules.values():
        check_stop_rule(rule, "`stop_rule`")
    return rules


def _plan_probes(
    probes: Probes,
    limit: MeanLimit,
    own_rules: Mapping[str, StopRule],
    prices: Prices,
    settings: QuestionSettings,
    load_questions: Sequence[CapacityQuestion],
    call: str,
) -> StoppingResult:
    """Fit a stop rule within a limit. Times and deadlines play no part."""
    price = prices.of_models([probes.model])[probes.model]
    if price is None and limit.dollars < math.inf:
        raise InputError('`max_cost` needs a price for the tokens; add `price="1.25,10"`.')
    if settings.constraints.on_time is not None:
        raise InputError(
            "`on_time` needs the times of trials, and a stop rule is fitted without any; leave it "
            "out. The governor cuts at each deadline all the same."
        )
    if settings.require is not None and settings.deadlines:
        raise InputError(
            "`require` would be checked with no deadline, since a stop rule is fitted without "
            "times; leave out `deadline`, or `require`."
        )
    stopping = fit_stopping(probes, limit, price, settings.seed, own_rules)
    if (settings.deadlines and not load_questions) or settings.k or settings.clock_names:
        warnings = (*stopping.warnings, Notice("stop_rule_ignores_time"))
        stopping = replace(stopping, warnings=warnings)
    # There is one rule to recommend, so it is chosen for the first server.
    capacities = [capacities_from_probes(stopping, each) for each in load_questions[:1]]
    if capacities and isinstance(rule := capacities[0].highest.choice, FittedRule):
        stopping = stopping.recommending(rule)
    return StoppingResult(stopping, settings, call, capacities=capacities)


def plan_trials(
    trials: Trials,
    settings: QuestionSettings,
    call: str,
    preface: Sequence[str] = (),
    *,
    probes: Sequence[Probes] = (),
    load_questions: Sequence[CapacityQuestion] = (),
) -> PlanResult:
    """Plan on trials that have been read.

    Args:
        trials: The trials.
        settings: What is asked of them.
        call: What a report names as having made it.
        preface: Notes that come before the plan's own. They also tell a report what the data is.
        probes: Any that came with the trials.
        load_questions: What a capacity is asked for, on each server.
    """
    solve: Solver
    clock_names = settings.clock_names
    if trials.has("played_clock"):
        by_clock = sweeps_by_clock(trials)
        solve = partial(choose_played, by_clock)
        if not clock_names:
            clock_names = tuple(by_clock)
        asked = {parse_clock(name).name for name in clock_names}
        # A clock that was not played is refused when the question is solved.
        shown = [name for name in by_clock if name in asked] or list(by_clock)
        sweeps = [by_clock[name] for name in shown]
        trials = played_under(trials, shown)
    else:
        has_promise = settings.constraints.on_time is not None
        sweeps = [Sweep(trials, settings.deadline_for, errors_are_late=has_promise)]
        solve = partial(choose, sweeps[0])

    size = _size(trials, sweeps)
    clock_notes: list[Note] = []
    notes = [*preface, f"From {size}."]
    has_deadline = bool(settings.deadlines) or trials.has("deadline")
    clocks = clocks_of(clock_names, settings.walls, has_deadline, clock_notes)
    k = settings.k
    if k is None:
        k = min(defaults.K, *(sweep.fewest_attempts for sweep in sweeps))
        if k < defaults.K:
            notes.append(f"k is {k}, because a task has only {counted(k, 'attempt')}.")

    def solve_with_remarks(question: Question) -> Plan:
        answer = with_assumptions(solve(question), settings.speeds)
        warnings = [*trials.warnings, *omitted_wait(question, trials)]
        return answer.with_remarks(notes=[*notes, *trials.notes], warnings=warnings)

    answer = solve_with_remarks(settings.question(clocks, k))
    best = answer.served.best.arm
    stopping = None
    for each in probes:
        if each.model in (None, best.model) and each.can_be_scored:
            stopping = fit_stopping(each, MeanLimit(), None, settings.seed, own_rules={})
    capacities = list(_capacities_by_server(trials, answer, stopping, load_questions))
    warnings = [*(stopping.warnings if stopping else ()), *model_by_deadline(sweeps[0], answer)]
    budgets = BudgetPlan(
        answer.with_remarks(notes=clock_notes, warnings=warnings),
        solve_with_remarks,
        subject=" ".join(preface) or _subject(trials, size),
        sweep=sweeps[0],
        episodes=trials.episodes,
    )
    return PlanResult(budgets, settings, call, stopping=stopping, capacities=capacities)


def _capacities_by_server(
    trials: Trials, plan: Plan, stopping: Stopping | None, questions: Sequence[CapacityQuestion]
) -> Iterator[Capacities]:
    """Each server's capacity, at the budget that is best under its own first load.

    The first server is the one that the plan's budget and its policy are for.
    """
    for question in questions:
        comparison = plan.served
        if question is not questions[0]:
            on_server = (each for each in plan.overall if each.load in question.server.loads)
            comparison = next(on_server, plan.served)
        is_probed_model = comparison.best.arm.model == plan.served.best.arm.model
        found = _capacities(trials, comparison, stopping if is_probed_model else None, question)
        yield replace(found, best=comparison.best)


def _capacities(
    trials: Trials, served: Comparison, stopping: Stopping | None, question: CapacityQuestion
) -> Capacities:
    """The best model's serving capacity, from its probes if it has any, or else its trials."""
    model, best = served.best.arm
    if best is None or trials.has("played_clock"):
        raise InputError("`capacity` needs trials with named budgets, such as measure makes.")
    rows = [row for row in served.rows if row.model == model and row.qualifies]
    allowed = [row.budget for row in rows if row.budget is not None]
    if stopping is None:
        return capacities_from_trials(trials, model, best, allowed, question)
    of_budget = None
    with suppress(InputError):  # the probes need no tokens of the trials
        of_budget = capacities_from_trials(trials, model, best, allowed, question).of_budget
    return replace(capacities_from_probes(stopping, question), of_budget=of_budget)


def _size(trials: Trials, sweeps: Sequence[Sweep]) -> str:
    """How many trials or episodes, of how many tasks, the plan rests on."""
    noun = "episode" if trials.has("played_clock") else "trial"
    tasks = max(sweep.tasks.height for sweep in sweeps)
    return f"{counted(trials.frame.height, noun)} of {counted(tasks, 'task')}"


def _subject(trials: Trials, size: str) -> str:
    """What the data is, for a reader who has not seen it."""
    models = trials.frame["model"].drop_nulls().unique(maintain_order=True)
    scenarios = trials.frame["scenario"].drop_nulls().unique(maintain_order=True)
    subject = f"{size}, on {listed(models, _MOST_NAMES) or 'a model that the data does not name'}."
    if len(scenarios):
        subject += f" Scenarios: {listed(scenarios, _MOST_NAMES)}."
    return subject
