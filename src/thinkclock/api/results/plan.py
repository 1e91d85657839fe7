"""What `plan`, `simulate` and `demo` return."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from thinkclock.api.question import QuestionSettings
from thinkclock.api.results.base import ChartedResult, FilePath
from thinkclock.api.results.extras import Extras, policy_section
from thinkclock.core.clocks import Paused, RecordedWall
from thinkclock.core.errors import InputError, listed
from thinkclock.core.policy import Policy
from thinkclock.core.trials import StoredEpisode
from thinkclock.formats.policies import policy_document, write_policy
from thinkclock.planning.findings import findings, why_nothing_qualifies
from thinkclock.planning.neighbourhood import neighbourhood
from thinkclock.planning.policies import Fit, Gain, cross_validated_gain
from thinkclock.planning.requirement import Requirement, requirements
from thinkclock.planning.results import Plan, Solver
from thinkclock.planning.sweep import Sweep
from thinkclock.report import charts, page, plan_charts, plan_tables, sentences, tables
from thinkclock.report.episode_pages import MOST_EPISODES, episode_pages
from thinkclock.report.plan_charts import frontier_chart
from thinkclock.report.plan_page import PlanViews
from thinkclock.report.plan_tables import service_grids
from thinkclock.report.text import Grid


class PlanResult(ChartedResult):
    """The best budget, how sure that is, and why: what `plan`, `simulate` and `demo` return.

    Print it for a summary. `to_dict` gives everything as JSON, and `save_chart`, `save_report`,
    `save_table` and `save_policy` write files. Rates are fractions from 0 to 1.

    Attributes:
        budget: The best budget for all tasks together, under the first clock.
        ending: Its ending, if the trials have endings.
        model: Its model, if the trials name one.
        qualifies: Whether any budget meets `on_time` and `max_cost`, under a policy's clock.
        met: Whether the best budget meets those, and `require`, under every clock.
        best: A Polars data frame with the choice for each clock and scenario.
        table: A Polars data frame with a row for each clock, scenario, model and budget. It has
            `pass_k` with its 95% interval `low` to `high`, `pass_1` and `pass_at_k`, and the
            shares of trials that failed as `wrong`, `late`, `no_answer` or `error`, where
            `late` is right but late. `on_time`, `p50_seconds` and `p95_seconds` are its times,
            and `mean_cost` and `cost_per_success` its dollars.
        chart: pass^k against budget, as a Vega-Lite specification.
        frontier_chart: pass^k against cost and against p95 time, likewise.
        warnings: What to know before relying on the choice.
    """

    def __init__(
        self,
        plan: Plan,
        solve: Solver,
        settings: QuestionSettings,
        *,
        call: str,
        subject: str,
        sweep: Sweep | None = None,
        episodes: Sequence[StoredEpisode] = (),
        extras: Extras | None = None,
    ) -> None:
        """Made by `plan`, `simulate` and `demo`, not by users.

        Args:
            plan: The answer to the question that was asked.
            solve: Answers other questions, for a requirement's advice and a report's controls.
            settings: What was asked.
            call: The Python call that asked it.
            subject: What the data is, in a sentence or two for a report.
            sweep: The trials, to fit a policy to. A stated curve has none.
            episodes: Those that a report can show.
            extras: Any stop rule and capacity that go with it.
        """
        self._plan = _with_findings(plan)
        self._solve = solve
        self._speeds = settings.speeds
        self._call = call
        self._sweep = sweep
        self._extras = extras or Extras()
        self._episodes = episodes
        self._subject = subject
        self._required = settings.require
        self._requirements: list[Requirement] = []
        if settings.require is not None:
            self._requirements = requirements(plan, solve, settings.require)
        # These two are set by `save_policy`.
        self._policy: Policy | None = None
        self._policy_gain: Gain | None = None

    @property
    def budget(self) -> int | str | None:
        """The best budget for all tasks together, under the first clock.

        It is a number of tokens, a word such as `"low"` or `"unlimited"`, or None if the trials
        name no budget or none meets the limits.
        """
        return self._plan.overall[0].best.chosen.budget_value

    @property
    def ending(self) -> str | None:
        """The ending that goes with `budget`: `"brief"`, `"full"`, or None if it has none."""
        return self._plan.overall[0].best.chosen.ending

    @property
    def model(self) -> str | None:
        """The model that goes with `budget`, or None if the trials name none."""
        return self._plan.overall[0].best.chosen.model

    @property
    def qualifies(self) -> bool:
        """Whether any budget meets `on_time` and `max_cost`, so that a policy can be saved."""
        return self._plan.served.best.qualifies

    @property
    def met(self) -> bool:
        """Whether the best budget meets `require`, `on_time` and `max_cost` under every clock."""
        within_limits = all(each.best.qualifies for each in self._plan.overall)
        return within_limits and all(requirement.met for requirement in self._requirements)

    @property
    def chart(self) -> dict[str, Any]:
        """pass^k against budget, with a line for each clock, as a Vega-Lite specification."""
        return plan_charts.curve_chart(self._plan, self._plan.overall)

    @property
    def frontier_chart(self) -> dict[str, Any]:
        """pass^k against cost and p95 time, under the first clock that charges time."""
        return frontier_chart(self._plan, self._plan.served)

    @property
    def policy(self) -> Policy:
        """The policy that `save_policy` writes."""
        policy, _ = self._fit_policy()
        stopping = self._extras.stopping
        if stopping is not None and self._plan.question.constraints.max_cost is None:
            return stopping.added_to(policy)
        return policy

    def save_policy(self, path: FilePath) -> None:
        """Fit a policy, which picks a budget by the time left, and write it for a governor.

        It is fitted under the first clock that charges time, or else to the recorded seconds.
        It keeps to `on_time` and `max_cost`. If probes show that stopping when sure pays, and
        there is no `max_cost`, it holds their rules too. From then on this result shows the
        policy, and the gain of its steps over the best fixed budget.

        Args:
            path: The JSON file to write. `Governor`, `serve` and `play` read it.

        Raises:
            InputError: If this is a plan on a stated curve or on episodes, if the trials have
                no times or show that budgets have no effect, if no budget meets the limits, or if
                the file cannot be written.
        """
        self._policy, self._policy_gain = self._fit_policy()
        stopping = self._extras.stopping
        # Probes cost money that the steps were not checked for.
        if stopping is not None and self._plan.question.constraints.max_cost is None:
            self._policy = stopping.added_to(self._policy)
            if stopping.pays:
                warnings = list(stopping.wording_warnings(self._policy))
                self._plan = self._plan.with_remarks(warnings=warnings)
        write_policy(Path(path), self._policy)
        if self._sweep is not None and self._sweep.trials.suspect_runs:
            warning = (
                f"The policy in {path} is fitted to {listed(self._sweep.trials.suspect_runs)}, "
                "whose grading may be broken. Do not serve it before you have read some replies."
            )
            self._plan = self._plan.with_remarks(warnings=[warning])

    def to_dict(self) -> dict[str, Any]:
        """The whole result as plain dicts, lists and numbers: what `--json` prints.

        Returns:
            `k`, `steps`, `deadline_for`, `max_cost` and `on_time`, as used; `rows` and `best`, as
            in `table` and `best`; `notes` and `warnings`; `speeds`, from a benchmark file;
            `requirements`, one for each clock; `stopping`, from probes; `capacity`; and
            `policy` and `policy_gain`, which are None until `save_policy` is called.
        """
        return (
            self._plan.to_dict()
            | self._extras.to_dict()
            | {
                "speeds": [speed.record() for speed in self._speeds],
                "requirements": [asdict(requirement) for requirement in self._requirements],
                "policy": None if self._policy is None else policy_document(self._policy),
                "policy_gain": None if self._policy_gain is None else asdict(self._policy_gain),
            }
        )

    def _fit_policy(self) -> tuple[Policy, Gain | None]:
        """A policy for the best model, and its gain if there are deadlines to score it under."""
        plan = self._plan
        if plan.invalid_reason:
            raise InputError(plan.invalid_reason)
        if self._sweep is None or plan.played:
            raise InputError("A policy is fitted to trials, such as measure makes.")
        logged_models = [speed.model for speed in self._speeds if speed.model]
        if len(logged_models) > 1:
            raise InputError(
                f"A policy is for one model, and `speed` has those of {listed(logged_models)}; "
                f"add one to the log's name, as in requests.jsonl#{logged_models[0]}."
            )
        served = plan.served
        if not served.best.qualifies:
            reason = why_nothing_qualifies(plan, served)
            raise InputError(f"No policy can be saved, since no budget meets the limits. {reason}")

        question = plan.question
        is_timed = not isinstance(served.clock, Paused)
        if not is_timed and np.isnan(self._sweep.usage.seconds).all():
            raise InputError(
                '`save`: a policy needs times; add `deadline="5s"` and `latency="20ms"`.'
            )
        clock = served.clock if is_timed else RecordedWall()
        fit = Fit(self._sweep, clock, served.best.arm.model, question)
        if not is_timed:
            return fit.policy(), None
        return fit.policy(), cross_validated_gain(fit, question.deadlines, question.draws)

    def _picture(self) -> dict[str, Any]:
        if not self._plan.has_frontier:
            return self.chart
        return charts.stacked(self.chart, self.frontier_chart)

    def _parts(self) -> Iterator[str | Grid]:
        plan = self._plan
        main_grid, *other_grids = plan_tables.plan_grids(plan)
        yield sentences.headline(plan)
        yield sentences.details(plan)
        yield main_grid
        yield from service_grids(plan, plan.overall)
        yield from other_grids
        yield plan_tables.legend(plan)
        requirement = _requirement_sections(self._requirements)
        for section in [*self._extras.others, *self._fixed_sections(), *requirement]:
            yield from section.parts

    def _fixed_sections(self) -> Iterator[page.Section]:
        """What is shown only if it was asked for, or if there were probes."""
        yield from self._extras.sections()
        if self._speeds:
            yield page.Section("Serving speed", [tables.speed_grid(self._speeds)])
        if self._policy is not None:
            yield policy_section(self._policy, sentences.policy_gain(self._policy_gain))

    def _page(self, command: str) -> str:
        own_deadline_s = None if self._sweep is None else self._sweep.median_own_deadline_s
        views = PlanViews(self._subject, own_deadline_s, self._requirement_at)
        first_token_s = 0.0 if self._sweep is None else self._sweep.trials.first_token_s
        around = neighbourhood(
            self._plan, lambda question: _with_findings(self._solve(question)), first_token_s
        )
        fixed = list(self._fixed_sections())
        if len(self._episodes) > MOST_EPISODES:
            note = f"The picker has {MOST_EPISODES:,} of them; thinkclock show prints any."
            fixed.append(page.Section(f"All {len(self._episodes):,} episodes", [note]))
        return page.page(
            views.view(self._plan),
            command,
            controls=views.controls(around),
            episodes=episode_pages(self._episodes),
            fixed=fixed,
        )

    def _requirement_at(self, plan: Plan) -> list[page.Section]:
        """How a plan at any position of the controls stands against `require`."""
        if self._required is None:
            return []
        return _requirement_sections(requirements(plan, self._solve, self._required))

    def _call_text(self) -> str:
        return self._call


def _with_findings(plan: Plan) -> Plan:
    return replace(plan, warnings=(*plan.warnings, *findings(plan)))


def _requirement_sections(checked: Sequence[Requirement]) -> list[page.Section]:
    if not checked:
        return []
    return [page.Section("The requirement", [each.advice for each in checked])]
