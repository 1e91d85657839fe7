"""The stage that gives stored trials their verdicts. It runs while no call is being timed."""

from collections import defaultdict
from collections.abc import Awaitable, Iterator
from contextlib import aclosing
from pathlib import Path

from msgspec.structs import replace

from thinkclock.core.concurrency import for_each
from thinkclock.core.errors import InputError
from thinkclock.core.notices import Notice
from thinkclock.core.records import GRADING_RULES, GradeRecord, TrialKey, TrialRecord, Verdict
from thinkclock.core.tasks import AGREE, FinalAnswer, Grade, Task, TaskKey, UngradedError
from thinkclock.formats.runs.folder import Run
from thinkclock.run.log import Log, reopen
from thinkclock.run.measure.task_graders import TaskGraders, given_grader, settings_to_regrade
from thinkclock.tasks.graders import is_own_grader
from thinkclock.tasks.graders.built_in import grade_agreement
from thinkclock.tasks.graders.own import GraderFunction

GRADERS_AT_ONCE = 8
_LONGEST_EXTRACT = 300
"""A run's verdicts are all held in memory, so they keep only the start of a long answer."""


class _References:
    """The trials of a run that can stand in for a gold reply.

    A reference comes from another attempt, because the trials of one attempt share their
    thinking, and so would agree by construction.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._replied: defaultdict[TaskKey, list[TrialKey]] = defaultdict(list)
        for key, entry in run.trials.items():
            if entry.facts.error is None:
                self._replied[entry.facts.task_key].append(key)

    def for_trial(self, trial: TrialRecord) -> Iterator[TrialRecord]:
        """The other attempts under the largest budget, starting from the next and wrapping round.

        So each attempt is the reference of just one other, and no one reply decides a task.
        """
        keys = self._replied[trial.task_key]
        largest = max(key.whole_budget for key in keys)
        at_largest = [key for key in keys if key.whole_budget == largest]
        at_largest.sort(key=lambda key: key.attempt)
        later = [key for key in at_largest if key.attempt > trial.attempt]
        earlier = [key for key in at_largest if key.attempt < trial.attempt]
        for key in later + earlier:
            yield self._run.load(self._run.trials[key])


class Grading:
    """Grades the trials in a run's log, each with its task's grader.

    A grader that fails never makes a trial wrong. The reply is kept, to be graded again.

    Attributes:
        warnings: What it has done that the user should know of.
    """

    def __init__(self, graders: TaskGraders) -> None:
        self.graders = graders
        self.warnings: list[Notice] = []
        self._tasks = {task.key: task for task in graders.tasks}
        self._fingerprints = {task.key: graders.fingerprint_for(task) for task in graders.tasks}
        self._tried: set[TrialKey] = set()

    async def grade_new(self, log: Log) -> None:
        """Grade the trials that await a verdict. If it is interrupted, it keeps what it has."""
        keys = self._awaiting(log.run)
        if keys and self._has_outdated_verdicts(log.run):
            self.warnings.append(Notice("regraded_by_new_rules"))
            await self.grade_all(log)
            return
        if await self._regrade_changed(log, has_new_trials=bool(keys)):
            keys = self._awaiting(log.run)
        self._tried.update(keys)
        verdicts: dict[TrialKey, Verdict] = {}
        try:
            await self._grade(log, keys, verdicts)
        finally:
            if verdicts:
                self._store(log, keys, verdicts)

    async def grade_all(self, log: Log) -> None:
        """Grade every trial again, and make this the run's grader."""
        await self._regrade(log, [trial.key for trial in _replied(log.run)])

    async def _regrade_changed(self, log: Log, *, has_new_trials: bool) -> bool:
        """Grade again each trial whose grader, one of the user's own, has changed since.

        Older releases stored no fingerprint. Their verdicts stand until new ones would join them.
        Returns whether it graded any.
        """
        run = log.run
        is_replaced = run.grader is not None and run.grader.name != self.graders.settings.name
        changed = []
        unknown = []
        for trial in _replied(run):
            verdict = trial.verdict
            fingerprint = self._fingerprints[trial.task_key]
            if verdict is None or fingerprint in (None, verdict.fingerprint):
                continue
            if verdict.fingerprint is not None or is_replaced:
                changed.append(trial.key)
            elif has_new_trials:
                unknown.append(trial.key)
        if changed:
            self.warnings.append(Notice("regraded_by_new_grader", trials=len(changed)))
        if not changed and not unknown:
            return False
        self._tried.update(changed + unknown)
        await self._regrade(log, changed + unknown)
        return True

    async def _regrade(self, log: Log, keys: list[TrialKey]) -> None:
        verdicts: dict[TrialKey, Verdict] = {}
        await self._grade(log, keys, verdicts)
        # All in one record, so that a run is never half graded by one grader and half by another.
        self._store(log, keys, verdicts)

    def _has_outdated_verdicts(self, run: Run) -> bool:
        """Whether the run has verdicts from a built-in grader under other GRADING_RULES."""
        if run.grading_rules == GRADING_RULES or is_own_grader(self.graders.settings.name):
            return False
        return any(entry.facts.verdict is not None for entry in run.trials.values())

    def _awaiting(self, run: Run) -> list[TrialKey]:
        """The trials that are new, may have a new reference, or were left ungraded earlier."""
        replied = _replied(run)
        new = [trial for trial in replied if trial.verdict is None]
        with_new_trials = {trial.task_key for trial in new}
        again = []
        for trial in replied:
            if trial.verdict is None:
                continue
            may_have_new_reference = trial.verdict.by == AGREE and trial.task_key in with_new_trials
            was_left = trial.verdict.ungraded is not None and trial.key not in self._tried
            if may_have_new_reference or was_left:
                again.append(trial)
        # The new ones come last: while any of them is left, the others will be graded again.
        return [trial.key for trial in again + new]

    async def _grade(
        self, log: Log, keys: list[TrialKey], verdicts: dict[TrialKey, Verdict]
    ) -> None:
        """Grade several trials at once, and put each verdict into `verdicts` as it comes."""
        references = _References(log.run)

        async def grade_one(key: TrialKey) -> None:
            trial = log.run.load(log.run.replies[key])
            verdict = await self._verdict(trial, references, log)
            verdicts[key] = replace(verdict, fingerprint=self._fingerprints[trial.task_key])

        await for_each(keys, grade_one, GRADERS_AT_ONCE)

    def _store(self, log: Log, keys: list[TrialKey], verdicts: dict[TrialKey, Verdict]) -> None:
        settings = self.graders.settings
        record = GradeRecord(
            grader=settings.name,
            rules=GRADING_RULES,
            judge_base_url=settings.judge_base_url,
            rubric=settings.rubric,
            verdicts=[(key, verdicts[key]) for key in keys if key in verdicts],
        )
        log.append(record)

    async def _verdict(self, trial: TrialRecord, references: _References, log: Log) -> Verdict:
        """Grade one trial. If its grader fails, the verdict is neither right nor wrong."""
        task = self._tasks[trial.task_key]
        name = self.graders.name_for(task)
        by = None if name in self.graders.functions else name
        answer = _final_answer(trial)
        # With no reference, even an empty answer is left ungraded, or the curve would be biased.
        if answer.is_empty and (name != AGREE or _reference(trial, references) is not None):
            return Verdict(correct=False, answered=False, by=by)

        grading: Awaitable[Grade]
        if name == AGREE:
            grading = _by_agreement(trial, task, references)
        elif name in self.graders.judges:
            grading = self.graders.judges[name].grade(answer, task, log)
        else:
            grading = self.graders.functions[name](answer, task)
        try:
            grade = await grading
        except UngradedError as error:
            return Verdict(correct=None, answered=True, by=by, ungraded=str(error))
        except Exception as error:  # it may be the user's own code
            problem = f"the grader failed: {error!r}"
            return Verdict(correct=None, answered=True, by=by, grader_error=problem)
        return Verdict(
            correct=grade.correct,
            answered=True,
            by=by,
            extracted=None if grade.extracted is None else grade.extracted[:_LONGEST_EXTRACT],
            found=grade.found,
            reason=grade.reason,
            ambiguous=grade.ambiguous,
        )


