"""A plan as one HTML file that works offline, and results in a notebook."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby
from typing import Any

import jinja2
import vl_convert

from thinkclock.core.budgets import budget_order
from thinkclock.core.clocks import ModelledWall
from thinkclock.core.deadlines import Known
from thinkclock.core.units import format_duration
from thinkclock.planning.neighbourhood import FACTORS, Neighbourhood
from thinkclock.planning.results import Plan
from thinkclock.report import charts, tables, words
from thinkclock.report.charts import Spec
from thinkclock.report.grid import Grid

_VEGA_EXPORT = "window.vegaEmbed = vegaEmbed;"
MOST_ROWS = 200
MOST_SCENARIO_CHARTS = 8
METHOD = (
    "pass^k is the chance that all of k attempts at a task are right and on time. From trials, it "
    "is estimated without bias for each task and averaged; bands are 95% Agresti-Coull intervals "
    "over tasks, and ties are paired tests with Bonferroni's correction. The controls and the map "
    "show answers that were computed in the same way; a stated latency there is modelled time, "
    "not measured. The tables keep to the question as it was asked."
)


@dataclass(frozen=True)
class Section:
    title: str
    parts: Sequence[str | Grid] = ()
    charts: dict[str, Spec] = field(default_factory=dict)
    map: bool = False


def page(plan: Plan, around: Neighbourhood | None, extra: Iterable[Section], command: str) -> str:
    """`extra` sections come before the method."""
    method = Section("Method", [" ".join([tables.legend(plan), *plan.notes]), METHOD])
    sections = [*_sections(plan, with_map=around is not None), *extra, method]
    specs = {name: spec for each in sections for name, spec in each.charts.items()}
    return _render(
        "page.html",
        **_words(plan),
        asked=_words(plan) | {"charts": specs},
        warnings=plan.warnings[:MOST_ROWS],
        sections=sections,
        views=_views(around) if around else [],
        start=around and around.start,
        command=command,
        vega=vl_convert.javascript_bundle(_VEGA_EXPORT).replace("</script", r"<\/script"),
    )


def fragment(parts: Iterable[str | Grid]) -> str:
    return _render("parts.html", parts=list(filter(None, parts)))


def _sections(plan: Plan, *, with_map: bool) -> Iterator[Section]:
    moving, first, several = _moving_charts(plan), plan.overall[0], len(plan.overall) > 1
    details = [tables.detail_grid(plan, each) for each in plan.overall]
    title = f"pass^{plan.question.k} against budget"
    yield Section(title, [] if several else details, {"curve": moving["curve"]})
    if several:
        yield Section("The clocks side by side", list(tables.side_by_side(plan))[:2])
    titled = [
        Grid(c.clock.label, g.header, g.rows) for c, g in zip(plan.overall, details, strict=True)
    ]
    yield Section("Why trials fail", titled * several, {"causes": moving["causes"]})
    if with_map:
        yield Section("The best budget over latency and deadline", map=True)
    by_name = sorted(plan.scenarios, key=lambda each: each.scenario or "")
    scenarios = [(name, list(each)) for name, each in groupby(by_name, lambda each: each.scenario)]
    if len(scenarios) > 1 or (scenarios and first.rows[0].tasks):
        drawn = {
            f"scenario-{at}": charts.curve_chart(plan, comparisons, str(name)) | {"height": 150}
            for at, (name, comparisons) in enumerate(scenarios[:MOST_SCENARIO_CHARTS])
        }
        yield Section("Each scenario", [tables.scenario_grid(plan)], drawn)


def _words(plan: Plan) -> dict[str, Any]:
    def sureness(at: int) -> str:
        sentences = " ".join(words.confidence(plan, plan.overall[at]))
        label = f"{plan.overall[at].clock.label}: " * (len(plan.overall) > 1)
        return sentences and label + sentences

    confidence = "\n".join(map(sureness, range(min(len(plan.overall), 4))))
    return {"headline": words.headline(plan), "confidence": confidence.strip()}


def _moving_charts(plan: Plan) -> dict[str, Spec]:
    """The causes are drawn for the clock that is hardest to meet."""
    hardest = min(plan.overall, key=lambda each: sum(row.pass_1 for row in each.rows))
    return {
        "curve": charts.curve_chart(plan, plan.overall),
        "causes": charts.causes_chart(plan, hardest),
    }


def _views(around: Neighbourhood) -> list[list[dict[str, Any]]]:
    bests = {plan.overall[0].best.arm.budget for plans in around.plans for plan in plans}
    order = sorted(bests, key=budget_order)

    def view(plan: Plan, factor: float) -> dict[str, Any]:
        deadlines, overall = plan.question.deadlines, plan.overall[0]
        best, clock = overall.best, overall.clock
        one = isinstance(deadlines.default, Known) and not deadlines.by_scenario
        latency = "as recorded" if clock.name == "wall" else clock.name
        if isinstance(clock, ModelledWall):
            latency = clock.load or f"{format_duration(clock.latency_s)} a token"
        return _words(plan) | {
            "charts": _moving_charts(plan),
            "deadline": str(deadlines) if one else f"\N{MULTIPLICATION SIGN}{factor:g}",
            "latency": latency,
            "budget": plan.name(best.arm) if best.works else "-",
            "rate": words.percent(best.pass_k),
            "shade": round(60 * (order.index(best.arm.budget) + 1) / len(order)) * best.works,
        }

    return [list(map(view, plans, FACTORS)) for plans in around.plans]


def _render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(values).strip()


@cache
def _templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader("thinkclock.report")
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    templates.globals["most_rows"] = MOST_ROWS
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return templates
