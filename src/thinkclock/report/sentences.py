"""A plan in sentences, shared by the terminal, the page and the notebook."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby, takewhile
from statistics import fmean

from thinkclock.core.errors import listed, quoted
from thinkclock.core.prices import format_dollars
from thinkclock.core.time import (
    Clock,
    DeadlineFor,
    ModelledWall,
    Paused,
    RecordedWall,
    format_duration,
)
from thinkclock.planning.estimators import ROUNDING_ERROR
from thinkclock.planning.policies import Gain, LiveScore
from thinkclock.planning.results import Arm, Best, Comparison, Constraints, Plan, Row
from thinkclock.report.loads import format_rate, load_of, loaded_comparisons
from thinkclock.report.notices import sentence
from thinkclock.report.plan_tables import cause_shares, format_seconds
from thinkclock.report.text import percent, percent_range

_MOST_CLOCKS_IN_HEADLINE = 6
_MOST_SERVERS_IN_HEADLINE = 4
_MOST_SCENARIOS_NAMED = 3
_LONGEST_ERROR = 300
_WIDE_SPREAD = 0.25
"""An average is not left to stand alone if its scenarios are this far apart."""
_VISIBLE_LEAD = 0.0005
"""A smaller lead may not show in rates that are printed to a tenth of a percent."""


def headline(plan: Plan) -> str:
    """The answer, with the figures of the very budget that it recommends, and any limits."""
    if plan.invalid_reason:
        return sentence(plan.invalid_reason)
    if plan.nothing_passed(plan.overall_rows):
        return _nothing_passed(plan)
    if any(each.all_failed for each in plan.overall):
        return _headline_beside_failures(plan)
    if loaded_comparisons(plan):
        return _headline_for_loads(plan)
    if len(plan.overall) > 1:
        return _headline_for_several_clocks(plan)
    return _headline_for_one_clock(plan, plan.overall[0])


def details(plan: Plan) -> str:
    """What follows the headline: all about one clock's choice, or what it hides under several."""
    if len(plan.overall) == 1:
        return about_choice(plan, plan.overall[0])
    hidden = {each.clock.label: _what_the_headline_hides(plan, each) for each in plan.overall}
    return "\n".join(f"{clock}: {text}" for clock, text in hidden.items() if text)


def about_choice(plan: Plan, comparison: Comparison) -> str:
    """The best budget's latency, cost and statistical confidence, then what the limits cost."""
    best = comparison.best
    if not best.works or plan.invalid_reason:
        return _what_the_headline_hides(plan, comparison)
    sentences = [
        _spread_of_scenarios(plan, comparison),
        _times(plan, comparison),
        _costs(comparison),
        _lead_over_rivals(plan, comparison),
    ]
    if comparison.error_effect.could_win:
        sentences.append("Trials that ended in an error could change this choice.")
    if best.expected is not None:
        what = f"a {plan.metric} of " if plan.question.k > 1 else ""
        sentences.append(f"Expect {what}about {percent(best.expected)}% on new tasks.")
    if plan.question.steps:
        sentences.append(_chain(plan, comparison))
    # Other budgets come last, so that every "it" above is the recommended one.
    sentences += [_best_for_one_attempt(plan, comparison), _price_of_limits(plan, comparison)]
    return " ".join(filter(None, sentences))


def _what_the_headline_hides(plan: Plan, comparison: Comparison) -> str:
    """Scenarios that fare far from the average, and what the limits cost or why none meets them."""
    if not comparison.best.qualifies:
        return _why_nothing_qualifies(plan, comparison)
    if plan.invalid_reason:
        return ""
    sentences = [_spread_of_scenarios(plan, comparison), _price_of_limits(plan, comparison)]
    return " ".join(filter(None, sentences))


def _why_nothing_qualifies(plan: Plan, comparison: Comparison) -> str:
    """Which limit binds, and which budget comes nearest, for a comparison in which none fits."""
    constraints = plan.question.constraints
    rows = comparison.rows
    sentences = []
    if all(constraints.missing_on_time(row.on_time) for row in rows):
        most = max(row.on_time for row in rows)
        sentences.append(f"The on-time limit binds: the most that any reaches is {most:.1%}.")
    if all(constraints.excess_cost(row.mean_cost) for row in rows):
        costs = [row.mean_cost for row in rows if row.mean_cost is not None]
        least = format_dollars(min(costs)) if costs else "an unknown amount"
        sentences.append(f"The cost limit binds: the cheapest costs {least} a request.")
    if not sentences:
        sentences.append("The limits bind together: each can be met, but not both at once.")
    nearest = comparison.best_row
    sentences.append(
        f"The nearest is {plan.name(nearest.arm)}, which {_misses(constraints, nearest)}."
    )
    return " ".join(sentences)


