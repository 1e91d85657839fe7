"""The one writer of a run folder."""

import json
import mmap
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from io import FileIO
from pathlib import Path

import filelock

import thinkclock
from thinkclock.core.errors import InputError, quoted
from thinkclock.core.tasks import Task
from thinkclock.formats.files import write_file
from thinkclock.formats.runs import (
    CONFIG,
    FORMAT,
    LOG,
    TASKS,
    VERSION,
    Record,
    Run,
    is_run,
    read_run,
)

_LOCK = "lock"
_MAY_CHANGE = ("base_url", "grader", "task_source", "world")


class Log:
    """A record is one line, handed to the system at once: a killed process loses none."""

    def __init__(self, run: Run, file: FileIO) -> None:
        self.run, self._file = run, file

    def append(self, record: Record) -> None:
        line = memoryview(f"{json.dumps(record)}\n".encode())
        try:
            while line:
                line = line[self._file.write(line) :]
        except OSError as error:
            self._file.close()  # nothing may follow half a line
            raise InputError(
                f"Cannot write {self.run.path / LOG}: {error.strerror}. What was stored is safe; "
                "make room, and run the same command to go on."
            ) from None
        self.run.apply(record)


@contextmanager
def open_log(path: Path, config: Record | None = None, tasks: Sequence[Task] = ()) -> Iterator[Log]:
    """Start or resume the run that `config` describes; without one, open what is there."""
    if config is None:
        read_run(path)
    elif path.is_dir() and not (path / _LOCK).exists() and not is_run(path) and any(path.iterdir()):
        raise InputError(f"--out: {path} holds other files; name a new or empty folder.")
    path.mkdir(parents=True, exist_ok=True)
    try:
        with filelock.FileLock(path / _LOCK, timeout=0), (path / LOG).open("a+b", 0) as file:
            if config is not None:
                _start(path, config, tasks)
            if file.seek(0, os.SEEK_END):
                with mmap.mmap(file.fileno(), 0) as content:
                    whole = content.rfind(b"\n") + 1
                file.truncate(whole)
            yield Log(read_run(path), file)
    except filelock.Timeout:
        raise InputError(
            f"Another process is writing {path}; wait for it, or choose another --out."
        ) from None


def resumed(path: Path, config: Record) -> Run | None:
    """The run that `config` would add to, if it has any results. A different one is refused."""
    if not is_run(path) or not ((run := read_run(path)).trials or run.traces):
        return None
    if ("world" in config) != ("world" in run.config):
        raise InputError(f"{path} was made by another command; choose another --out.")
    for name, value in json.loads(json.dumps(config)).items():
        if name not in _MAY_CHANGE and (stored := run.config.get(name)) != value:
            what = "a different task set" if name == "tasks" else f"a different {name}"
            values = "" if name == "tasks" else f" ({quoted(stored)}, not {quoted(value)})"
            raise InputError(f"{path} was made with {what}{values}; choose another --out.")
    return run


def _start(path: Path, config: Record, tasks: Sequence[Task]) -> None:
    if not resumed(path, config):
        header = {"format": FORMAT, "version": VERSION, "thinkclock": thinkclock.__version__}
        (path / LOG).write_bytes(b"")
        write_file(path / TASKS, "".join(f"{json.dumps(asdict(task))}\n" for task in tasks))
        write_file(path / CONFIG, json.dumps(header | {"created": time.time()} | config, indent=2))
