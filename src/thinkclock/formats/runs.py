"""The run folder, as it is read: its configuration, its tasks, and the state that its log gives."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from thinkclock.core.errors import InputError
from thinkclock.core.tasks import Task
from thinkclock.formats.files import json_values, read_text, read_versioned

FORMAT, VERSION = "thinkclock.run", 1
CONFIG, TASKS, LOG = "config.json", "tasks.jsonl", "log.jsonl"

Record: TypeAlias = dict[str, Any]
Key: TypeAlias = tuple[Any, ...]


def attempt_key(record: Record) -> Key:
    return record["scenario"], record["task"], record["attempt"]


def trial_key(record: Record) -> Key:
    return *attempt_key(record), record["budget"], record.get("played_clock")


@dataclass
class Run:
    """A later record of a trial or a trace replaces the earlier one."""

    path: Path
    config: Record
    trials: dict[Key, Record] = field(default_factory=dict)
    traces: dict[Key, Record] = field(default_factory=dict)
    latest: dict[str, Record] = field(default_factory=dict)
    """The last record of every other type."""

    def apply(self, record: Record) -> None:
        if record["type"] == "trial":
            self.trials[trial_key(record)] = record
        elif record["type"] == "trace":
            self.traces[attempt_key(record)] = record
        else:
            self.latest[record["type"]] = record
            for key, verdict in record.get("verdicts", ()):
                self.trials[tuple(key)] |= verdict

    @property
    def grader(self) -> str:
        return str(self.latest.get("grade", self.config)["grader"])

    def lacks(self, key: Key, retry_errors: bool) -> bool:
        return key not in self.trials or bool(retry_errors and self.trials[key]["error"])

    def tasks(self) -> list[Task]:
        values = json_values(read_text(self.path / TASKS), self.path / TASKS)
        return [Task(**task | {"context": tuple(task["context"])}) for _, task in values]


def is_run(path: Path) -> bool:
    return (path / CONFIG).is_file() and (path / LOG).is_file()


def read_run(path: Path) -> Run:
    if not is_run(path):
        raise InputError(f"{path} is not a run; name a folder that measure or play wrote.")
    run = Run(path, read_versioned(path / CONFIG, FORMAT, VERSION))
    for number, line in enumerate(_whole_lines(path / LOG), start=1):
        try:
            run.apply(json.loads(line))
        except (ValueError, LookupError, TypeError, RecursionError):
            raise InputError(
                f"{path / LOG}, line {number} is damaged; remove that line, and the same command "
                "will measure it again."
            ) from None
    return run


def _whole_lines(path: Path) -> Iterator[bytes]:
    """A last line with no end was cut short, or is still being written."""
    with path.open("rb") as lines:
        yield from (line for line in lines if line.endswith(b"\n"))
