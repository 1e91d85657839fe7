"""A fitted stop rule and a server's capacity, in sentences, tables and charts."""

import math
from collections.abc import Iterator, Sequence

from thinkclock.core.errors import counted
from thinkclock.core.policy import FittedRule
from thinkclock.core.prices import format_dollars
from thinkclock.core.probes import LEAST_SPACING
from thinkclock.core.time import format_duration
from thinkclock.planning.capacity import Capacities, Capacity, CapacityQuestion
from thinkclock.planning.estimators import interval
from thinkclock.planning.findings import FLAT
from thinkclock.planning.stopping import Stopping
from thinkclock.report.charts import CONFIG, NEUTRAL, WIDTH, Spec, rate_axis
from thinkclock.report.notices import paragraph, sentence
from thinkclock.report.page import Section
from thinkclock.report.text import BEST, EXCLUDED, MISSING, UNMARKED, Grid, percent, percent_range

_RULE = "stop when sure, on new tasks"
_FIXED = "fixed budget"

_MARKS = f"{BEST} the chosen rule, {EXCLUDED} over the limit, or with probes that do not pay."

_STRATEGIES = {"fixed": "fixed budget", "cut": "cut at the deadline", "policy": "policy"}
_DRAWN_PAST_CAPACITY = 2.5
"""The chart goes on to this many times the highest capacity."""


def headline(stopping: Stopping, capacities: Capacities | None) -> str:
    """The rule to use, with its own figures: its capacity, if that was asked, or its success."""
    rule = stopping.chosen.rule
    limit = _limit(stopping)
    if not stopping.qualifies:
        return f"No rule keeps to {limit}. The nearest is {rule}: {_spent(stopping)}."
    if not stopping.chosen.replayed.success.any():
        within = f" within {limit}" if limit else ""
        return f"Nothing passed{within}, so no rule can be recommended."
    best_within = f" It is the best within {limit}." if limit else ""
    if capacities is None:
        return f"Stop thinking at {rule}: {_success(stopping)}.{best_within}"
    highest = capacities.highest
    if highest.choice is None:
        within = f" within {limit}" if limit else ""
        name = capacities.question.server.name
        where = f" on {name}" if name else ""
        return (
            f"No rule{within} gets {_target(capacities)}{where}, at any load. The most successful "
            f"with no deadline is {rule}."
        )
    cut = "" if highest.strategy == "fixed" else ", or else in time for the deadline"
    return (
        f"Stop thinking at {rule}{cut}: {_server(capacities)} then carries {_rate(highest)} "
        f"requests a second with {_target(capacities)} (modelled), at {highest.mean_tokens:,.0f} "
        f"tokens a request.{best_within}"
    )


def details(stopping: Stopping, capacities: Capacities | None) -> str:
    """What follows the headline: what the rule saves, and what to expect of it on new tasks."""
    chosen = stopping.chosen
    if not stopping.qualifies or not chosen.replayed.success.any():
        return ""
    sentences = [] if capacities is None else [f"With no deadline, {_success(stopping)}."]
    sentences.append(_saving(chosen.rule, to_the_end=stopping.fixed[-1]))
    # The folds choose by success alone, so their figure is not that of a rule chosen by capacity.
    if capacities is None:
        sentences.append(_nearly_as_good(stopping))
        sentences.append(f"Expect about {percent(chosen.held_out.success.mean())}% on new tasks.")
    return " ".join(filter(None, sentences))


def _saving(rule: FittedRule, to_the_end: FittedRule) -> str:
    """The tokens that a rule saves, beside thinking that is never cut."""
    saving = round(1 - rule.mean_tokens / to_the_end.mean_tokens, 2)
    if saving <= 0:
        return "That saves no tokens, beside thinking to the end."
    return (
        f"That is {saving:.0%} fewer tokens than thinking to the end, which gets "
        f"{percent(to_the_end.success)}% for {to_the_end.mean_tokens:,.0f}."
    )


def _nearly_as_good(stopping: Stopping) -> str:
    """The cheapest rule of the table that is level with the chosen one. Empty if that is itself."""
    chosen = stopping.chosen.rule
    for rule in (point.rule for point in stopping.points):
        is_level = rule.success >= chosen.success - FLAT
        if is_level and rule.mean_tokens < chosen.mean_tokens and stopping.allows(rule):
            setting = sentence(f"`mean_tokens={math.ceil(rule.mean_tokens + 0.05)}`")
            return (
                f"For {rule.mean_tokens:,.0f} tokens, {rule} does about as well, at "
                f"{percent(rule.success)}%; {setting} chooses it."
            )
    return ""


def budget_capacity(name: str, capacities: Capacities) -> str:
    """What a server carries at the budget that a plan chose, and what would carry more."""
    own, highest = capacities.of_budget, capacities.highest
    start = f"With {_target(capacities)}, {_server(capacities)} carries"
    rates = []
    if own is not None:
        rates.append(f"{_rate(own)} requests a second at {name}")
    if own is None or highest.requests_per_s > own.requests_per_s:
        cut = "" if highest.strategy == "fixed" else ", cut at the deadline"
        rates.append(f"{_rate(highest)} a second at {highest.setting or 'any setting'}{cut}")
    verdict = "" if capacities.is_reached else " No budget reaches that share, at any load."
    return f"{start} {', and '.join(rates)} (modelled).{verdict}"


