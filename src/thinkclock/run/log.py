"""The one writer of a run folder. Its log only ever grows."""

import json
import mmap
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import FileIO
from pathlib import Path

import filelock
import msgspec

import thinkclock
from thinkclock.core.chat import Json
from thinkclock.core.errors import InputError
from thinkclock.core.records import PictureRecord, Record, RunConfig
from thinkclock.core.tasks import Task
from thinkclock.formats.files import read_versioned, write_file
from thinkclock.formats.runs.folder import (
    CONFIG,
    FORMAT,
    LOG,
    PICTURES,
    TASKS,
    VERSION,
    Run,
    is_run,
    read_run,
)
from thinkclock.formats.runs.packing import encode_line, task_record
from thinkclock.run.resuming import earlier_run, needs_new_task_file

_LOCK = "lock"


class Log:
    """Appends to a run's log, and keeps `run` up to date with it."""

    def __init__(self, run: Run, file: FileIO) -> None:
        self.run = run
        self._file = file
        _drop_torn_line(file)

    def append(self, record: Record | PictureRecord) -> None:
        """Store a record. It is handed to the system at once, so a killed process loses none."""
        if isinstance(record, PictureRecord):
            self._add_picture(record)
            return
        offset = self._file.seek(0, os.SEEK_END)
        unwritten = memoryview(encode_line(record))
        try:
            while unwritten:
                written = self._file.write(unwritten)
                unwritten = unwritten[written:]
        except OSError as error:
            self._file.close()  # nothing may follow half a line
            raise InputError(
                f"Cannot write {self.run.path / LOG}: {error.strerror}. What was stored is safe; "
                "make room, and run the same command to go on."
            ) from None
        self.run.index(record, offset)

    def _add_picture(self, picture: PictureRecord) -> None:
        """Store a picture beside the log, unless it is there already."""
        path = self.run.path / PICTURES / picture.name
        if not path.exists():
            write_file(path, picture.png)


@contextmanager
def start_or_resume(path: Path, config: RunConfig, tasks: Sequence[Task]) -> Iterator[Log]:
    """The log of a new run with these settings and tasks, or of the one that they carry on."""
    _refuse_foreign_folder(path)
    path.mkdir(parents=True, exist_ok=True)
    with _locked_log(path) as file:
        run = earlier_run(path, config, tasks)
        if run is None:
            _write_tasks(path, tasks)
            _write_config(path, {"created": time.time()} | msgspec.to_builtins(config))
            run = Run(path, config)
        else:
            _migrate(path)
            if needs_new_task_file(run, tasks):
                _write_tasks(path, tasks)
        yield Log(run, file)


@contextmanager
def reopen(path: Path) -> Iterator[Log]:
    """The log of a run that exists, whatever its settings."""
    if not is_run(path):
        read_run(path)  # raises, and says what a run is
    with _locked_log(path) as file:
        run = read_run(path)
        _migrate(path)
        yield Log(run, file)


def _refuse_foreign_folder(path: Path) -> None:
    """Refuse a folder that holds files but no run, so that nobody's files are overwritten."""
    was_ours = is_run(path) or (path / _LOCK).exists()
    if path.is_dir() and not was_ours and any(path.iterdir()):
        raise InputError(f"`out`: {path} holds other files; name a new or empty folder.")


@contextmanager
def _locked_log(path: Path) -> Iterator[FileIO]:
    """A run's log, open for appending, with every other writer locked out."""
    try:
        with filelock.FileLock(path / _LOCK, timeout=0), (path / LOG).open("a+b", 0) as file:
            yield file
    except filelock.Timeout:
        raise InputError(
            f"Another process is writing {path}; wait for it, or choose another `out`."
        ) from None


def _drop_torn_line(file: FileIO) -> None:
    """Truncate a partial last line, left by a kill or a full disk, before appending."""
    size = file.seek(0, os.SEEK_END)
    if size == 0:
        return
    with mmap.mmap(file.fileno(), 0) as content:
        whole_lines_end = content.rfind(b"\n") + 1
    if whole_lines_end < size:
        file.truncate(whole_lines_end)


def _migrate(path: Path) -> None:
    """Mark a run as being of today's format, before any line in that format is added to it.

    Older lines are read as they are, so this one atomic write is the whole migration. An older
    release then asks to be upgraded, and does not misread the new lines.
    """
    stored = read_versioned(path / CONFIG, FORMAT, VERSION)
    if stored["version"] < VERSION:
        _write_config(path, stored)


def _write_config(path: Path, fields: Json) -> None:
    header = {"format": FORMAT, "version": VERSION, "thinkclock": thinkclock.__version__}
    body = {name: value for name, value in fields.items() if name not in header}
    write_file(path / CONFIG, json.dumps(header | body, indent=2))


def _write_tasks(path: Path, tasks: Sequence[Task]) -> None:
    write_file(path / TASKS, b"".join(encode_line(task_record(task)) for task in tasks))