def policy_gain(gain: Gain | None) -> str:
    """What a policy gains over the best fixed budget, or why that is not known."""
    if gain is None:
        return sentence(
            "Its gain is not available: that takes a `deadline`, and two or more tasks."
        )
    verdict = ""
    if gain.steps_dropped:
        verdict = (
            " So its steps are dropped, and the policy is that budget alone: "
            f"{gain.fixed_arm.budget_name}."
        )
    elif gain.gain < -ROUNDING_ERROR:
        verdict = " Its steps stay, since they keep the on-time limit at each deadline."
    elif gain.low <= 0 < gain.gain - ROUNDING_ERROR:
        verdict = " That may be chance."
    return (
        f"On tasks that it was not fitted on, the policy's pass^1 is {percent(gain.policy)}%, "
        f"against {percent(gain.fixed)}% for the best fixed budget: {gain.gain * 100:+.1f} "
        f"points (95% interval {gain.low * 100:+.1f} to {gain.high * 100:+.1f}).{verdict}"
    )


def _headline_for_one_clock(plan: Plan, overall: Comparison) -> str:
    """The budget to use and its score, or why there is none to recommend."""
    best = overall.best
    conditions = _conditions(plan, overall.clock)
    limits = _limits_phrase(plan.question.constraints)
    if not best.qualifies:
        return f"No budget meets the limits ({limits}) {conditions}."
    if not overall.anything_on_time:
        return f"No budget works: nothing is on time {conditions}."
    success = _success(plan, overall.clock)
    if not best.works and len(overall.rows) > 1:
        most = max(row.pass_1 for row in overall.rows if row.qualifies)
        score = f"at best {percent(most)}% are {success} {conditions}"
        if plan.question.k > 1:
            score += f", and {plan.metric} is {percent(best.pass_k)}%"
        return f"No budget works{_under_limits(plan)}: {score}."

    score = f"{percent(best.pass_1)}% are {success} {conditions}"
    if best.is_sampled:
        score += f" (95% interval {percent_range(best.pass_1_low, best.pass_1_high)})"
    if plan.question.k > 1:
        score += f", and {plan.metric} is {percent(best.pass_k)}%"
    if len(overall.rows) == 1:
        sentences = [f"{score}, with no other budget to compare."]
        sentences.append(f"It meets the limits ({limits})." if limits else "")
    else:
        sentences = [f"Use {_arm_phrase(plan, best.arm)}: {score}."]
        sentences.append(f"It is the best that meets the limits ({limits})." if limits else "")
    requests_per_s = overall.requests_per_s(overall.best_row)
    if requests_per_s is not None:
        sentences.append(f"That speed is for {format_rate(requests_per_s)} such requests a second.")
    return " ".join(filter(None, sentences))


def _nothing_passed(plan: Plan) -> str:
    """The headline for a plan in which nothing passed, with the causes, commonest first."""
    noun = "episode" if plan.played else "trial"
    if all(each.all_failed for each in plan.overall):
        return f"Nothing passed: every {noun} ended in an error. {_first_error(plan.overall)}"
    rows = [cause_shares(plan, row) for row in plan.overall_rows]
    shares = {cause: fmean(row[cause] for row in rows) for cause in rows[0]}
    ranked = sorted(shares.items(), key=lambda item: -item[1])
    causes = ", ".join(f"{cause} ({percent(share)}%)" for cause, share in ranked if share)
    why = f"Why {noun}s were lost: {causes}. {_first_error(plan.overall)}"
    return f"Nothing passed, so no budget can be recommended. {why}".rstrip()


def _headline_beside_failures(plan: Plan) -> str:
    """The error under the clocks that had nothing else, and then the answer under the others."""
    failed = [each for each in plan.overall if each.all_failed]
    clocks = [each.clock for each in failed]
    others = tuple(each for each in plan.comparisons if each.clock not in clocks)
    return (
        f"Every episode under {listed(clock.label for clock in clocks)} ended in an error. "
        f"{_first_error(failed)} {headline(replace(plan, comparisons=others))}"
    )


