"""A run folder, as it is read: its settings, its tasks, and the state that its log gives."""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

import msgspec
from msgspec.structs import replace

from thinkclock.core.errors import InputError
from thinkclock.core.records import (
    AttemptKey,
    CheckRecord,
    EpisodeRecord,
    GradeRecord,
    JudgementRecord,
    ProbeRecord,
    Record,
    RoundsRecord,
    RunConfig,
    TraceRecord,
    TrialKey,
    TrialRecord,
    probe_key,
)
from thinkclock.core.tasks import GraderSettings, Task
from thinkclock.formats.files import read_versioned
from thinkclock.formats.runs.packing import (
    DAMAGE,
    decode_log_line,
    decode_task_line,
    task_of,
    whole_lines,
)

FORMAT = "thinkclock.run"
VERSION = 2

CONFIG = "config.json"
TASKS = "tasks.jsonl"
LOG = "log.jsonl"
PICTURES = "pictures"

Stored = TypeVar("Stored", TraceRecord, TrialRecord, EpisodeRecord)


@dataclass(slots=True)
class Entry(Generic[Stored]):
    """A record's place in the log, and its facts.

    Attributes:
        facts: The record with its text left empty: no thinking, answer, chunks or turns. The
            text of a large run would not fit in memory, so `Run.load` reads it when asked.
        offset: The byte at which its line starts.
    """

    facts: Stored
    offset: int


@dataclass
class Run:
    """What a run holds. A later record of a trial replaces the earlier one.

    Attributes:
        path: Its folder.
        config: The settings that it was made with.
        grader: The grader that its verdicts come from; None for episodes.
        grading_rules: The edition of the built-in graders that they come from.
        trials: Its trials, if `measure` made it.
        probes: Its probes, which are stored and graded as trials are.
        episodes: Its episodes, if `play` made it.
        traces: Each attempt's traces, oldest first. A higher budget may need a longer one.
        judgements: All that its judges have said, by the digest of what they were asked.
        check: The result of the latest check of the server.
        rounds: The latest state of measuring in rounds.
    """

    path: Path
    config: RunConfig
    grader: GraderSettings | None = None
    grading_rules: int = 1
    trials: dict[TrialKey, Entry[TrialRecord]] = field(default_factory=dict)
    probes: dict[TrialKey, Entry[TrialRecord]] = field(default_factory=dict)
    episodes: dict[TrialKey, Entry[EpisodeRecord]] = field(default_factory=dict)
    traces: dict[AttemptKey, list[Entry[TraceRecord]]] = field(default_factory=dict)
    judgements: dict[str, JudgementRecord] = field(default_factory=dict)
    check: CheckRecord | None = None
    rounds: RoundsRecord | None = None

    def __post_init__(self) -> None:
        config = self.config
        if config.grader is not None:
            self.grader = GraderSettings(config.grader, config.judge_base_url, config.rubric)

    @property
    def is_played(self) -> bool:
        """Whether it holds episodes, and not trials."""
        return self.config.world is not None

    @property
    def has_results(self) -> bool:
        """Whether it holds anything that a model was paid for."""
        return bool(self.trials or self.episodes or self.traces)

    @property
    def replies(self) -> Mapping[TrialKey, Entry[TrialRecord]]:
        """All that a grader judges: the trials and the probes."""
        return ChainMap(self.probes, self.trials)

    def lacks_probes(self, attempt: AttemptKey) -> bool:
        """Whether an attempt has a trace that has not been probed up to its end, without error."""
        if attempt not in self.traces:
            return False
        trace = self.traces[attempt][-1].facts
        if not trace.tokens:
            return False
        last = self.probes.get(probe_key(attempt, trace.tokens))
        return last is None or last.facts.error is not None or not is_cut_from(last.facts, trace)

    def lacks(self, key: TrialKey, retry_errors: bool) -> bool:
        """Whether a trial or an episode has yet to be run."""
        entry = self.trials.get(key) or self.probes.get(key) or self.episodes.get(key)
        if entry is None:
            return True
        return retry_errors and entry.facts.error is not None

    def index(self, record: Record, offset: int) -> None:
        """Take in the log's next record, which starts at that byte."""
        if isinstance(record, TrialRecord):
            facts = replace(record, thinking="", answer="", answer_probabilities=(), tool_calls=())
            entries = self.probes if isinstance(record, ProbeRecord) else self.trials
            entries[record.key] = Entry(facts, offset)
        elif isinstance(record, EpisodeRecord):
            self.episodes[record.key] = Entry(replace(record, turns=[]), offset)
        elif isinstance(record, TraceRecord):
            entry = Entry(replace(record, text="", chunks=b"", sequel=None), offset)
            self.traces.setdefault(record.attempt_key, []).append(entry)
        elif isinstance(record, GradeRecord):
            self._index_verdicts(record)
        elif isinstance(record, JudgementRecord):
            self.judgements[record.digest] = record
        elif isinstance(record, CheckRecord):
            self.check = record
        else:
            self.rounds = record

    def _index_verdicts(self, record: GradeRecord) -> None:
        """Attach a grade record's verdicts to their trials, and make its grader the run's."""
        self.grader = GraderSettings(record.grader, record.judge_base_url, record.rubric)
        self.grading_rules = record.rules
        replies = self.replies
        for key, verdict in record.verdicts:
            # A trial is missing if its line was damaged, and the user has removed it.
            if key in replies:
                replies[key].facts.verdict = verdict

    def load(self, entry: Entry[Stored]) -> Stored:
        """An entry's record with its text, as its line has it."""
        with (self.path / LOG).open("rb") as log:
            log.seek(entry.offset)
            record = decode_log_line(log.readline())
        if not isinstance(record, type(entry.facts)):
            raise InputError(f"{self.path / LOG} was changed while it was being read; try again.")
        return record

    def thinking_of(self, trial: TrialRecord) -> str:
        """All the thinking of a trial that has been loaded, with the part that it shares."""
        prefix = trial.from_trace
        if prefix is None:
            return trial.thinking
        for entry in self.traces.get(trial.attempt_key, ()):
            if entry.facts.started_at == prefix.started_at:
                return self.load(entry).text[: prefix.characters] + trial.thinking
        return f"[{prefix.characters:,} characters of a trace that was removed]{trial.thinking}"

    def tasks(self) -> list[Task]:
        """The tasks that it was given."""
        path = self.path / TASKS
        if not path.is_file():
            raise InputError(f"{path} is missing; restore it from a copy.")
        tasks = []
        with path.open("rb") as lines:
            for number, line in enumerate(lines, start=1):
                try:
                    tasks.append(task_of(decode_task_line(line)))
                except DAMAGE as error:
                    raise InputError(
                        f"{path}, line {number} is damaged ({error}); restore it from a copy."
                    ) from None
        return tasks


