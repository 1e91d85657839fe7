"""What `plan`, `simulate` and `demo` return."""

import copy
import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import polars as pl

from thinkclock.api.arguments import FilePath, output_path
from thinkclock.api.question import QuestionSettings
from thinkclock.api.results.base import ChartedResult
from thinkclock.core.budgets import Budget, Ending
from thinkclock.core.errors import InputError, listed
from thinkclock.core.notices import Notice
from thinkclock.core.policy import Policy
from thinkclock.core.time import Paused, RecordedWall
from thinkclock.core.trials import StoredEpisode
from thinkclock.formats.policies import policy_document, write_policy
from thinkclock.planning.capacity import Capacities
from thinkclock.planning.findings import findings
from thinkclock.planning.policies import (
    Fit,
    Gain,
    LiveScore,
    cross_validated_gain,
    departures_from_best,
    score_live_policy,
)
from thinkclock.planning.results import LEAST_VISIBLE_RATE, Arm, Plan, Solver
from thinkclock.planning.stopping import Stopping
from thinkclock.planning.sweep import Sweep
from thinkclock.planning.what_if import Requirement, RequirementCheck, neighbourhood
from thinkclock.report import (
    charts,
    loads,
    notices,
    page,
    plan_charts,
    plan_tables,
    sentences,
    tables,
)
from thinkclock.report import stopping as stopping_report
from thinkclock.report.episode_pages import MOST_EPISODES, episode_pages
from thinkclock.report.plan_page import PlanViews
from thinkclock.report.text import Grid

_log = logging.getLogger("thinkclock")


@dataclass(frozen=True)
class BudgetPlan:
    """A comparison of budgets, with what a report and a policy need beyond it.

    Attributes:
        plan: The answer to the question that was asked.
        solve: Answers other questions, for a requirement's advice and a report's controls.
        subject: What the data is, in a sentence or two for a report.
        sweep: The trials, to fit a policy to. A stated curve has none.
        episodes: Those that a report can show.
    """

    plan: Plan
    solve: Solver
    subject: str
    sweep: Sweep | None = None
    episodes: Sequence[StoredEpisode] = ()


