"""The request log, written by a background thread so that it never blocks a request."""

import atexit
import logging
import math
import os
import queue
import threading
from collections.abc import Iterable
from pathlib import Path

import msgspec

from thinkclock.core.errors import InputError
from thinkclock.core.notices import Notice
from thinkclock.core.records import LoggedRequest, LoggedSpeed
from thinkclock.govern.latency import LONGEST_SCENARIO, LatencySample
from thinkclock.models.protocol import ModelError
from thinkclock.proxy.backends import without_quotes
from thinkclock.proxy.wires.base import HttpOutcome

_KEY_NAMES = ("_API_KEY", "_AUTH_TOKEN")
"""The suffixes of the environment variables that hold API keys."""
_CALLERS_TEXT = ("id", "scenario", "upstream_error", "request", "reply")
"""The log fields that can hold a caller's text, and so have keys redacted."""
_SHORTEST_KEY = 8
"""A shorter key is a placeholder such as "none", and redacting it would mangle other text."""

_MOST_WAITING_BYTES = 64 * 1024**2
_GATHER_S = 0.05
"""Lines are batched for this long, so that the writer seldom competes with the event loop."""
_LONGEST_CLOSE_S = 3.0
_OWNER_ONLY = 0o600

_log = logging.getLogger("thinkclock")


class LogWriter:
    """Writes a line for each request, with every known API key redacted.

    Args:
        path: The file.
        keys: Keys that must not reach it, beside those in the environment.
        with_bodies: Whether the lines hold prompts and replies.

    Attributes:
        file: Where the lines go.
    """

    def __init__(self, path: Path, keys: Iterable[str | None], *, with_bodies: bool) -> None:
        self.file = LogFile(path)
        self._with_bodies = with_bodies
        from_environment = [key for name, key in os.environ.items() if name.endswith(_KEY_NAMES)]
        stripped = [key.strip() for key in (*keys, *from_environment) if key]
        self._keys = [key for key in stripped if len(key) >= _SHORTEST_KEY]

    def add(self, outcome: HttpOutcome) -> None:
        """Queue the log line of a finished request."""
        line = _line_of(outcome, with_bodies=self._with_bodies)
        for name in _CALLERS_TEXT:
            setattr(line, name, self._without_keys(getattr(line, name)))
        self.file.add(msgspec.json.encode(line))

    def _without_keys(self, value: object) -> object:
        """JSON with every known API key redacted, since one may be pasted into a prompt."""
        if isinstance(value, dict):
            return {name: self._without_keys(each) for name, each in value.items()}
        if isinstance(value, list):
            return [self._without_keys(each) for each in value]
        if isinstance(value, str):
            for key in self._keys:
                value = value.replace(key, "[key]")
        return value


def _line_of(outcome: HttpOutcome, *, with_bodies: bool) -> LoggedRequest:
    slo = outcome.slo
    line = LoggedRequest(
        id=outcome.id,
        time=outcome.time.isoformat(timespec="milliseconds"),
        trace_id=outcome.traceparent and outcome.traceparent.split("-")[1],
        api=outcome.api,
        model=outcome.model,
        scenario=slo.scenario and slo.scenario[:LONGEST_SCENARIO],
        deadline_s=slo.deadline_s if slo.deadline_s < math.inf else None,
        calls_left=slo.calls_left,
        ceiling=None if outcome.ceiling is None else outcome.ceiling.value,
        budget=None if outcome.budget is None else outcome.budget.value,
        ending=None if outcome.budget is None else outcome.budget.ending_name,
        queued_s=outcome.since_arrival(outcome.admitted_s),
        first_token_s=outcome.since_arrival(outcome.first_token_s),
        first_answer_s=outcome.since_arrival(outcome.first_answer_s),
        seconds=outcome.since_arrival(outcome.ended_s) or 0.0,
        speed=_speed_of(outcome.sample),
        outcome=outcome.label,
        missed_by=outcome.missed_by,
        promise_broken_by=outcome.promise_broken_by,
    )
    reply = outcome.reply
    if reply is not None:
        line.status = 200
        line.budget = reply.budget
        line.stopped_by = reply.stopped_by
        line.prompt_tokens = reply.prompt_tokens
        line.cached_tokens = reply.usage.cached_tokens
        line.thinking_tokens = reply.thinking_tokens
        line.output_tokens = reply.output_tokens
        line.usage_estimated = reply.usage_estimated
    if outcome.refusal is not None:
        line.status = outcome.refusal.status
        line.error = outcome.refusal.code
    if isinstance(outcome.error, ModelError):
        line.upstream_error = str(outcome.error) if with_bodies else without_quotes(outcome.error)

    request = outcome.request
    if with_bodies and request.messages:
        # Other fields are left out: a client may have put a key in one.
        line.request = {"messages": request.messages, **request.answer_fields}
    if with_bodies and reply is not None:
        line.reply = {"content": reply.answer, "reasoning_content": reply.thinking}
        if reply.tool_calls:
            line.reply["tool_calls"] = reply.fields["tool_calls"]
    return line


def _speed_of(sample: LatencySample | None) -> LoggedSpeed | None:
    if sample is None or sample.first_token_s is None or sample.token_s is None:
        return None
    return LoggedSpeed(
        first_token_s=round(sample.first_token_s, 6),
        token_s=round(sample.token_s, 6),
        streams=round(sample.streams, 2),
    )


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
        # An app that mounts the proxy may never close it.
        atexit.register(self.close)

    @property
    def lost_lines(self) -> int:
        """How many lines were dropped, because a write failed or the queue was full."""
        return self._lines_refused + self._lines_failed

    def add(self, line: bytes) -> None:
        """Queue a line without blocking, or drop it if the queue is full."""
        if self._bytes_given - self._bytes_handled > _MOST_WAITING_BYTES:
            self._lines_refused += 1
            return
        self._bytes_given += len(line)
        self._lines.put(line)

    def close(self) -> None:
        """Write what is waiting, unless the disk has stalled."""
        atexit.unregister(self.close)
        self._closing.set()
        self._thread.join(_LONGEST_CLOSE_S)

    def _run(self) -> None:
        """The writer thread: write the queued lines in batches, until the file is closed."""
        is_last_round = False
        while not is_last_round:
            is_last_round = self._closing.wait(_GATHER_S)
            lines = [self._lines.get() for _ in range(self._lines.qsize())]
            if lines:
                self._write(lines)
                self._bytes_handled += sum(map(len, lines))

    def _write(self, lines: list[bytes]) -> None:
        """Append a batch. A failure is counted, and logged only when failures begin and end."""
        # A write that failed may have left half a line, which must not spoil the next.
        opening = b"\n" if self._is_failing else b""
        try:
            self._append(opening + b"\n".join(lines) + b"\n")
        except OSError as error:
            self._lines_failed += len(lines)
            if not self._is_failing:
                _log.error(Notice("log_failing", file=self._path, error=error.strerror))
            self._is_failing = True
            return
        if self._is_failing:
            _log.warning(Notice("log_recovered", lost_lines=self.lost_lines))
        self._is_failing = False

    def _append(self, content: bytes) -> None:
        def private(path: str, flags: int) -> int:
            return os.open(path, flags, _OWNER_ONLY)

        with open(self._path, "ab", opener=private) as file:
            file.write(content)
