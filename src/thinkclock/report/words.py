"""A plan in sentences, shared by the terminal, the page and the notebook."""

from thinkclock.core.clocks import Clock, ModelledWall, Paused
from thinkclock.core.errors import listed
from thinkclock.core.units import format_duration
from thinkclock.planning.policies import Gain
from thinkclock.planning.results import Arm, Comparison, Plan


def percent(rate: float | None) -> str:
    """A rate in points, without the sign. One that is small but not 0 never reads as 0."""
    if rate is None:
        return "-"
    return f"{rate * 100:.2f}" if 0 < rate < 0.01 else f"{rate * 100:.1f}"


def span(low: float | None, high: float | None) -> str:
    return "-" if low is None else f"{percent(low)} to {percent(high)}"


def headline(plan: Plan) -> str:
    """The answer in one sentence."""
    overall, metric = plan.overall, f"pass^{plan.question.k}"
    if plan.void:
        return plan.void
    if len(overall) > 1:
        what = "load" if all(each.key()["load"] for each in overall) else "clock"
        where = (
            f"at {c.key()['load']}" if what == "load" else f"under {c.clock.label}" for c in overall
        )
        picks = [f"{_pick(plan, each)} {at}" for each, at in zip(overall, where, strict=True)]
        if len({_pick(plan, each) for each in overall}) == 1 and overall[0].best.works:
            return f"Use {_choice(plan, overall[0].best.arm)}: it has the best {metric} every time."
        return f"The best budget depends on the {what}: {listed(picks, 6)}."
    best, setting = overall[0].best, _setting(plan, overall[0].clock)
    if not any(row.on_time for row in overall[0].rows):
        return f"No budget works: nothing is on time {setting}."
    score = f"{metric} is {percent(best.pass_k)}% {setting}"
    if best.low is not None:
        score += f" (95% interval {span(best.low, best.high)})"
    if len(overall[0].rows) == 1:
        return f"{score}, with no other budget to compare."
    if not best.works:
        return f"No budget works: {score}."
    return f"Use {_choice(plan, best.arm)}: {score}."


def confidence(plan: Plan, comparison: Comparison) -> list[str]:
    """How sure the choice is, and what follows from it."""
    if plan.void or not comparison.best.works:
        return []
    best, sentences = comparison.best, []
    if others := [plan.name(arm) for arm in best.ties if arm != best.arm]:
        relation = "It ties with" if best.low is None else "The data cannot tell it from"
        sentences.append(f"{relation} {listed(others)}.")
    elif best.low is not None and len(comparison.rows) > 1:
        sentences.append("It beats every other budget by more than chance would.")
    if best.expected is not None:
        sentences.append(f"Expect about {percent(best.expected)}% on new tasks.")
    if (steps := plan.question.steps) and (row := comparison.row(best.arm)):
        sentence = (
            f"A chain of {steps} decisions all succeed {100 * (row.chain or 0):.3g}% of the time"
        )
        top = max(comparison.rows, key=lambda each: each.pass_1)
        if top.pass_1 > row.pass_1:
            sentence += f", or {100 * (top.chain or 0):.3g}% at {plan.name(top.arm)}"
        sentences.append(f"{sentence}.")
    return sentences


def _pick(plan: Plan, comparison: Comparison) -> str:
    return plan.name(comparison.best.arm) if comparison.best.works else "nothing"


def _choice(plan: Plan, arm: Arm) -> str:
    if plan.several_models:
        return plan.name(arm)
    unit = " tokens" if isinstance(arm.budget, int) else ""
    return f"a budget of {arm.budget}{unit}" if unit else f"the budget {plan.name(arm)}"


def _setting(plan: Plan, clock: Clock) -> str:
    if isinstance(clock, Paused):
        return "with the clock paused"
    if plan.played:
        return f"under {clock.name}, as played"
    within = f"within {plan.question.deadlines}"
    if isinstance(clock, ModelledWall):
        return f"{within} at {format_duration(clock.latency_s)} a token"
    return within if clock.name == "wall" else f"{within} under {clock.name}"


def gain(scored: Gain | None) -> str:
    if scored is None:
        return "Its gain is not available: that takes a --deadline, and two or more tasks."
    return (
        f"On tasks that it was not fitted on, the policy's pass^1 is {percent(scored.policy)}%, "
        f"against {percent(scored.fixed)}% for the best fixed budget: {scored.gain * 100:+.1f} "
        f"points (95% interval {scored.low * 100:+.1f} to {scored.high * 100:+.1f})."
    )
