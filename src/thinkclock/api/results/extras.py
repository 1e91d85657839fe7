"""What a plan may have beside its own answer: a stop rule, and a server's capacity."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from thinkclock.core.policy import Policy
from thinkclock.planning.capacity import Capacity, CapacityQuestion
from thinkclock.planning.stopping.fit import Point, Stopping
from thinkclock.report import stopping as stopping_report
from thinkclock.report import tables
from thinkclock.report.page import Section
from thinkclock.report.stopping import capacity_chart, capacity_parts
from thinkclock.report.text import Grid


@dataclass(frozen=True)
class Extras:
    """Each is left empty unless there were probes, or it was asked for.

    Attributes:
        stopping: The rule that was fitted to probes.
        capacity_question: What a capacity was asked for.
        capacities: The answers, one for each way.
        others: Any more sections for the terminal, which a report has in its map.
    """

    stopping: Stopping | None = None
    capacity_question: CapacityQuestion | None = None
    capacities: tuple[Capacity, ...] = ()
    others: tuple[Section, ...] = ()

    def sections(self) -> Iterator[Section]:
        """Their parts of the output and of a report."""
        if self.stopping is not None:
            parts: list[str | Grid] = [
                stopping_report.verdict(self.stopping),
                stopping_report.frontier_grid(self.stopping),
                " ".join(self.stopping.notes),
            ]
            chart = {"stopping": stopping_report.frontier_chart(self.stopping)}
            yield Section("Stopping when sure", parts, chart)
        if self.capacity_question is not None:
            question = self.capacity_question
            charts = {}
            if any(each.curve for each in self.capacities):
                charts["capacity"] = capacity_chart(question, self.capacities)
            yield Section("Capacity", capacity_parts(question, self.capacities), charts)

    def to_dict(self) -> dict[str, Any]:
        """Their keys of the JSON."""
        return {
            "stopping": None if self.stopping is None else _stopping_record(self.stopping),
            "capacity": [asdict(each) for each in self.capacities],
        }


def policy_section(policy: Policy, *remarks: str) -> Section:
    """A saved policy: its steps, and any rules for stopping when sure."""
    grids = [tables.policy_grid(policy)]
    if policy.frontier:
        grids.append(tables.stop_rule_grid(policy))
    intro = "A governor gives each request a budget by the time that it has left."
    return Section("The policy", [*grids, *remarks], intro=intro)


def point_record(point: Point, stopping: Stopping) -> dict[str, Any]:
    """A rule, and its scores on new tasks."""
    mean_cost = float(point.held_out.dollars.mean()) if stopping.is_priced else None
    rule = {"budget": point.rule.cap, "threshold": point.rule.threshold}
    return rule | point.held_out.record() | {"mean_cost": mean_cost}


def _stopping_record(stopping: Stopping) -> dict[str, Any]:
    gain, low, high = stopping.gain
    return {
        "pays": stopping.pays,
        "gain": gain,
        "gain_low": low,
        "gain_high": high,
        "chosen": point_record(stopping.chosen, stopping),
        "frontier": [point_record(point, stopping) for point in stopping.points],
        "fixed": [
            {"budget": rule.cap, "success": rule.success, "mean_tokens": rule.mean_tokens}
            for rule in stopping.fixed
        ],
    }