def is_cut_from(trial: TrialRecord, trace: TraceRecord) -> bool:
    """Whether a trial or a probe replayed this trace, and not an earlier one of its attempt."""
    return trial.from_trace is not None and trial.from_trace.started_at == trace.started_at


def is_run(path: Path) -> bool:
    """Whether a folder has the files of a run."""
    return (path / CONFIG).is_file() and (path / LOG).is_file()


def began_as_version1(path: Path) -> bool:
    """Whether a folder holds a run that was begun in format version 1, migrated since or not."""
    # Only version 1 stored a digest of its tasks, and migration keeps every key.
    return is_run(path) and "tasks" in read_versioned(path / CONFIG, FORMAT, VERSION)


def read_run(path: Path) -> Run:
    """Read a run, one line of its log at a time. Nothing is written."""
    if not is_run(path):
        raise InputError(
            f"{path} is not a run, with a {CONFIG} and a {LOG}; name a folder that measure or "
            "play wrote."
        )
    config = _read_config(path / CONFIG)
    run = Run(path, config)
    offset = 0
    for number, line in enumerate(whole_lines(path / LOG), start=1):
        try:
            record = decode_log_line(line)
        except DAMAGE:
            raise InputError(
                f"{path / LOG}, line {number} is damaged; remove that line, and the same command "
                "will measure it again."
            ) from None
        run.index(record, offset)
        offset += len(line)
    return run


def _read_config(path: Path) -> RunConfig:
    try:
        return msgspec.convert(read_versioned(path, FORMAT, VERSION), RunConfig)
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is damaged ({error}); restore it from a copy.") from None