def _first_error(comparisons: Sequence[Comparison]) -> str:
    """The message of the first trial that ended in an error, as a sentence. Empty if none did."""
    for each in comparisons:
        if each.error_effect.errors:
            words = " ".join(each.error_effect.message.split()).rstrip(".")
            cut = "..." if len(words) > _LONGEST_ERROR else "."
            return f"The first error: {words[:_LONGEST_ERROR]}{cut}"
    return ""


def _headline_for_loads(plan: Plan) -> str:
    """For each server, the best budget at its lightest load, and at the heaviest that it bears."""
    loaded = loaded_comparisons(plan)
    within = _within(plan) + _under_limits(plan)
    if not any(each.best.works for each in loaded):
        return f"No budget works {within} at any of the {len(loaded)} loads."
    choices = []
    for server, loads in groupby(loaded, key=lambda each: load_of(each).server):
        lightest, *heavier = loads
        described = [_at_load(plan, each) for each in _loads_to_describe(lightest, heavier)]
        where = f" on {server}" if server else ""
        choices.append(f"best budget{where} is {', and '.join(described)}.")
    more = " The table has the other servers." if len(choices) > _MOST_SERVERS_IN_HEADLINE else ""
    return f"To answer {within}, the {' The '.join(choices[:_MOST_SERVERS_IN_HEADLINE])}{more}"


def _loads_to_describe(lightest: Comparison, heavier: list[Comparison]) -> list[Comparison]:
    """A server's lightest load, and the last that keeps half of its pass^k, or else the next."""
    floor = lightest.best.pass_k / 2
    borne = list(takewhile(lambda each: each.best.works and each.best.pass_k >= floor, heavier))
    return [lightest, *(borne[-1:] or heavier[:1])]


def _at_load(plan: Plan, comparison: Comparison) -> str:
    """The best budget at one load, which is given in that budget's own requests if it can be."""
    assert isinstance(comparison.clock, ModelledWall)
    requests_per_s = comparison.requests_per_s(comparison.best_row)
    load = f"the benchmark's {load_of(comparison).name}"
    if not comparison.best.works:
        return f"none at {load}"
    if requests_per_s is not None:
        load = f"{format_rate(requests_per_s)} of your requests a second"
    wait = f"first token after {format_duration(comparison.clock.first_token_s)}"
    return f"{plan.name(comparison.best.arm)} at {load} ({_rates(plan, comparison)}, {wait})"


def _headline_for_several_clocks(plan: Plan) -> str:
    """The budget that is best under every clock, or else the best under each."""
    within = ("" if plan.played else f" {_within(plan)}") + _under_limits(plan)
    if len(plan.arms) > 1 and not any(each.best.works for each in plan.overall):
        return f"No budget works{within} under any of the clocks."
    places = [f"{each.clock.label} ({_rates(plan, each)})" for each in plan.overall]
    shown = listed(places, _MOST_CLOCKS_IN_HEADLINE)
    if len(plan.arms) == 1:
        return f"With no other budget to compare, these are its rates{within} by clock: {shown}."
    picks = [plan.name(each.best.arm) if each.best.works else None for each in plan.overall]
    if len(set(picks)) == 1:
        advice = f"Use {_arm_phrase(plan, plan.overall[0].best.arm)}"
        return f"{advice}, which is the best{within} under every clock: {shown}."
    choices = [
        f"{pick} under {place}" if pick else f"nothing under {each.clock.label}"
        for pick, place, each in zip(picks, places, plan.overall, strict=True)
    ]
    shown = listed(choices, _MOST_CLOCKS_IN_HEADLINE)
    return f"The best budget{within} depends on the clock: {shown}."


def _success(plan: Plan, clock: Clock) -> str:
    """What a success is, as in "60% are right and on time"."""
    if plan.played:
        return "won"
    right = "in agreement" if plan.by_agreement else "right"
    return right if isinstance(clock, Paused) else f"{right} and on time"


