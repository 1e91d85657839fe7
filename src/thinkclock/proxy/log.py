"""The request log, which is written behind the requests so that it never holds one up."""

import logging
import os
import queue
import threading
from pathlib import Path

from thinkclock.core.errors import InputError

_MOST_WAITING_BYTES = 64 * 1024**2
_GATHER_S = 0.05
"""Lines are gathered for this long, so that the thread seldom takes the event loop's time."""
_LONGEST_CLOSE_S = 3.0
_OWNER_ONLY = 0o600

_log = logging.getLogger("thinkclock")


class LogFile:
    """Appends lines from a thread of its own. Those that cannot be written are counted and lost.

    The file is opened anew for each write, so it may be moved, emptied or deleted at any time.

    Raises:
        InputError: The file cannot be opened at the start.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            if not path.is_fifo():  # opening one waits for its reader
                self._append(b"")
        except OSError as error:
            raise InputError(
                f"`log`: cannot write {path}: {error.strerror}; choose another place."
            ) from None
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._closing = threading.Event()
        self._is_failing = False
        # Each count is changed by one thread alone, so none needs a lock.
        self._bytes_given = 0
        self._bytes_handled = 0
        self._lines_refused = 0
        self._lines_failed = 0
        self._thread = threading.Thread(target=self._run, name="request log", daemon=True)
        self._thread.start()

    @property
    def lost_lines(self) -> int:
        """How many lines found the disk full, or too many others waiting for it."""
        return self._lines_refused + self._lines_failed

    def add(self, line: bytes) -> None:
        """Have a line written soon. This returns at once."""
        if self._bytes_given - self._bytes_handled > _MOST_WAITING_BYTES:
            self._lines_refused += 1
            return
        self._bytes_given += len(line)
        self._lines.put(line)

    def close(self) -> None:
        """Write what is waiting, unless the disk has stalled."""
        self._closing.set()
        self._thread.join(_LONGEST_CLOSE_S)

    def _run(self) -> None:
        is_last_round = False
        while not is_last_round:
            is_last_round = self._closing.wait(_GATHER_S)
            lines = [self._lines.get() for _ in range(self._lines.qsize())]
            if lines:
                self._write(lines)
                self._bytes_handled += sum(map(len, lines))

    def _write(self, lines: list[bytes]) -> None:
        # A write that failed may have left half a line, which must not spoil the next.
        opening = b"\n" if self._is_failing else b""
        try:
            self._append(opening + b"\n".join(lines) + b"\n")
        except OSError as error:
            self._lines_failed += len(lines)
            if not self._is_failing:
                _log.error("The request log is losing lines: %s: %s.", self._path, error.strerror)
            self._is_failing = True
            return
        if self._is_failing:
            _log.warning("The request log is written again; %d lines are lost.", self.lost_lines)
        self._is_failing = False

    def _append(self, content: bytes) -> None:
        def private(path: str, flags: int) -> int:
            return os.open(path, flags, _OWNER_ONLY)

        with open(self._path, "ab", opener=private) as file:
            file.write(content)
