"""`demo`: a plan on the measurement that ships with the package."""

from pathlib import Path

from thinkclock.api.arguments import defaults_of
from thinkclock.api.plan import plan, plan_trials
from thinkclock.api.question import QuestionSettings
from thinkclock.api.results.base import call_text
from thinkclock.api.results.plan import PlanResult
from thinkclock.core.trials import Trials
from thinkclock.formats.sources import Reader
from thinkclock.report.page import Section
from thinkclock.report.text import Grid, percent, percent_range

TRIALS = Path(__file__).parent.parent / "data" / "demo.csv"
DEADLINE = "8s"
LATENCY = "20ms"
OTHER_DEADLINES = ("2s", "4s", "6s", "8s", "12s", "20s")
METHOD = (
    "Measured: SmolLM3-3B, in int8, on the first 40 maths problems of GSM8K's test set, three "
    "times each. Its answers and tokens are real; its times are modelled from the latency."
)


def demo() -> PlanResult:
    """Plan on a real measurement of a reasoning model, which ships with thinkclock.

    This is `plan` on trials of SmolLM3-3B on GSM8K, with a deadline of 8 s at 20 ms a token. It
    needs no model or network. In Python, it takes no arguments and raises no `InputError`.

    Returns:
        What `plan` returns, with a first note on how the trials were measured, and a table of
        the best choice at other deadlines.

    Example:
        >>> import thinkclock
        >>> best = thinkclock.demo()
        >>> best.budget, best.ending
        (0, 'full')
    """
    trials = Reader({}).read([TRIALS]).trials
    assert trials is not None
    settings = _settings(DEADLINE)
    moving = Section("Other deadlines", [_best_by_deadline(trials)])
    return plan_trials(trials, settings, call_text("demo", {}), preface=[METHOD], sections=[moving])


def _settings(deadline: str) -> QuestionSettings:
    return QuestionSettings.parse(defaults_of(plan) | {"deadline": deadline, "latency": LATENCY})


def _best_by_deadline(trials: Trials) -> Grid:
    rows = []
    for deadline in OTHER_DEADLINES:
        [best] = plan_trials(trials, _settings(deadline), call="").to_dict()["best"]
        choice = f"{best['budget']} {best['ending']}"
        interval = percent_range(best["low"], best["high"])
        rows.append([deadline, choice, percent(best["pass_k"]), interval])
    header = ["deadline", "best choice", "pass^3", "95% interval"]
    return Grid("The best choice moves with the deadline", header, rows, labels=2)