def _rates(plan: Plan, comparison: Comparison, scores: Best | Row | None = None) -> str:
    """A budget's rates, as in "74.2% right and on time, pass^3 60.0%"; by default the best's."""
    scores = scores or comparison.best
    text = f"{percent(scores.pass_1)}% {_success(plan, comparison.clock)}"
    if plan.question.k > 1:
        text += f", {plan.metric} {percent(scores.pass_k)}%"
    return text


def _spread_of_scenarios(plan: Plan, overall: Comparison) -> str:
    """The scenarios in which the best budget does worst and best, if they are far apart."""
    rows = {
        str(each.scenario): each.row(overall.best.arm)
        for each in plan.scenarios
        if each.clock == overall.clock
    }
    rates = {name: round(row.pass_1, 3) for name, row in rows.items() if row is not None}
    lowest, highest = min(rates.values(), default=0), max(rates.values(), default=0)
    if highest - lowest < _WIDE_SPREAD:
        return ""

    def scenarios_at(rate: float) -> str:
        names = [quoted(name) for name in rates if rates[name] == rate]
        return f"{percent(rate)}% on {listed(names, _MOST_SCENARIOS_NAMED)}"

    return f"By scenario, it runs from {scenarios_at(highest)} to {scenarios_at(lowest)}."


def _best_for_one_attempt(plan: Plan, comparison: Comparison) -> str:
    """Which budget succeeds more often than the one with the best pass^k. Empty if none does."""
    chosen = comparison.best_row
    alike = [row for row in comparison.rows if row.qualifies and row.tasks == chosen.tasks]
    top = max(alike, key=lambda row: row.pass_1)
    if plan.question.k == 1 or top.pass_1 - chosen.pass_1 < _VISIBLE_LEAD:
        return ""
    by_one = sentence("`k=1` chooses by that")
    return (
        f"The choice goes by {plan.metric}. In single attempts {plan.name(top.arm)} does better, "
        f"at {percent(top.pass_1)}%; {by_one}."
    )


def _under_limits(plan: Plan) -> str:
    """The limits as a phrase to append, such as " under the limits (90% on time)", or nothing."""
    limits = _limits_phrase(plan.question.constraints)
    return f" under the limits ({limits})" if limits else ""


def _limits_phrase(constraints: Constraints) -> str:
    """The limits as a phrase, such as "95% on time and $0.01 a request"."""
    limits = []
    if constraints.on_time is not None:
        limits.append(f"{constraints.on_time * 100:g}% on time")
    if constraints.max_cost is not None:
        limits.append(f"{format_dollars(constraints.max_cost)} a request")
    return " and ".join(limits)


def _price_of_limits(plan: Plan, comparison: Comparison) -> str:
    """Which budget would be best without the constraints. Empty if they cost no pass^k."""
    constraints = plan.question.constraints
    peak = max(row.pass_k for row in comparison.rows)
    if peak <= comparison.best_row.pass_k + ROUNDING_ERROR:
        return ""
    nearest = min(
        (row for row in comparison.rows if row.pass_k >= peak - ROUNDING_ERROR),
        key=lambda row: constraints.shortfall(row.mean_cost, row.on_time),
    )
    if nearest.qualifies:
        return ""
    return (
        f"Without the limits, {plan.name(nearest.arm)} would reach "
        f"{_rates(plan, comparison, nearest)}, but it {_misses(constraints, nearest)}."
    )


def _misses(constraints: Constraints, row: Row) -> str:
    """How a row misses the limits, such as "is on time for 63.3% of replies"."""
    misses = []
    if constraints.missing_on_time(row.on_time):
        misses.append(f"is on time for {row.on_time:.1%} of replies")
    if constraints.excess_cost(row.mean_cost):
        if row.mean_cost is None:
            misses.append("has no known cost")
        else:
            misses.append(f"costs {format_dollars(row.mean_cost)} a request")
    return " and ".join(misses)


def _times(plan: Plan, comparison: Comparison) -> str:
    """The best budget's on-time rate and its p50 and p95 latency. Empty if they are unknown."""
    row = comparison.best_row
    if row.p50_seconds is None or plan.played:
        return ""
    is_first_answer = plan.question.deadline_for is DeadlineFor.FIRST_ANSWER
    what_happens = "answers begin" if is_first_answer else "replies end"
    slowest = "but over 5% have no known time"
    if row.p95_seconds is not None:
        slowest = f"and 95% within {format_seconds(row.p95_seconds)} s"
    percentiles = (
        f"Half of its {what_happens} within {format_seconds(row.p50_seconds)} s, {slowest}."
    )
    if isinstance(comparison.clock, Paused):
        return percentiles
    return f"It is on time for {percent(row.on_time)}% of requests. {percentiles}"