def _replied(run: Run) -> list[TrialRecord]:
    """The trials and probes that have a reply to grade. One whose call failed has none."""
    return [entry.facts for entry in run.replies.values() if entry.facts.error is None]


async def regrade(
    path: Path, grader: str | GraderFunction | None, judge_base_url: str | None, rubric: str | None
) -> tuple[Run, list[Notice]]:
    """Grade all of a stored run again. Returns it, and any warnings."""
    name, own = given_grader(grader)
    with reopen(path) as log:
        run = log.run
        if run.grader is None:
            raise InputError(f"{path} holds episodes, which their world has scored; play it again.")
        tasks = run.tasks()
        settings = settings_to_regrade(run.grader, tasks, name, judge_base_url, rubric)
        async with aclosing(TaskGraders(settings, tasks, own)) as graders:
            await graders.check()
            if graders.any_by_agreement:
                require_other_attempts(len({key.attempt for key in run.trials}))
            await Grading(graders).grade_all(log)

    warnings = graders.warnings
    if name is not None and any(task.grader not in (None, name) for task in graders.tasks):
        warnings.append(Notice("task_graders_kept", graders=graders.description))
    return run, warnings


def require_other_attempts(attempts: int) -> None:
    """Refuse to grade by agreement where a reply has no other to agree with."""
    if attempts < 2:
        raise InputError(
            "Grading by agreement compares each attempt with another; measure with `attempts=2` "
            "or more, or use a judge as `grader`."
        )


async def _by_agreement(trial: TrialRecord, task: Task, references: _References) -> Grade:
    """Grade a trial against another attempt's answer under the largest budget."""
    reference = _reference(trial, references)
    if reference is None:
        raise UngradedError("no other attempt has an answer under the largest budget")
    grade = await grade_agreement(_final_answer(trial), _final_answer(reference), task)
    reason = f"compared with attempt {reference.attempt} at budget {reference.budget}"
    return Grade(grade.correct, grade.extracted, grade.found, reason, grade.ambiguous)


def _reference(trial: TrialRecord, references: _References) -> TrialRecord | None:
    """The first of a trial's candidates that has an answer."""
    candidates = references.for_trial(trial)
    return next((each for each in candidates if not _final_answer(each).is_empty), None)


def _final_answer(trial: TrialRecord) -> FinalAnswer:
    calls = tuple(call.as_call() for call in trial.tool_calls)
    return FinalAnswer(trial.answer, calls, is_cut_off=trial.finish == "length")
