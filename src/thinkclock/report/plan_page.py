"""A plan as a view of the report, for a reader who asks: what should we use, and can I trust it?"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from thinkclock.core.prices import format_dollars
from thinkclock.planning.results import Comparison, Plan, Row
from thinkclock.planning.what_if import Neighbourhood
from thinkclock.report import controls, loads, notices, plan_charts, plan_tables, sentences
from thinkclock.report.page import Controls, Section, View
from thinkclock.report.plan_charts import frontier_panels
from thinkclock.report.plan_tables import format_seconds, marked_name, service_grids
from thinkclock.report.text import TIED, Grid, percent

_MOST_SCENARIO_CHARTS = 8
_SCENARIO_CHART_HEIGHT = 150
_MOST_CLOCKS_DESCRIBED = 4
_METHOD = (
    "From trials, pass^k is estimated without bias for each task, and averaged. Bands are 95% "
    "Agresti-Coull intervals over tasks, and ties are paired tests with Bonferroni's correction."
)

_SAME_RATE = 1e-9
_FROM_RATES = ("wrong", "different")
"""The verdicts that may be sampling noise, and so get a "perhaps" if the option ties."""


@dataclass(frozen=True)
class PlanViews:
    """Lays out any plan on one set of trials, or on one curve.

    Attributes:
        subject: What the data is, in a sentence or two.
        own_deadline_s: The median of the deadlines that the tasks bring, if they bring any.
        more_sections: Gives any that follow from a plan, and go before its evidence.
    """

    subject: str
    own_deadline_s: float | None = None
    more_sections: Callable[[Plan], Sequence[Section]] = lambda _: ()

    def view(self, plan: Plan) -> View:
        """The whole answer that one plan gives."""
        method = [plan_tables.legend(plan)]
        if plan.overall[0].best.is_sampled:
            method.append(_METHOD)
        return View(
            headline=sentences.headline(plan),
            lead={
                "The data": self.subject,
                "How sure": _confidence(plan),
                "The measure": _measure(plan),
                "The options": _budget_words(plan),
            },
            warnings=notices.sentences(plan.warnings),
            sections=[*self.more_sections(plan), *_sections(plan), Section("Method", method)],
            deadline=controls.deadline_name(plan, self.own_deadline_s),
            latency=controls.latency_name(plan),
        )

    def controls(self, around: Neighbourhood | None, asked: View) -> Controls | None:
        """The view at each position of the sliders, if there are any. They start at `asked`."""
        if around is None:
            return None
        views = [[self.view(plan) for plan in row] for row in around.plans]
        views[around.start[0]][around.start[1]] = asked
        return Controls(views, around.start, controls.budget_map(around, self.own_deadline_s))


def _confidence(plan: Plan) -> str:
    """How sure the choice is: a line for each of a few clocks."""
    if len(plan.overall) == 1:
        return sentences.about_choice(plan, plan.overall[0])
    if len(plan.overall) > _MOST_CLOCKS_DESCRIBED:
        is_sampled = plan.overall[0].best.is_sampled
        return "The table below gives each choice with its 95% interval." if is_sampled else ""
    about = {each.clock.label: sentences.about_choice(plan, each) for each in plan.overall}
    return "\n".join(f"{clock}: {text}" for clock, text in about.items() if text)


def _measure(plan: Plan) -> str:
    """What the plan's pass^k means, in plain words."""
    k = plan.question.k
    if plan.played:
        if k == 1:
            return "pass^1 is the share of episodes that were won."
        return f"pass^{k} is the chance of winning all of {k} attempts at the same episode."
    right = "right"
    if plan.by_agreement:
        right = "in agreement with the model's own longest thinking"
    if not plan.question.is_paused:
        right += " and on time"
    if k == 1:
        return f"{plan.metric} is the chance that a reply is {right}."
    return f"{plan.metric} is the chance that {k} attempts at the same task are all {right}."


def _budget_words(plan: Plan) -> str:
    """What the names of the plan's budgets mean."""
    has_caps = any(arm.cap is not None for arm in plan.arms)
    text = "A budget is how much effort the model is asked to spend on thinking."
    if has_caps:
        text = "A budget is the most tokens that the model may think for; 0 is no thinking."
    if any(arm.ending for arm in plan.arms):
        text += " A brief ending then gives a few words, and a full one the model's own reply."
    return text


