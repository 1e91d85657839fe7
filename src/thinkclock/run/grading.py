"""Verdicts on stored answers."""

from collections.abc import Sequence

from thinkclock.core.errors import InputError, quoted
from thinkclock.core.tasks import Task
from thinkclock.formats.runs import Record
from thinkclock.run.log import Log
from thinkclock.tasks.graders import load_grader


class Grading:
    """A grader that fails on a reply leaves it ungraded: the reply is kept, to be graded again."""

    def __init__(self, name: str, tasks: Sequence[Task]) -> None:
        self.name, self.grader = name, load_grader(name)
        self._tasks = {(task.scenario, task.id): task for task in tasks}
        for task in tasks if name in ("number", "regex") else tasks[:1]:
            try:
                self.grader(task.answer, task)
            except Exception as error:
                raise InputError(
                    f"--grader {name} fails on the answer of task {quoted(task.id)}: {error}; "
                    "mend it, or choose another grader."
                ) from None

    def verdict(self, trial: Record) -> Record:
        if trial["error"]:
            return {"correct": None}
        answered = bool(trial["answer"].strip())
        try:
            task = self._tasks[trial["scenario"], trial["task"]]
            correct, problem = answered and self.grader(trial["answer"], task), None
        except Exception as error:
            correct, problem = None, f"the grader failed: {error!r}"
        return {"correct": correct, "answered": answered, "grader_error": problem}

    def regrade(self, log: Log) -> None:
        """All verdicts go in one record, so that a run is never half regraded."""
        verdicts = [(key, self.verdict(trial)) for key, trial in log.run.trials.items()]
        log.append({"type": "grade", "grader": self.name, "verdicts": verdicts})
