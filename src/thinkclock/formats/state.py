"""The state file: what audits have shown, so that it outlives the process.

It holds counts and the names of scenarios, and no prompt or answer. The records here are also
what `govern.tuner` counts in, so saving is only encoding.
"""

import asyncio
import logging
import os
from itertools import count
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from thinkclock.core.chat import Form
from thinkclock.core.errors import InputError
from thinkclock.core.notices import Notice
from thinkclock.core.policy import Unprobed
from thinkclock.formats.files import read_versioned, write_file

FORMAT = "thinkclock.state"
VERSION = 1

_SAVE_AFTER_S = 0.5
"""Changes are gathered for this long, which is therefore the most that a kill can lose."""
_MOST_BYTES = 16 * 1024**2
"""Far more than the most scenarios of many models take."""

_Count = Annotated[int, Meta(ge=0, le=2**53)]
_Sum = Annotated[int, Meta(ge=-(2**53), le=2**53)]
_Share = Annotated[float, Meta(ge=0, le=1)]

_log = logging.getLogger("thinkclock")


class Tally(Struct, kw_only=True):
    """What stopping at one threshold would have done to the audits.

    Attributes:
        threshold: The confidence above which a probe stops the thinking.
        audits: The audits that it was tried on.
        stops: Those that it would have stopped early.
        changed: Those whose answers that would have changed.
        bound: The lowest upper bound on the share changed that they have given, at 95% confidence.
        skipped_tokens: The tokens that those stops would have saved, before probes.
        probe_tokens: The tokens of the probes that it would have taken.
    """

    threshold: _Share
    audits: _Count = 0
    stops: _Count = 0
    changed: _Count = 0
    bound: _Share = 1.0
    skipped_tokens: _Sum = 0
    probe_tokens: _Count = 0

    def __post_init__(self) -> None:
        if not self.changed <= self.stops <= self.audits:
            raise ValueError("its counts contradict each other")


class SegmentState(Struct, kw_only=True):
    """What is known of the requests of one scenario that ask for one kind of answer.

    Attributes:
        scenario: The scenario.
        form: The kind of answer: `prose`, `schema` or `tools`.
        tallies: One for each threshold, strictest first.
        last_request: The number of its latest request, among all those of its model.
        requests: The requests since the tallies were begun.
        fruitless_audits: The audits that made probes since a threshold was last in force.
        suspicion: The evidence that too many answers have lately changed, as a CUSUM.
        unprobed: Why no probes are made, if none are.
        retry_in: How many more requests go unprobed then.
        tokens_saved: The estimate of all tokens saved so far, net of probes and audits.
    """

    scenario: str | None
    form: Form
    tallies: list[Tally] = msgspec.field(default_factory=list)
    last_request: _Count = 0
    requests: _Count = 0
    fruitless_audits: _Count = 0
    suspicion: Annotated[float, Meta(ge=0, le=100)] = 0.0
    unprobed: Unprobed | None = None
    retry_in: _Count = 0
    tokens_saved: _Sum = 0


class ModelState(Struct, kw_only=True):
    """What is known of one model.

    Attributes:
        setup: Its name, and the hash of its policy. The audits hold only under the same.
        models: What the server has lately called it, as `model` in its replies.
        fingerprints: The same for `system_fingerprint`.
        requests: How many it has served.
        waste: What probes have lately lost where they were on trial, in requests' worth of tokens.
        segments: One for each scenario and kind of answer.
    """

    setup: str = ""
    models: list[str] = msgspec.field(default_factory=list)
    fingerprints: list[str] = msgspec.field(default_factory=list)
    requests: _Count = 0
    waste: Annotated[float, Meta(ge=0, le=2**53)] = 0.0
    segments: list[SegmentState] = msgspec.field(default_factory=list)


class StoredState(Struct, kw_only=True):
    """A state file.

    Attributes:
        format: Always `thinkclock.state`.
        version: The version of that format.
        models: Each model, under the name that requests call it by; an only model under "".
    """

    format: str = FORMAT
    version: int = VERSION
    models: dict[str, ModelState] = msgspec.field(default_factory=dict)


class StateFile:
    """Reads a state file, and writes it again after each change. No fault of it stops a request.

    Args:
        path: The file, which need not exist yet. With None, the state is kept in memory alone.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self._path = None if path is None else Path(os.path.realpath(path))
        self._stored = StoredState()
        self._saving: asyncio.Task[None] | None = None
        self._has_changed = False
        self._is_failing = False
        if self._path is not None:
            self._open(self._path)

    def of_model(self, name: str | None) -> ModelState:
        """A model's state, to be changed in place."""
        return self._stored.models.setdefault(name or "", ModelState())

    def save_soon(self) -> None:
        """Say that the state has changed."""
        self._has_changed = True
        if self._path is not None and (self._saving is None or self._saving.done()):
            self._saving = asyncio.create_task(self._save(self._path))

    async def flush(self) -> None:
        """Wait until every change has been written."""
        if self._saving is not None:
            await self._saving

    def _open(self, path: Path) -> None:
        """Read the file if there is one, and write it, so that a bad place is known at once."""
        try:
            if path.exists() and not path.is_file():
                raise OSError("it is not a file")
            if path.exists():
                self._read_or_set_aside(path)
        except OSError as error:
            # Saving would destroy what could be neither read nor moved.
            self._path = None
            _log.warning(Notice("state_unusable", file=path, error=error.strerror or str(error)))
            return
        self._write(path, msgspec.json.encode(self._stored))

    def _read_or_set_aside(self, path: Path) -> None:
        try:
            if path.stat().st_size > _MOST_BYTES:
                raise InputError("it is too large")
            self._stored = msgspec.convert(read_versioned(path, FORMAT, VERSION), StoredState)
        except (InputError, msgspec.ValidationError) as error:
            names = (path.with_name(f"{path.name}.broken-{number}") for number in count(1))
            aside = path.rename(next(name for name in names if not name.exists()))
            cause = str(error).removeprefix(str(path)).partition(";")[0].strip(", ")
            _log.warning(Notice("state_set_aside", file=path, aside=aside, cause=cause))

    async def _save(self, path: Path) -> None:
        while self._has_changed:
            await asyncio.sleep(_SAVE_AFTER_S)
            self._has_changed = False
            # In a thread, since a network's disk may stall.
            await asyncio.to_thread(self._write, path, msgspec.json.encode(self._stored))

    def _write(self, path: Path, content: bytes) -> None:
        """Replace the file. A failure is logged only when failures begin."""
        try:
            write_file(path, content, private=True)
        except InputError as error:
            if not self._is_failing:
                _log.warning(Notice("state_not_saved", error=str(error)))
            self._is_failing = True
        else:
            self._is_failing = False
