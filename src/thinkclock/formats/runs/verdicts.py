"""What a run's verdicts say of its grading: what that rests on, and whether it looks broken."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

from thinkclock.core.errors import counted, listed
from thinkclock.core.notices import Notice
from thinkclock.core.records import TrialKey, Verdict
from thinkclock.core.tasks import AGREE, JUDGE_PREFIX
from thinkclock.formats.runs.folder import Run

_NEARLY_ALL_WRONG = 0.1
"""If even the best budget passes at most this share, the grader may be at fault."""
_MANY_WITHOUT_ANSWER = 1 / 3
_EXAMPLES = 3


@dataclass(frozen=True)
class Suspicion:
    """A reason to think that a run's grading is broken.

    Attributes:
        warning: What was seen, and what to do.
        examples: A few trials that show it, each of another task.
    """

    warning: Notice
    examples: list[TrialKey]


class Verdicts:
    """The verdicts that a run has so far.

    Attributes:
        given: Those that say right or wrong, by their trials.
        awaited: For each reply that has no verdict yet, why not; None if no grader has seen it.
    """

    def __init__(self, run: Run) -> None:
        self._path = run.path
        self._lacks_references = False
        self.given: dict[TrialKey, Verdict] = {}
        self.awaited: dict[TrialKey, str | None] = {}
        for key, entry in run.trials.items():
            verdict = entry.facts.verdict
            if entry.facts.error is not None:
                continue
            if verdict is None or verdict.ungraded is not None:
                self.awaited[key] = None if verdict is None else verdict.ungraded
                if verdict is not None and verdict.by == AGREE:
                    self._lacks_references = True
            elif verdict.correct is not None:
                self.given[key] = verdict

    @property
    def self_agreement(self) -> float | None:
        """How often two attempts under the largest budget agree; None if none were compared."""
        compared = [key for key, verdict in self.given.items() if verdict.by == AGREE]
        if not compared:
            return None
        largest = max(key.whole_budget for key in compared)
        return self._pass_rate([key for key in compared if key.whole_budget == largest])

    def notes(self) -> Iterator[str]:
        """Sentences on any verdicts that do not rest on a gold answer alone."""
        judged = [each.by for each in self.given.values() if _is_judges(each)]
        if judged:
            judges = listed(sorted({str(name).removeprefix(JUDGE_PREFIX) for name in judged}))
            yield f"{counted(len(judged), 'verdict')} model-labelled, by {judges}."
        self_agreement = self.self_agreement
        if self_agreement is None:
            return
        tasks = self._task_count(list(self.given))
        compared = self._task_count([key for key, v in self.given.items() if v.by == AGREE])
        scope = "" if compared == tasks else f" for {compared:,} of {counted(tasks, 'task')}"
        yield (
            f"Rates are agreement{scope}: a reply passes if it matches that of another attempt "
            f"with the most thinking. That reference agrees with itself {self_agreement:.1%} of "
            "the time, and may be wrong."
        )

    def warnings(self) -> Iterator[Notice]:
        """A warning if some replies are ambiguous, and one if some have no verdict yet."""
        ambiguous = [each.extracted for each in self.given.values() if each.ambiguous]
        if ambiguous:
            yield Notice("ambiguous_replies", trials=len(ambiguous), example=ambiguous[0])
        if not self.awaited:
            return
        cause = next((cause for cause in self.awaited.values() if cause is not None), None)
        if self._lacks_references:
            yield Notice("no_reference", trials=len(self.awaited), cause=cause)
        else:
            yield Notice("ungraded", trials=len(self.awaited), cause=cause, run=self._path)

    def suspicion(self, least_tasks: int = 2) -> Suspicion | None:
        """Why the grading looks broken, if it does. None until `least_tasks` tasks are graded."""
        keys = list(self.given)
        if self._task_count(keys) < least_tasks:
            return None
        unfound = [key for key, v in self.given.items() if not (v.answered and v.found)]
        keys_by_budget = defaultdict(list)
        for key in keys:
            keys_by_budget[key.budget, key.ending].append(key)
        best_rate = max(self._pass_rate(each) for each in keys_by_budget.values())

        if best_rate <= _NEARLY_ALL_WRONG:
            warning = Notice("grading_suspect", run=self._path, pass_rate=best_rate)
            telling = [key for key in keys if not self.given[key].correct]
        elif len(unfound) >= _MANY_WITHOUT_ANSWER * len(keys):
            warning = Notice(
                "grading_suspect", run=self._path, unanswered=len(unfound), replies=len(keys)
            )
            telling = unfound
        else:
            return None
        return Suspicion(warning, self._examples(telling))

    def _examples(self, keys: list[TrialKey]) -> list[TrialKey]:
        """A trial for each of the first tasks, under its largest budget: the model at its best."""
        by_task = defaultdict(list)
        for key in keys:
            by_task[key.scenario, key.task].append(key)
        first_tasks = list(by_task.values())[:_EXAMPLES]
        return [max(each, key=lambda key: key.whole_budget) for each in first_tasks]

    def _pass_rate(self, keys: list[TrialKey]) -> float:
        return fmean(bool(self.given[key].correct) for key in keys)

    @staticmethod
    def _task_count(keys: list[TrialKey]) -> int:
        return len({(key.scenario, key.task) for key in keys})


def _is_judges(verdict: Verdict) -> bool:
    """Whether an LLM judge gave the verdict. An empty reply fails without a call to the judge."""
    return bool(verdict.answered and verdict.by and verdict.by.startswith(JUDGE_PREFIX))