class PlanResult(ChartedResult):
    """The best budget or stop rule, and how sure that is: what `plan` and `simulate` return.

    Print it for a summary. `to_dict` gives everything as JSON, and `save_chart`, `save_report`,
    `save_table` and `save_policy` write files. `with_policy` gives a copy that shows the policy
    too. Rates are fractions from 0 to 1.

    Attributes:
        budget: The best budget for all tasks together, under the first clock.
        ending: Its ending, if the trials have endings.
        model: Its model, if the trials name one.
        threshold: For a stop rule, the confidence above which thinking stops.
        policy: The `Policy` to serve, which is fitted when it is first read.
        qualifies: Whether any choice meets `on_time`, `max_cost` and `mean_tokens`; and
            for a stop rule, `capacity`.
        nothing_passed: Whether no choice within the limits is ever right and on time.
        met: Whether the best choice meets those, and `require`, under every clock.
        best: A Polars data frame with the choice for each clock and scenario.
        table: A Polars data frame with a row for each clock, scenario, model and budget. It has
            `pass_k` with its 95% interval `low` to `high`, `pass_1` and `pass_at_k`, and the
            shares of trials that failed as `wrong`, `late`, `no_answer` or `error`, where
            `late` is right but late. `on_time`, `p50_seconds` and `p95_seconds` are its times,
            and `mean_cost` and `cost_per_success` its dollars. For a stop rule, it has the best
            rule for each of several numbers of tokens: `budget`, `threshold`, `mean_tokens`,
            `mean_cost`, `success` with `low` and `high`, `fixed_success` on as many tokens, and
            `gain` with `gain_low` and `gain_high`. Those are for held-out tasks; the rule's own
            are `replayed_success`, `replayed_mean_tokens` and `replayed_mean_cost`.
        own_rules: A Polars data frame with a row for each rule that was given as `stop_rule`.
        chart: pass^k against budget, or success against tokens, as a Vega-Lite specification.
        frontier_chart: pass^k against cost and against p95 time, in Vega-Lite.
        warnings: What to know before relying on the choice.
        notices: The same warnings, each as a `code` and its `figures`.
    """

    def __init__(
        self,
        answer: BudgetPlan | Stopping,
        settings: QuestionSettings,
        call: str,
        *,
        stopping: Stopping | None = None,
        capacities: Sequence[Capacities] = (),
    ) -> None:
        """Made by `plan`, `simulate` and `demo`, not by users.

        Args:
            answer: The budgets that were compared, or a stop rule that was fitted alone.
            settings: What was asked.
            call: The Python call that asked it.
            stopping: Beside budgets, the stop rule that was fitted to their run's probes.
            capacities: What each server carries, if that was asked. The choice is for the first.
        """
        self._answer = answer
        self._settings = settings
        self._call = call
        self._stopping = answer if isinstance(answer, Stopping) else stopping
        self._capacities = capacities
        self._requirements: list[Requirement] = []
        self._check: RequirementCheck | None = None
        if isinstance(answer, Stopping):
            self._warnings = answer.warnings
        else:
            self._warnings = _with_findings(answer.plan).warnings
            if settings.require is not None:
                self._check = RequirementCheck(answer.solve, settings.require)
            self._requirements = self._requirements_of(answer.plan)
        self._live_score: LiveScore | None = None
        self._shows_policy = False
        self._has_saved_policy = False

    # The choice

    @property
    def budget(self) -> int | str | None:
        """The best budget for all tasks together, under the first clock; or a stop rule's cap.

        It is a number of tokens, a word such as `"low"` or `"unlimited"`, or None if the trials
        name no budget or none meets the limits.
        """
        return self._chosen.budget_value

    @property
    def ending(self) -> str | None:
        """The ending that goes with `budget`: `"brief"`, `"full"`, or None if it has none."""
        return self._chosen.ending

    @property
    def model(self) -> str | None:
        """The model that goes with `budget`, or None if the data name none."""
        return self._chosen.model

    @property
    def threshold(self) -> float | None:
        """The confidence above which thinking stops; None if the choice is a budget alone."""
        if isinstance(self._answer, Stopping):
            return self._answer.chosen.rule.threshold
        return None

    @property
    def qualifies(self) -> bool:
        """Whether any choice meets the limits, so that there is a policy."""
        if isinstance(self._answer, Stopping):
            # A stop rule is chosen by its capacity, where a budget is only described by it.
            return self._answer.qualifies and all(each.is_reached for each in self._capacities)
        return self._answer.plan.served.best.qualifies

    @property
    def met(self) -> bool:
        """Whether the best choice meets the limits and `require`, under every clock."""
        if isinstance(self._answer, Stopping):
            success = float(self._answer.chosen.held_out.success.mean())
            return self.qualifies and success >= (self._settings.require or 0)
        within_limits = all(each.best.qualifies for each in self._answer.plan.overall)
        return self.qualifies and within_limits and all(each.met for each in self._requirements)

    @property
    def own_rules(self) -> pl.DataFrame:
        """How each rule that was given as `stop_rule` does, by its name in the column `rule`.

        It has `success` with `low` and `high`, `mean_tokens` and `mean_cost`. On as many tokens,
        fixed budgets reach `fixed_success`, and `gain` is the lead over that, with `gain_low` and
        `gain_high`. The fitted rule reaches `fitted_success`, on `fitted_mean_tokens`.
        """
        return pl.DataFrame([] if self._stopping is None else self._stopping.own_rule_records())

    @property
    def _chosen(self) -> Arm:
        """The model and budget that the plan recommends; for a stop rule, its cap."""
        answer = self._answer
        if isinstance(answer, Stopping):
            return Arm(answer.probes.model, Budget(answer.chosen.rule.cap, ending=Ending.BRIEF))
        return answer.plan.overall[0].best.chosen

    def _requirements_of(self, plan: Plan) -> list[Requirement]:
        return [] if self._check is None else self._check.of(plan)

    # The policy

    @cached_property
    def policy(self) -> Policy:
        """The policy, which picks a budget by the time left, for `Governor`, `serve` and `play`.

        It is fitted under the first clock that charges time, or else to the recorded seconds.
        It keeps to `on_time` and `max_cost`. If probes show that stopping when sure pays, and
        there is no `max_cost`, it holds their rules too. If its steps do worse than a fixed budget
        on held-out tasks, it holds that budget alone: the best by pass^1, which may not be
        `budget`. Any warning about it is logged.

        Raises:
            InputError: If this is a plan on a stated curve or on episodes, if the trials have
                no times or show that budgets have no effect, or if no choice meets the limits.
        """
        policy, _ = self._fitted
        if not self._shows_policy:
            for warning in self._policy_warnings(None):
                _log.warning(warning)
        return policy

    def save_policy(self, path: FilePath) -> None:
        """Write `policy` as a file.

        Args:
            path: The JSON file to write. `Governor`, `serve` and `play` read it.

        Raises:
            InputError: If there is no policy, or the file cannot be written.
        """
        write_policy(output_path(path), self.policy)
        # Programs read to_dict()["policy"] after this, as the releases let them.
        self._has_saved_policy = True

    def with_policy(self, path: FilePath | None = None) -> Self:
        """A copy whose text, JSON and report also show the policy, its gain and its warnings.

        Args:
            path: The policy's file, if it has one, for the warnings to name.

        Raises:
            InputError: If there is no policy.
        """
        if self._shows_policy:
            return self
        warnings = [*self._policy_warnings(path), *self._warnings]
        shown = copy.copy(self)
        shown._warnings = warnings
        shown._shows_policy = True
        return shown

    def _with_score_of(self, policy: Policy) -> Self:
        """A copy that also shows how a policy which is in use does on its trials."""
        answer = self._answer
        assert isinstance(answer, BudgetPlan)
        plan, served = answer.plan, answer.plan.served
        if answer.sweep is None or plan.played or isinstance(served.clock, Paused):
            raise InputError('`policy` is scored on trials under a deadline; add `deadline="5s"`.')
        fit = Fit(answer.sweep, served.clock, [served.best.arm.model], plan.question)
        scored = copy.copy(self)
        scored._live_score = score_live_policy(fit, policy, plan.question.deadlines)
        return scored

    @property
    def nothing_passed(self) -> bool:
        """Whether no choice within the limits is ever right and on time."""
        answer = self._answer
        if isinstance(answer, Stopping):
            return not answer.chosen.replayed.success.any()
        rows = answer.plan.served.rows
        return all(row.pass_1 < LEAST_VISIBLE_RATE for row in rows if row.qualifies)

    @cached_property
    def _fitted(self) -> tuple[Policy, Gain | None]:
        """The policy, and its gain if that is known. Fitting takes about as long as planning."""
        answer = self._answer
        settings = self._settings
        if not self.qualifies:
            raise InputError(f"No policy can be saved. {' '.join(self._opening())}".rstrip())
        if isinstance(answer, Stopping):
            speed = min(settings.walls, key=lambda wall: wall.latency_s, default=None)
            return replace(answer.policy(), speed=speed, deadline_for=settings.deadline_for), None
        policy, gain = _fit_policy(answer, settings)
        # Probes cost money, which the budgets' costs do not include.
        if self._stopping is not None and settings.constraints.max_cost is None:
            policy = self._stopping.added_to(policy)
        return policy, gain

    def _policy_warnings(self, path: FilePath | None) -> Iterator[Notice]:
        """Warnings about the policy: its evidence, its budgets, or its probes' answer prefix."""
        policy, _ = self._fitted
        answer = self._answer
        if self.nothing_passed:
            yield Notice("policy_from_no_success")
        elif isinstance(answer, BudgetPlan):
            budgets = departures_from_best(policy, answer.plan)
            best = answer.plan.served.best.arm.budget_name
            if budgets:
                yield Notice("policy_departs_from_best", file=path, budgets=budgets, best=best)
        if isinstance(answer, BudgetPlan) and answer.sweep and answer.sweep.trials.suspect_runs:
            runs = answer.sweep.trials.suspect_runs
            yield Notice("policy_from_suspect_grading", file=path, runs=runs)
        if self._stopping is not None and (policy.frontier or isinstance(answer, Stopping)):
            yield from self._stopping.prefix_warnings(policy)

    # JSON, text, charts and the report

    def to_dict(self) -> dict[str, Any]:
        """The whole result as plain dicts, lists and numbers: what `--json` prints.

        Returns:
            `rows` and `best`, as in `table` and `best`; `stopping`, from probes; `capacity`, and
            `best_capacity` for the very budget or rule that is chosen, both on the first server;
            `capacity_by_server`, with those two for each `server` of a benchmark;
            `policy_score`, for a given policy; `notes`, `warnings` and `notices`; and `policy`
            and `policy_gain`, which take time to fit, and so are None except in the copy from
            `with_policy`, or after `save_policy`.
            A comparison of budgets adds `k`, `steps`, `deadline_for`, `max_cost` and `on_time`,
            as used; `speeds`, from a benchmark file; and `requirements`, one for each clock.
        """
        answer = self._answer
        if isinstance(answer, Stopping):
            document = {
                "rows": [answer.point_record(point) for point in answer.points],
                "best": [answer.point_record(answer.chosen)],
                "notes": notices.sentences(answer.notes),
            }
        else:
            document = answer.plan.record() | {
                "notes": notices.sentences(answer.plan.notes),
                "speeds": [speed.record() for speed in self._settings.speeds],
                "requirements": [
                    vars(each) | {"advice": notices.paragraph(each.advice)}
                    for each in self._requirements
                ],
            }
        policy, gain = None, None
        if self._shows_policy or self._has_saved_policy:
            policy, gain = self._fitted
        return document | {
            "stopping": None if self._stopping is None else self._stopping.record(),
            **self._capacity_keys(),
            "policy": None if policy is None else policy_document(policy),
            "policy_gain": None if gain is None else gain.record(),
            "policy_score": None if self._live_score is None else asdict(self._live_score),
            **self._warning_keys(),
        }

    def _capacity_keys(self) -> dict[str, Any]:
        records = [self._capacity_record(each) for each in self._capacities]
        first = records[0] if records else {"capacity": [], "best_capacity": None}
        by_server = [
            {"server": each.question.server.name or None} | record
            for each, record in zip(self._capacities, records, strict=True)
        ]
        return first | {"capacity_by_server": by_server}

    def _capacity_record(self, capacities: Capacities) -> dict[str, Any]:
        own = capacities.highest if isinstance(self._answer, Stopping) else capacities.of_budget
        return {
            "capacity": [each.record() for each in capacities.by_strategy],
            "best_capacity": None if own is None else own.record(),
        }

    @property
    def chart(self) -> dict[str, Any]:
        """pass^k against budget, or a stop rule's success against tokens, in Vega-Lite."""
        if isinstance(self._answer, Stopping):
            return stopping_report.frontier_chart(self._answer)
        return plan_charts.curve_chart(self._answer.plan, self._answer.plan.overall)

    @property
    def frontier_chart(self) -> dict[str, Any]:
        """pass^k against cost and p95 time, under the first clock that charges time.

        For a stop rule, it is `chart`.
        """
        if isinstance(self._answer, Stopping):
            return self.chart
        return plan_charts.frontier_chart(self._answer.plan, self._answer.plan.served)

    def _picture(self) -> dict[str, Any]:
        if isinstance(self._answer, BudgetPlan) and self._answer.plan.has_frontier:
            return charts.stacked(self.chart, self.frontier_chart)
        return self.chart

    def _opening(self) -> tuple[str, str]:
        """The headline, and the paragraph that follows it."""
        answer = self._answer
        if isinstance(answer, Stopping):
            capacities = self._capacities[0] if self._capacities else None
            details = stopping_report.details(answer, capacities)
            if self.qualifies and not self.met:
                details += f" That is below the required {self._settings.require:.1%}."
            return stopping_report.headline(answer, capacities), details
        headline = sentences.headline(answer.plan)
        for each in self._capacities:
            if each.best is not None and each.best.works:
                name = answer.plan.name(each.best.arm)
                headline += f" {stopping_report.budget_capacity(name, each)}"
        return headline, sentences.details(answer.plan)

    def _parts(self) -> Iterator[str | Grid]:
        yield from self._opening()
        if isinstance(self._answer, BudgetPlan):
            yield from _budget_tables(self._answer)
        for section in [*self._fixed_sections(), *_requirement_sections(self._requirements)]:
            yield from section.parts

    def _fixed_sections(self) -> Iterator[page.Section]:
        """The optional sections, which a report's controls do not change."""
        if self._live_score is not None:
            yield page.Section("The policy in use", [sentences.live_score(self._live_score)])
        if self._stopping is not None:
            yield from stopping_report.sections(self._stopping)
        yield from stopping_report.capacity_sections(self._capacities)
        if self._settings.speeds:
            yield page.Section("Serving speed", [tables.speed_grid(self._settings.speeds)])
        if self._shows_policy:
            policy, gain = self._fitted
            parts: list[str | Grid] = [tables.policy_grid(policy)]
            if policy.frontier:
                parts.append(tables.stop_rule_grid(policy))
            if isinstance(self._answer, BudgetPlan):
                parts.append(sentences.policy_gain(gain))
            intro = "A governor gives each request a budget by the time that it has left."
            yield page.Section("The policy", parts, intro=intro)

    def _page(self, command: str) -> str:
        answer = self._answer
        fixed = list(self._fixed_sections())
        headline, details = self._opening()
        if isinstance(answer, Stopping):
            view = page.View(headline, stopping_report.lead(answer, details), self.warnings, fixed)
            return page.page(view, command)

        sweep = answer.sweep
        views = PlanViews(
            answer.subject,
            None if sweep is None else sweep.median_own_deadline_s,
            lambda plan: _requirement_sections(self._requirements_of(plan)),
        )
        asked = replace(answer.plan, warnings=tuple(self._warnings))
        around = neighbourhood(
            asked,
            lambda question: _with_findings(answer.solve(question)),
            0.0 if sweep is None else sweep.trials.first_token_s,
        )
        if len(answer.episodes) > MOST_EPISODES:
            note = f"The picker has {MOST_EPISODES:,} of them; thinkclock show prints any."
            fixed.append(page.Section(f"All {len(answer.episodes):,} episodes", [note]))
        view = replace(views.view(asked), headline=headline)
        return page.page(
            view,
            command,
            controls=views.controls(around, view),
            opening=self._preface(),
            episodes=episode_pages(answer.episodes),
            fixed=fixed,
        )

    def _preface(self) -> page.View | None:
        """What its report opens with, if that is not the plan."""
        return None

    def _call_text(self) -> str:
        return self._call