def _costs(comparison: Comparison) -> str:
    """What the best budget costs. Empty if that is not known."""
    row = comparison.best_row
    if row.mean_cost is None or row.cost_per_success is None:
        return ""
    return (
        f"A request costs {format_dollars(row.mean_cost)} on average, which is "
        f"{format_dollars(row.cost_per_success)} for each success."
    )


def _lead_over_rivals(plan: Plan, comparison: Comparison) -> str:
    """Which budgets tie with the best, or that none does. Empty if there is nothing to say."""
    best = comparison.best
    tied = [plan.name(arm) for arm in best.ties if arm != best.arm]
    rivals = sum(row.qualifies for row in comparison.rows) - 1
    if tied and best.is_sampled:
        return f"The data cannot tell it from {listed(tied)}."
    if tied:
        return f"It ties with {listed(tied)}."
    if best.is_sampled and rivals:
        within = " within the limits" if plan.question.constraints else ""
        return f"It beats every other budget{within} by more than chance would."
    return ""


def _chain(plan: Plan, comparison: Comparison) -> str:
    """How often a chain of decisions succeeds, at the best budget and at the best for a chain."""
    chosen = comparison.best_row
    text = (
        f"A chain of {plan.question.steps} decisions all succeed {_chain_percent(chosen.chain)} "
        "of the time"
    )
    # A chain depends on pass^1 alone, which may peak at another budget than pass^k.
    best_for_chain = max(comparison.rows, key=lambda row: row.pass_1)
    if best_for_chain.pass_1 > chosen.pass_1:
        name = plan.name(best_for_chain.arm)
        text += f", or {_chain_percent(best_for_chain.chain)} at {name}"
    return f"{text}."


def _chain_percent(rate: float | None) -> str:
    """A chain's rate to three significant digits, since it is often tiny."""
    assert rate is not None, "Every row has a chain's rate when steps are asked for."
    return f"{100 * rate:.3g}%"


def _arm_phrase(plan: Plan, arm: Arm) -> str:
    """An arm as the object of "Use": "a budget of 64 tokens", "the budget low", "MODEL at 64"."""
    if plan.several_models:
        return plan.name(arm)
    ending = "" if arm.ending is None else f" with the {arm.ending} ending"
    if arm.cap is not None:
        return f"a budget of {arm.cap} tokens{ending}"
    return f"the budget {arm.budget_value or arm.budget_name}{ending}"


def _conditions(plan: Plan, clock: Clock) -> str:
    """The deadline and clock that a score holds under, such as "within 5 s at 20 ms a token"."""
    if isinstance(clock, Paused):
        return "with the clock paused"
    if plan.played:
        return f"under {clock.name}, as played"
    within = _within(plan)
    if isinstance(clock, RecordedWall):
        return within
    if isinstance(clock, ModelledWall):
        speed = f"{within} at {format_duration(clock.latency_s)} a token"
        if clock.first_token_s:
            speed += f", after {format_duration(clock.first_token_s)} for the first"
        return speed
    return f"{within} under {clock.name}"


def _within(plan: Plan) -> str:
    """The deadline as a phrase, such as "within 5 s" or "with the answer begun within 5 s"."""
    within = f"within {plan.question.deadlines}"
    if plan.question.deadline_for is DeadlineFor.FIRST_ANSWER:
        return f"with the answer begun {within}"
    return within


def live_score(score: LiveScore) -> str:
    """How a policy that is in use does on new trials, and whether to replace it."""
    verdict = "These trials cannot tell the two apart."
    if score.gain_low > 0:
        verdict = "It is stale: save a new one."
    elif score.gain_high < 0:
        verdict = "Keep it."
    return (
        f"The policy in use gets {percent(score.pass_1)}% right and on time on these trials (95% "
        f"interval {percent_range(score.low, score.high)}), by its steps alone. One that is fitted "
        f"to them gets {percent(score.refitted)}% on held-out tasks: {score.gain * 100:+.1f} "
        f"points ({score.gain_low * 100:+.1f} to {score.gain_high * 100:+.1f}). {verdict}"
    )
