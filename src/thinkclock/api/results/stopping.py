"""What `plan` returns for probes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from thinkclock.api.question import QuestionSettings
from thinkclock.api.results.base import ChartedResult, FilePath
from thinkclock.api.results.extras import Extras, point_record, policy_section
from thinkclock.core.errors import InputError
from thinkclock.core.policy import Policy
from thinkclock.formats.policies import policy_document, write_policy
from thinkclock.planning.stopping.fit import Stopping
from thinkclock.report import page
from thinkclock.report.stopping import frontier_chart, headline, lead
from thinkclock.report.text import Grid


class StoppingResult(ChartedResult):
    """When to stop thinking: a cap and a threshold that were fitted to probes.

    Print it for a summary. It saves the same files as a `PlanResult`. Success is the share of
    right answers, with no deadline, on tasks that the rule was not fitted on.

    Attributes:
        budget: The cap on thinking tokens.
        threshold: The confidence above which thinking stops; None if that gains nothing.
        ending: `brief`, which is how a probe answers.
        model: The model, if the probes name one.
        qualifies: Whether any rule keeps to `mean_tokens` and `max_cost`.
        met: Whether the chosen rule does, and reaches `require`.
        best: A Polars data frame with one row, for the chosen rule.
        table: A Polars data frame with the best rule for each of several numbers of tokens:
            `budget`, `threshold`, `mean_tokens`, `mean_cost`, `success` with `low` and `high`,
            `fixed_success` at as many tokens, and `gain` with `gain_low` and `gain_high`.
        chart: Success against mean tokens, as a Vega-Lite specification.
        warnings: What to know before relying on the rule.
    """

    ending = "brief"

    def __init__(
        self,
        stopping: Stopping,
        extras: Extras,
        settings: QuestionSettings,
        call: str,
        warnings: Sequence[str],
    ) -> None:
        """Made by `plan`, not by users."""
        self._stopping = stopping
        self._extras = extras
        self._settings = settings
        self._call = call
        self._warnings = [*stopping.warnings, *warnings]
        self._policy: Policy | None = None
        self.budget = stopping.chosen.rule.cap
        self.threshold = stopping.chosen.rule.threshold
        self.model = stopping.probes.model
        self.qualifies = stopping.qualifies
        success = float(stopping.chosen.held_out.success.mean())
        self.met = stopping.qualifies and success >= (settings.require or 0)

    @property
    def chart(self) -> dict[str, Any]:
        """Success against mean tokens, beside fixed budgets, as a Vega-Lite specification."""
        return frontier_chart(self._stopping)

    def save_policy(self, path: FilePath) -> None:
        """Write the chosen rule, and the cheaper ones that a governor turns to under load.

        Args:
            path: The JSON file to write. `Governor`, `serve` and `play` read it.

        Raises:
            InputError: If no rule keeps to the limits, or the file cannot be written.
        """
        if not self.qualifies:
            raise InputError(f"No policy can be saved. {headline(self._stopping)}")
        settings = self._settings
        speed = min(settings.walls, key=lambda wall: wall.latency_s, default=None)
        policy = replace(self._stopping.policy(), speed=speed, deadline_for=settings.deadline_for)
        write_policy(Path(path), policy)
        self._policy = policy
        self._warnings += self._stopping.wording_warnings(policy)

    def to_dict(self) -> dict[str, Any]:
        """The whole result as plain dicts, lists and numbers: what `--json` prints.

        Returns:
            `rows` and `best`, as in `table` and `best`; `stopping`, with the fixed budgets and
            whether stopping pays; `capacity`; `notes` and `warnings`; and `policy`, which is
            None until `save_policy` is called.
        """
        stopping = self._stopping
        return self._extras.to_dict() | {
            "rows": [point_record(point, stopping) for point in stopping.points],
            "best": [point_record(stopping.chosen, stopping) | {"qualifies": self.qualifies}],
            "policy": None if self._policy is None else policy_document(self._policy),
            "notes": list(stopping.notes),
            "warnings": self._warnings,
        }

    def _parts(self) -> Iterator[str | Grid]:
        yield headline(self._stopping)
        if self.qualifies and not self.met:
            yield f"That is below the required {self._settings.require:.1%}."
        for section in self._extras.sections():
            yield from section.parts

    def _page(self, command: str) -> str:
        sections = list(self._extras.sections())
        if self._policy is not None:
            sections.append(policy_section(self._policy))
        view = page.View(headline(self._stopping), lead(self._stopping), self._warnings, sections)
        return page.page(view, command)

    def _call_text(self) -> str:
        return self._call