def _sections(plan: Plan) -> Iterator[Section]:
    """The evidence, in the order in which a reader asks for it."""
    served = plan.served
    has_loads = bool(loads.loaded_comparisons(plan))
    if has_loads:
        yield from _load_sections(plan)
    else:
        yield _curve_section(plan)
    if served.best.works and len(served.rows) > 1 and served.best.is_sampled and not plan.played:
        title = f"Why not the others{_under(plan, served)}"
        intro = f"{TIED} marks an option whose {plan.metric} cannot be told from the best's."
        yield Section(title, [rivals_grid(plan, served)], intro=intro)
    if not has_loads:
        yield _causes_section(plan)
    if plan.has_frontier:
        # A table for each load would bury the rest.
        yield _frontier_section(plan, [served] if has_loads else plan.overall)
    elif plan.has_times and not has_loads:
        yield Section("Times", list(service_grids(plan, plan.overall)))
    if len({each.scenario for each in plan.scenarios}) > 1:
        yield _scenario_section(plan, with_charts=_has_curve(plan) and not has_loads)


def _frontier_section(plan: Plan, tabled: Sequence[Comparison]) -> Section:
    """The Pareto frontier of success against cost or latency, with tables for `tabled`."""
    intro = "The best options are high and to the left."
    if plan.served.best.works:
        intro += " The ring marks the choice."
    panels = enumerate(frontier_panels(plan, plan.served))
    charts = {f"frontier-{number}": panel for number, panel in panels}
    title = "Cost and the frontier" if plan.has_costs else "Time and the frontier"
    return Section(title, list(service_grids(plan, tabled)), charts, intro)


def _load_sections(plan: Plan) -> Iterator[Section]:
    """With a benchmark's loads, one chart and one table take the place of a curve for each."""
    chart = {"load": loads.load_chart(plan)}
    yield Section("Success against load", [loads.load_grid(plan)], chart)
    ordered = loads.in_order_of_load(plan.overall)
    yield Section("Every budget at each load", [plan_tables.clocks_by_budgets(plan, ordered)])


def _curve_section(plan: Plan) -> Section:
    """The chart and tables of pass^k against budget; only the tables if there is one budget."""
    guide = []
    if any(each.best.works for each in plan.overall):
        guide.append("A ring marks the best of the budgets that were compared.")
    if plan.overall[0].best.is_sampled:
        guide.append("Each band or bar is a 95% interval.")
    guide.append(plan_tables.marks_key(plan))
    k = plan.question.k
    if k > 1:
        guide.append(f"pass^1 is for one attempt, and pass@{k} for at least one of {k}.")
    intro = " ".join(guide)
    tables = [plan_tables.detail_grid(plan, plan.overall[0])]
    if len(plan.overall) > 1:
        tables = plan_tables.clock_grids(plan)
    if not _has_curve(plan):
        return Section(plan.metric, tables)
    curve = {"curve": plan_charts.curve_chart(plan, plan.overall)}
    return Section(f"{plan.metric} against budget", tables, curve, intro)


def _causes_section(plan: Plan) -> Section:
    """Why attempts fail. The chart is for the clock that is hardest."""
    # Clocks may have different numbers of rows, and failed calls say nothing of their clock.
    ran = [each for each in plan.overall if not each.all_failed] or plan.overall
    hardest = min(ran, key=lambda each: fmean(row.pass_1 for row in each.rows))
    chart = {"causes": plan_charts.causes_chart(plan, hardest)}
    title = "Why episodes were lost" if plan.played else "Why attempts fail"
    if len(plan.overall) == 1:
        return Section(title, charts=chart)
    tables = [plan_tables.detail_grid(plan, each, each.clock.label) for each in plan.overall]
    rank = ", the hardest clock" if len(ran) > 1 and not hardest.all_failed else ""
    return Section(title, tables, chart, f"Under {hardest.clock.label}{rank}:")


