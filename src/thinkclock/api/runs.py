"""`show` and `grade`: the commands that read a stored run, and call no model under test."""

from collections.abc import Iterable
from pathlib import Path

from thinkclock.api.arguments import FilePath, check_types
from thinkclock.api.results.run import RunResult, TraceResult
from thinkclock.core.budgets import Budget
from thinkclock.core.concurrency import run_to_end
from thinkclock.core.episodes import CAUSE_PHRASES
from thinkclock.core.errors import InputError, check_range, listed, quoted, suggestion
from thinkclock.core.records import EpisodeRecord, TrialRecord
from thinkclock.formats.files import text_or_file
from thinkclock.formats.runs.folder import read_run
from thinkclock.formats.runs.views import EPISODE_OUTCOMES, TRIAL_OUTCOMES, outcome_of, views_of
from thinkclock.run.measure.grading import regrade
from thinkclock.tasks.graders.own import GraderFunction


def show(
    run: FilePath,
    *,
    task: str | None = None,
    budget: int | str | None = None,
    outcome: str | None = None,
    cause: str | None = None,
    limit: int = 20,
) -> TraceResult:
    """Read what a model thought and answered, in the trials that match every filter given.

    Args:
        run: A folder that `measure` or `play` wrote. In Python, also their result.
        task: Only the trials of the task with this id.
        budget: Only those under this budget.
        outcome: Only those that were `right`, `wrong`, `no-answer`, `ungraded` or `error`; for
            episodes, `pass`, `fail`, `timeout` or `error`.
        cause: Only the episodes that were lost so: `wrong`, `late`, `unparsed`, `out-of-time`
            or `error`.
        limit: The most trials to show.

    Returns:
        The first `limit` matching trials, in the order in which they were first stored.

    Raises:
        InputError: The folder is not a run, or it has no such task, budget or outcome.

    Example:
        thinkclock.show("runs/pilot", budget=256, outcome="wrong")
    """
    check_types(show, locals())
    check_range("`limit`", limit, 1, 10**9)
    stored = read_run(Path(run))
    records: list[TrialRecord | EpisodeRecord] = [
        *(entry.facts for entry in stored.trials.values()),
        *(entry.facts for entry in stored.episodes.values()),
    ]

    matching = records
    if task is not None:
        _check_known("`task`", task, (each.task for each in records), stored.path)
        matching = [each for each in matching if each.task == task]
    if budget is not None:
        value = Budget.parse(budget, "`budget`").value
        _check_known("`budget`", value, (each.budget for each in records), stored.path)
        matching = [each for each in matching if each.budget == value]
    if outcome is not None:
        outcomes = EPISODE_OUTCOMES if stored.is_played else TRIAL_OUTCOMES
        _check_known("`outcome`", outcome, outcomes, stored.path)
        matching = [each for each in matching if outcome_of(each) == outcome]
    if cause is not None:
        if not stored.is_played:
            raise InputError(f"`cause` is for episodes, and {stored.path} has none; use `outcome`.")
        _check_known("`cause`", cause, CAUSE_PHRASES, stored.path)
        matching = [each for each in matching if stored.episodes[each.key].facts.cause == cause]

    keys = [each.key for each in matching[:limit]]
    return TraceResult(views_of(stored, keys), len(matching))


def _check_known(setting: str, value: object, known: Iterable[object], run: Path) -> None:
    """Refuse a filter value that the run does not have, since it is most likely a typo."""
    distinct = list(dict.fromkeys(known))
    if value not in distinct:
        raise InputError(
            f"{setting}: {run} has no {quoted(value)}; use one of {listed(distinct)}."
            + suggestion(str(value), map(str, distinct))
        )


def grade(
    run: FilePath,
    grader: str | GraderFunction | None = None,
    *,
    judge_base_url: str | None = None,
    rubric: FilePath | None = None,
) -> RunResult:
    """Grade a run's stored answers again, without calling the model that gave them.

    It also finishes what a judge left ungraded. A judge is never asked the same thing twice.
    Episodes cannot be graded again, since each verdict shaped the rest of its episode.

    Args:
        run: A folder that `measure` wrote. In Python, also its result.
        grader: The grader to use from now on, as for `measure`. By default, the run's own.
            In Python, also a function, which has to be given each time.
        judge_base_url: The judge's server. By default the run's own, if the judge is the same.
        rubric: What makes a reply pass, as a text or a file. By default the run's own, if the judge
            is the same.

    Returns:
        The run, with its new verdicts.

    Raises:
        InputError: The folder is not a run of `measure`, or the grader cannot handle its tasks.

    Example:
        thinkclock.grade("runs/pilot", "math")
    """
    check_types(grade, locals())
    rubric_text = text_or_file(rubric, "`rubric`")
    stored, warnings = run_to_end(regrade(Path(run), grader, judge_base_url, rubric_text))
    return RunResult(stored, warnings)