def lead(stopping: Stopping, details: str) -> dict[str, str]:
    """The report's introduction under the headline, for a reader who is new to stop rules."""
    tasks = counted(len(stopping.chosen.held_out.success), "task")
    model = stopping.probes.model or "a model that is not named"
    return {
        "The rule": details,
        "The data": f"Answers forced part-way through the thinking of {model}, on {tasks}.",
        "The measure": "Success is the share of single attempts that are right.",
        "The choice": (
            "A rule ends the thinking once such an answer has a confidence above a threshold, or "
            "else at a cap on its tokens."
        ),
    }


def sections(stopping: Stopping) -> Iterator[Section]:
    """The evidence for the fitted rule, and then how any rules of the user's own compare."""
    parts: list[str | Grid] = [
        _verdict(stopping),
        _frontier_grid(stopping),
        paragraph([_MARKS, *stopping.notes]),
    ]
    yield Section("Stopping when sure", parts, {"stopping": frontier_chart(stopping)})
    if stopping.own_rules:
        yield Section("Your own rules", [_own_rules_grid(stopping)])


def _own_rules_grid(stopping: Stopping) -> Grid:
    rows = [
        [
            own["rule"],
            f"{own['mean_tokens']:,.0f}",
            percent(own["success"]),
            percent_range(own["low"], own["high"]),
            percent(own["fitted_success"]),
            percent(own["fixed_success"]),
        ]
        for own in stopping.own_rule_records()
    ]
    title = "Your own rules, beside the fitted rule and fixed budgets on as many tokens"
    header = ["rule", "mean tokens", "right %", "95% interval", "fitted %", "fixed %"]
    return Grid(title, header, rows)


def _verdict(stopping: Stopping) -> str:
    """Whether stopping when sure beats fixed budgets."""
    if not stopping.traces.probe_count:
        return (
            f"No trace has a probe with a confidence between its first {LEAST_SPACING} tokens and "
            "its end, so the rule is a cap alone. Measure with probes, under a larger budget."
        )
    mean, low, high = stopping.gain
    overall = f"{_points(mean)} points (95% interval {_points(low)} to {_points(high)})"
    if not stopping.pays:
        return (
            "Stopping when sure gains nothing on this model that these tasks can show: at equal "
            f"tokens it averages {overall} beside fixed budgets. So the policy is a plain one."
        )
    return f"At equal tokens, stopping when sure beats fixed budgets by an average of {overall}."


def _frontier_grid(stopping: Stopping) -> Grid:
    """Success against mean tokens, beside that of fixed budgets."""
    points = {point.rule: point for point in (*stopping.points, stopping.chosen)}
    rows = []
    for rule in sorted(points, key=lambda rule: rule.mean_tokens):
        scores = stopping.point_record(points[rule])
        mark = BEST if rule == stopping.chosen.rule else UNMARKED
        mark = mark if scores["qualifies"] else EXCLUDED
        rows.append(
            [
                f"{scores['replayed_mean_tokens']:,.0f}",
                f"{rule.cap:,}",
                MISSING if rule.threshold is None else f"{rule.threshold:g}",
                f"{percent(scores['replayed_success'])} {mark}",
                percent(scores["success"]),
                percent(scores["fixed_success"]),
                _points(scores["gain"]),
                f"{_points(scores['gain_low'])} to {_points(scores['gain_high'])}",
            ]
        )
    title = "The best rule for a number of tokens, probes included"
    header = ["mean tokens", "cap", "threshold", "right %", "on new tasks", "fixed %", "gain"]
    return Grid(title, [*header, "95% interval"], rows, labels=0)


def frontier_chart(stopping: Stopping) -> Spec:
    """Success against mean tokens, for the fitted rules and for fixed budgets."""
    values = [point.held_out.record() | {"strategy": _RULE} for point in stopping.points]
    values += [
        {"mean_tokens": rule.mean_tokens, "success": rule.success, "strategy": _FIXED}
        for rule in stopping.fixed
    ]
    colour = {"field": "strategy", "scale": {"domain": [_RULE, _FIXED]}}
    rate = {"type": "quantitative", "title": "right", "axis": {"format": "%"}}
    success = {"y": rate | {"field": "success"}, "color": colour}
    is_rule = [{"filter": {"field": "strategy", "equal": _RULE}}]
    band = {"y": rate | {"field": "low"}, "y2": {"field": "high"}, "color": colour}
    x = {"field": "mean_tokens", "type": "quantitative", "title": "mean tokens, probes included"}
    ticks = {"axis": {"tickCount": 6}}
    return {
        "width": WIDTH,
        "height": 300,
        "data": {"values": values},
        "encoding": {"x": x | ticks},
        "layer": [
            {"transform": is_rule, "mark": {"type": "area", "opacity": 0.15}, "encoding": band},
            {"mark": "line", "encoding": success},
            {"transform": is_rule, "mark": {"type": "circle", "size": 60}, "encoding": success},
        ],
        "config": CONFIG,
    }