class StoppingResult(PlanResult):
    """A `PlanResult` for a stop rule alone. It adds nothing, and serves `isinstance`."""


def _fit_policy(answer: BudgetPlan, settings: QuestionSettings) -> tuple[Policy, Gain | None]:
    """A policy for the best model, and its gain if there are deadlines to score it under."""
    plan = answer.plan
    if plan.invalid_reason:
        raise InputError(notices.sentence(plan.invalid_reason))
    if answer.sweep is None or plan.played:
        raise InputError("A policy is fitted to trials, such as measure makes.")
    logged_models = [speed.model for speed in settings.speeds if speed.model]
    if len(logged_models) > 1:
        raise InputError(
            f"A policy is for one model, and `speed` has those of {listed(logged_models)}; "
            f"add one to the log's name, as in requests.jsonl#{logged_models[0]}."
        )
    served = plan.served
    model = served.best.arm.model
    question = plan.question
    is_timed = not isinstance(served.clock, Paused)
    if not is_timed and np.isnan(answer.sweep.usage.seconds).all():
        raise InputError('A policy needs times; add `deadline="5s"` and `latency="20ms"`.')
    clock = served.clock if is_timed else RecordedWall()
    fit = Fit(answer.sweep, clock, [model], question)
    if not is_timed:
        return fit.policy(), None
    gain = cross_validated_gain(fit, question.deadlines, question.draws)
    if gain is not None and gain.steps_dropped and gain.fixed_arm.budget is not None:
        return fit.plain_policy(gain.fixed_arm.budget), gain
    return fit.policy(), gain


def _with_findings(plan: Plan) -> Plan:
    """A plan, with the warnings that `findings` derives from it added."""
    return replace(plan, warnings=(*plan.warnings, *findings(plan)))


def _budget_tables(answer: BudgetPlan) -> Iterator[str | Grid]:
    """The tables that show a comparison of budgets, and how to read them."""
    plan = answer.plan
    main_grid, *other_grids = plan_tables.plan_grids(plan)
    has_loads = bool(loads.loaded_comparisons(plan))
    if has_loads:
        yield loads.load_grid(plan)
    yield main_grid
    # A table for each load would bury the rest.
    yield from plan_tables.service_grids(plan, [plan.served] if has_loads else plan.overall)
    yield from other_grids
    yield plan_tables.legend(plan)


def _requirement_sections(checked: Sequence[Requirement]) -> list[page.Section]:
    if not checked:
        return []
    return [page.Section("The requirement", [notices.paragraph(each.advice) for each in checked])]
