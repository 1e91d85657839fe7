"""A stored trial or episode with all its text, as `show` gives it."""

from dataclasses import asdict, dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from thinkclock.core.chat import Json
from thinkclock.core.records import EpisodeRecord, TrialKey, TrialRecord, Verdict
from thinkclock.core.tasks import Task
from thinkclock.formats.runs.folder import PICTURES, Run

TRIAL_OUTCOMES = ("right", "wrong", "no-answer", "ungraded", "error")
EPISODE_OUTCOMES = ("pass", "fail", "timeout", "error")


def outcome_of(record: TrialRecord | EpisodeRecord) -> str:
    """One word for how a trial or an episode went."""
    if isinstance(record, EpisodeRecord):
        return record.outcome
    verdict = record.verdict
    if record.error or (verdict is not None and verdict.grader_error):
        return "error"
    if verdict is None or verdict.ungraded is not None:
        return "ungraded"
    if verdict.correct:
        return "right"
    return "wrong" if verdict.answered else "no-answer"


@dataclass(frozen=True)
class TrialView:
    """A trial that holds all of its thinking and its verdict, beside its task."""

    trial: TrialRecord
    task: Task | None

    def to_dict(self) -> Json:
        """One flat object, with the verdict's fields and the task's beside the trial's own."""
        row: Json = msgspec.to_builtins(self.trial)
        del row["from_trace"], row["verdict"]
        row["tool_calls"] = list(row["tool_calls"])
        row["answer_probabilities"] = list(row["answer_probabilities"])
        row |= msgspec.structs.asdict(self.trial.verdict or Verdict(correct=None))
        del row["fingerprint"]
        row["outcome"] = outcome_of(self.trial)
        if self.task is not None:
            row["prompt"] = self.task.request.prompt
            row["messages"] = list(self.task.request.messages)
            row |= self.task.request.answer_fields
            row["expected"] = self.task.answer
            row["expected_tool_calls"] = [asdict(call) for call in self.task.tool_calls]
        return row


@dataclass(frozen=True)
class EpisodeView:
    """An episode with its turns, and the folder that holds the pictures which they name."""

    episode: EpisodeRecord
    pictures: Path

    def to_dict(self) -> Json:
        """Its fields. To a reader of the JSON, an episode is a kind of trial."""
        row: Json = msgspec.to_builtins(self.episode)
        for turn in row["turns"]:
            turn["pictures"] = list(turn["pictures"])
        return row | {"type": "trial"}


def views_of(run: Run, keys: list[TrialKey]) -> list[TrialView | EpisodeView]:
    """Some of a run's trials or episodes, read from its log in full."""
    if run.is_played:
        return [EpisodeView(run.load(run.episodes[key]), run.path / PICTURES) for key in keys]
    return [*trial_views(run, keys)]


def trial_views(run: Run, keys: list[TrialKey]) -> list[TrialView]:
    """The trials with these keys, with all their text, from a run that `measure` made."""
    tasks = {task.key: task for task in run.tasks()}
    views = []
    for key in keys:
        entry = run.trials[key]
        trial = run.load(entry)
        whole = replace(trial, thinking=run.thinking_of(trial), verdict=entry.facts.verdict)
        views.append(TrialView(whole, tasks.get(trial.task_key)))
    return views