def _success(stopping: Stopping) -> str:
    """The chosen rule's own share of right answers, and what it spends for them."""
    success = stopping.chosen.replayed.success
    return (
        f"{percent(success.mean())}% are right (95% interval {percent_range(*interval(success))}), "
        f"for {_spent(stopping)}"
    )


def _spent(stopping: Stopping) -> str:
    """The chosen rule's own mean tokens and any cost, such as "300 tokens a request"."""
    replayed = stopping.chosen.replayed
    tokens = f"{replayed.tokens.mean():,.0f} tokens"
    if stopping.is_priced:
        tokens += f" and {format_dollars(float(replayed.dollars.mean()))}"
    return f"{tokens} a request"


def _target(capacities: Capacities) -> str:
    question = capacities.question
    return f"{question.success * 100:g}% right and on time within {question.deadline}"


def _server(capacities: Capacities) -> str:
    """The words for the server, which name it if its benchmark has several."""
    return " ".join(filter(None, ["one", capacities.question.server.name, "server"]))


def _rate(capacity: Capacity) -> str:
    """A capacity's requests a second. A "+" marks a lower bound."""
    return f"{capacity.requests_per_s:.3g}{'+' if capacity.is_at_limit else ''}"


def _limit(stopping: Stopping) -> str:
    """The user's limit on tokens and cost as a phrase, such as "a mean of 300 tokens", or ""."""
    limit = stopping.limit
    limits = []
    if limit.tokens < math.inf:
        limits.append(f"{limit.tokens:,.0f} tokens")
    if limit.dollars < math.inf:
        limits.append(format_dollars(limit.dollars))
    return f"a mean of {' and '.join(limits)}" if limits else ""


def _points(gain: float) -> str:
    """A gain in signed percentage points, such as "+2.5"."""
    return f"{gain * 100:+z.1f}"


def capacity_sections(answers: Sequence[Capacities]) -> Iterator[Section]:
    """A section for each server."""
    for number, answer in enumerate(answers):
        yield _capacity_section(answer, chart_id=f"capacity{number or ''}")


def _capacity_section(answer: Capacities, chart_id: str) -> Section:
    """A server's capacity in requests a second under each strategy, and how it was modelled."""
    question = answer.question
    capacities = answer.by_strategy
    title = (
        f"Requests a second that {_server(answer)} carries, at {question.success:.0%} right and on "
        "time"
    )
    header = ["strategy", "best setting", "requests/s", "streams", "mean tokens"]
    slowdown = question.server.slowdown
    method = (
        f"These are modelled, for steady traffic under {question.deadline}: a token takes "
        f"{format_duration(slowdown.alone_s)}, and {format_duration(slowdown.per_stream_s)} more "
        "for each other stream. The model assumes a prefix cache, and leaves out bursts."
    )
    if any(each.is_at_limit for each in capacities):
        method += (
            f" A + marks a rate that still holds at {question.server.most_streams:,.0f} streams, "
            "past which the server's speed is not known."
        )
    grid = Grid(title, header, [_row(each) for each in capacities], labels=2)
    charts = {}
    if any(each.curve for each in capacities):
        charts[chart_id] = _capacity_chart(question, capacities)
    heading = f"Capacity on {question.server.name}" if question.server.name else "Capacity"
    return Section(heading, [grid, method], charts)


def _capacity_chart(question: CapacityQuestion, capacities: Sequence[Capacity]) -> Spec:
    """Success against the arrival rate under each strategy's best setting, across the target."""
    highest = _DRAWN_PAST_CAPACITY * max(each.requests_per_s for each in capacities)
    values = [
        {"strategy": _STRATEGIES[each.strategy], "requests_per_s": requests_per_s, "rate": success}
        for each in capacities
        for requests_per_s, success in each.curve
        if requests_per_s <= highest
    ]
    lines = {
        "x": {"field": "requests_per_s", "type": "quantitative", "title": "requests a second"},
        "y": rate_axis("right and on time, modelled"),
        "color": {"field": "strategy", "sort": None},
    }
    target = {"type": "rule", "color": NEUTRAL, "strokeDash": [4, 4]}
    return {
        "width": WIDTH,
        "height": 260,
        "data": {"values": values},
        "layer": [
            {"mark": "line", "encoding": lines},
            {
                "transform": [{"sample": 1}],  # one rule, and not one for each point
                "mark": target,
                "encoding": {"y": {"datum": question.success}},
            },
        ],
        "config": CONFIG,
    }


def _row(capacity: Capacity) -> list[str]:
    """One strategy's row of the capacity table."""
    strategy = _STRATEGIES[capacity.strategy]
    if capacity.setting is None:
        return [strategy, "none reaches it", "0", MISSING, MISSING]
    return [
        strategy,
        capacity.setting,
        _rate(capacity),
        f"{capacity.streams:,.0f}",
        f"{capacity.mean_tokens:,.0f}",
    ]