def _scenario_section(plan: Plan, *, with_charts: bool) -> Section:
    """The best budget of every scenario, and a small curve for each of the first few."""
    by_scenario = defaultdict(list)
    for comparison in plan.scenarios:
        by_scenario[str(comparison.scenario)].append(comparison)
    charted = sorted(by_scenario)[:_MOST_SCENARIO_CHARTS] if with_charts else []
    curves = {}
    for index, name in enumerate(charted):
        curves[f"scenario-{index}"] = plan_charts.curve_chart(
            plan, by_scenario[name], title=name, height=_SCENARIO_CHART_HEIGHT
        )
    intro = ""
    if 0 < len(charted) < len(by_scenario):
        intro = f"The first {len(charted)} are drawn, and the table has all {len(by_scenario)}."
    return Section("Each scenario", [plan_tables.scenario_grid(plan)], curves, intro)


def _has_curve(plan: Plan) -> bool:
    """Whether there are at least two budgets to draw a curve through."""
    return len({arm.budget_value for arm in plan.arms}) > 1


def _under(plan: Plan, comparison: Comparison) -> str:
    """A title suffix that names the clock, or nothing if the plan has only one."""
    return f", under {comparison.clock.label}" if len(plan.overall) > 1 else ""


def rivals_grid(plan: Plan, comparison: Comparison) -> Grid:
    """A line for each other option, the nearest rival first."""
    best = comparison.best
    rivals = [row for row in comparison.rows if row.arm != best.arm]
    body = []
    for row in sorted(rivals, key=lambda row: -row.pass_k):
        verdict, evidence = _why_it_loses(plan, row, comparison.best_row)
        if verdict in _FROM_RATES and row.arm in best.ties:
            verdict = f"perhaps {verdict}"
        body.append([marked_name(plan, comparison, row), f"{verdict.capitalize()}. {evidence}"])
    return Grid("", ["option", f"against {plan.name(best.arm)}"], body, labels=2)


def _why_it_loses(plan: Plan, row: Row, best: Row) -> tuple[str, str]:
    """Why `row` loses to `best`: a short verdict, and a sentence of evidence.

    A broken constraint is reported first. Otherwise it is the cause of failure in which the row
    exceeds the best by most.
    """
    constraints = plan.question.constraints
    if not row.qualifies:
        if constraints.on_time is not None and row.on_time < constraints.on_time:
            return "slow", f"On time for {percent(row.on_time)}%, which is under the limit."
        if row.mean_cost is None:
            return "unpriced", "Its cost is not known, and there is a limit."
        return "expensive", f"{format_dollars(row.mean_cost)} a request, which is over the limit."
    lead = best.pass_k - row.pass_k
    if lead < -_SAME_RATE or (lead <= _SAME_RATE and row.tasks != best.tasks):
        return (
            "not alike",
            "Its figure is for other tasks. The choice goes by the shared ones.",
        )
    if lead <= _SAME_RATE:
        return _tie_break(row, best)

    wrong = ("wrong", "A wrong answer or none")
    late = ("slow", "Right but late")
    if plan.by_agreement:  # with no gold, a reply cannot be known to be wrong
        wrong = ("different", "Another answer or none")
        late = ("slow", "In agreement but late")
    if row.p95_seconds is None:  # a trial with no time is not on time
        late = ("untimed", f"{late[1]}, or with no recorded time,")
    gaps = [
        (*wrong, row.wrong + row.no_answer, best.wrong + best.no_answer),
        (*late, row.late, best.late),
        ("failing", "An error", row.error, best.error),
    ]
    verdict, what, its_share, best_share = max(gaps, key=lambda gap: gap[2] - gap[3])
    if its_share - best_share <= _SAME_RATE:
        return "uneven", "It fails no more often, but on more of the tasks."
    return verdict, f"{what} in {percent(its_share)}% of attempts, against {percent(best_share)}%."


def _tie_break(row: Row, best: Row) -> tuple[str, str]:
    """The verdict and evidence when pass^k is equal: latency first, and then cost."""
    if row.p50_seconds and best.p50_seconds and row.p50_seconds > best.p50_seconds:
        times = f"{format_seconds(row.p50_seconds)} s, against {format_seconds(best.p50_seconds)} s"
        return "slow", f"It succeeds as often, but takes a median of {times}."
    if row.mean_cost and best.mean_cost and row.mean_cost > best.mean_cost:
        costs = f"{format_dollars(row.mean_cost)}, against {format_dollars(best.mean_cost)}"
        return "expensive", f"It succeeds as often, but a request costs {costs}."
    return "no better", "It succeeds as often. A tie goes to less thinking, or the quicker model."
