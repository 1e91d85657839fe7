"""`demo`: the governor at work on recorded traces, and a plan, with no model or network."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from thinkclock.api.arguments import FilePath, defaults_of, output_path
from thinkclock.api.plan import plan, plan_trials
from thinkclock.api.question import QuestionSettings
from thinkclock.api.results.base import call_text
from thinkclock.api.results.plan import PlanResult
from thinkclock.core.chat import Json
from thinkclock.formats.files import write_file
from thinkclock.formats.sources import Reader
from thinkclock.report import charts, page, race
from thinkclock.report.text import Grid
from thinkclock.run.race import run_race

TRIALS = Path(__file__).parent.parent / "data" / "demo.csv"
DEADLINE = "8s"
LATENCY = "20ms"
METHOD = (
    "Measured: SmolLM3-3B, in int8, on the first 40 maths problems of GSM8K's test set, three "
    "times each. Its answers and tokens are real; its times are modelled from the latency."
)
_ON_TO_THE_PLAN = (
    "That took no tasks and no measuring. With tasks of your own, you can also plan a budget, as "
    "below. That plan is on another measurement, whose answers are in prose. There the model can "
    "work a problem out in its reply, so turning its thinking off costs little."
)


def demo() -> PlanResult:
    """Serve recorded traces of a reasoning model through the governor, beside its baselines.

    It needs no model or network, takes no arguments and raises no `InputError`. It also plans on
    trials of SmolLM3-3B on GSM8K, with a deadline of 8 s at 20 ms a token.

    Returns:
        That plan, as `plan` returns it. It prints as the race between the governor, a timeout and
        budgets set beforehand. Its report opens with that race, and its JSON has it under `race`.

    Example:
        >>> import thinkclock
        >>> best = thinkclock.demo()
        >>> best.budget, best.ending
        (0, 'full')
    """
    trials = Reader({}).read([TRIALS]).trials
    assert trials is not None
    asked = defaults_of(plan) | {"deadline": DEADLINE, "latency": LATENCY}
    settings = QuestionSettings.parse(asked)
    return Demo(plan_trials(trials, settings, call_text("demo", {}), preface=[METHOD]))


class Demo(PlanResult):
    """A plan, with the race before it."""

    def __init__(self, planned: PlanResult) -> None:
        vars(self).update(vars(planned))

    @cached_property
    def _race(self) -> Json:
        return run_race()

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"race": self._race}

    def save_race_chart(self, path: FilePath) -> None:
        """Draw the race, and write that as a PNG or an SVG."""
        write_file(output_path(path), charts.picture(race.chart(self._race), Path(path).suffix))

    def _parts(self) -> Iterator[str | Grid]:
        yield race.headline(self._race)
        yield race.grid(self._race, with_bars=True)
        for name, text in race.method(self._race).items():
            yield f"{name}: {text}"

    def _preface(self) -> page.View:
        parts: list[str | Grid] = [race.grid(self._race, with_bars=False), _ON_TO_THE_PLAN]
        section = page.Section("How each request ended", parts, {"race": race.chart(self._race)})
        return page.View(race.headline(self._race), race.method(self._race), sections=[section])
