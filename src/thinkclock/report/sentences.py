"""A plan in sentences, shared by the terminal, the page and the notebook."""

from statistics import fmean

from thinkclock.core.errors import listed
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
from thinkclock.planning.results import Arm, Comparison, Constraints, Plan, Row
from thinkclock.report.loads import load_of, loaded_comparisons
from thinkclock.report.notices import sentence
from thinkclock.report.plan_tables import cause_shares, format_seconds
from thinkclock.report.text import percent, percent_range

_MOST_CLOCKS_IN_HEADLINE = 6


def headline(plan: Plan) -> str:
    """The answer in one sentence."""
    if plan.invalid_reason:
        return sentence(plan.invalid_reason)
    if plan.nothing_passed(plan.overall_rows):
        return _nothing_passed(plan)
    if loaded_comparisons(plan):
        return _headline_for_loads(plan)
    if len(plan.overall) > 1:
        return _headline_for_several_clocks(plan)
    return _headline_for_one_clock(plan, plan.overall[0])


def details(plan: Plan) -> str:
    """What follows the headline: all about one clock's choice, or any limit that binds."""
    if len(plan.overall) == 1:
        return about_choice(plan, plan.overall[0])
    unmet = [each for each in plan.overall if not each.best.qualifies]
    return "\n".join(f"{each.clock.label}: {about_choice(plan, each)}" for each in unmet)


def about_choice(plan: Plan, comparison: Comparison) -> str:
    """The best budget's latency, cost and statistical confidence. Empty if none is best."""
    best = comparison.best
    if not best.qualifies:
        return why_nothing_qualifies(plan, comparison)
    if plan.invalid_reason or not best.works:
        return ""
    sentences = [
        _times(plan, comparison),
        _costs(comparison),
        _price_of_limits(plan, comparison),
        _lead_over_rivals(plan, comparison),
    ]
    if comparison.error_effect.could_win:
        sentences.append("Trials that ended in an error could change this choice.")
    if best.expected is not None:
        sentences.append(f"Expect about {percent(best.expected)}% on new tasks.")
    if plan.question.steps:
        sentences.append(_chain(plan, comparison))
    return " ".join(filter(None, sentences))


def why_nothing_qualifies(plan: Plan, comparison: Comparison) -> str:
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
    return (
        f"On tasks that it was not fitted on, the policy's pass^1 is {percent(gain.policy)}%, "
        f"against {percent(gain.fixed)}% for the best fixed budget: {gain.gain * 100:+.1f} "
        f"points (95% interval {gain.low * 100:+.1f} to {gain.high * 100:+.1f})."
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
    score = f"{plan.metric} is {percent(best.pass_k)}% {conditions}"
    if best.is_sampled:
        score += f" (95% interval {percent_range(best.low, best.high)})"
    if len(overall.rows) == 1:
        return f"{score}, with no other budget to compare."
    if not best.works:
        return f"No budget works: {score}."
    advice = f"Use {_arm_phrase(plan, best.arm)}: {score}."
    if limits:
        advice += f" It is the best that meets the limits ({limits})."
    return advice


def _nothing_passed(plan: Plan) -> str:
    """The headline for a plan in which nothing passed, with the causes, commonest first."""
    noun = "episode" if plan.played else "trial"
    rows = [cause_shares(plan, row) for row in plan.overall_rows]
    shares = {cause: fmean(row[cause] for row in rows) for cause in rows[0]}
    if shares["error"] == 1:
        return f"Nothing passed: every {noun} ended in an error."
    ranked = sorted(shares.items(), key=lambda item: -item[1])
    causes = ", ".join(f"{cause} ({percent(share)}%)" for cause, share in ranked if share)
    return f"Nothing passed, so no budget can be recommended. Why {noun}s were lost: {causes}."


def _headline_for_loads(plan: Plan) -> str:
    """The best budget at a server's lightest load, and at the first load that halves pass^k.

    If no load halves it, the heaviest is described instead.
    """
    loaded = loaded_comparisons(plan)
    working = [each for each in loaded if each.best.works]
    within = _within(plan)
    if not working:
        return f"No budget works {within} at any of the {len(loaded)} loads."
    server = load_of(working[0]).server
    lightest, *heavier = (each for each in loaded if load_of(each).server == server)
    halved = [each for each in heavier if each.best.pass_k < lightest.best.pass_k / 2]
    described = [lightest, *(halved[:1] or heavier[-1:])]

    def choice(comparison: Comparison) -> str:
        assert isinstance(comparison.clock, ModelledWall)
        best = comparison.best
        wait = format_duration(comparison.clock.first_token_s)
        name = plan.name(best.arm) if best.works else "none"
        return (
            f"{name} at {comparison.load} ({plan.metric} {percent(best.pass_k)}%, "
            f"first token after {wait})"
        )

    return f"To answer {within}, the best budget is {', and '.join(map(choice, described))}."


def _headline_for_several_clocks(plan: Plan) -> str:
    """The budget that is best under every clock, or else the best under each."""
    first_best = plan.overall[0].best
    within = "" if plan.played else f" {_within(plan)}"
    if len(plan.arms) == 1:
        rates = [f"{percent(each.best.pass_k)}% under {each.clock.label}" for each in plan.overall]
        shown = listed(rates, _MOST_CLOCKS_IN_HEADLINE)
        return f"{plan.metric}{within} is {shown}, with no other budget to compare."
    if not any(each.best.works for each in plan.overall):
        return f"No budget works{within} under any of the clocks."
    picks = [plan.name(each.best.arm) if each.best.works else "nothing" for each in plan.overall]
    if len(set(picks)) == 1:
        advice = f"Use {_arm_phrase(plan, first_best.arm)}"
        return f"{advice}: it has the best {plan.metric}{within} under every clock."
    places = [f"under {each.clock.label}" for each in plan.overall]
    choices = [f"{pick} {place}" for pick, place in zip(picks, places, strict=True)]
    shown = listed(choices, _MOST_CLOCKS_IN_HEADLINE)
    return f"The best budget{within} depends on the clock: {shown}."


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
    unlimited_best = max(comparison.rows, key=lambda row: row.pass_k)
    is_better = unlimited_best.pass_k > comparison.best_row.pass_k + ROUNDING_ERROR
    if unlimited_best.qualifies or not is_better:
        return ""
    return (
        f"Without the limits, {plan.name(unlimited_best.arm)} would reach "
        f"{unlimited_best.pass_k:.1%}, but it {_misses(plan.question.constraints, unlimited_best)}."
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
    outcome = "in agreement" if plan.by_agreement else "right"
    return (
        f"It is on time for {percent(row.on_time)}% of requests, and both {outcome} and on time "
        f"for {percent(row.pass_1)}%. {percentiles}"
    )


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
        # Under limits, the sentence before this one is about another budget.
        subject = f"The choice, {plan.name(best.arm)}," if within else "It"
        return f"{subject} beats every other budget{within} by more than chance would."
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
