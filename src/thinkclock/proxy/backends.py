"""The models behind the proxy: each one's governor, rollout, upstream's health and files."""

import asyncio
import hashlib
import json
import logging
import math
import os
import random
import re
import shlex
import time
from collections import deque
from collections.abc import Awaitable, Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import msgspec

from thinkclock.core.chat import Json, Request
from thinkclock.core.errors import InputError, listed, quoted
from thinkclock.core.notices import Notice
from thinkclock.core.policy import Unprobed
from thinkclock.core.records import INVALID, Arm
from thinkclock.core.time import parse_duration
from thinkclock.formats.serve_config import ServedModel, read_config
from thinkclock.formats.state import StateFile
from thinkclock.govern.governor import AsyncGovernor
from thinkclock.govern.outcome import Status
from thinkclock.govern.promise import Cause
from thinkclock.govern.settings import (
    check_settings,
    open_governor,
    policy_for,
    spec_of,
    with_models_found,
)
from thinkclock.govern.shadow import PassiveGovernor, Shadow, UsageEstimator
from thinkclock.models.chat_stream import HasServer
from thinkclock.models.protocol import Control, ModelError, OutOfFiles
from thinkclock.models.providers import ModelSpec
from thinkclock.proxy.relay import Relay
from thinkclock.proxy.wires.base import HttpOutcome, Refusal, Wire, Writer
from thinkclock.proxy.wires.native import read_native

OK = "ok"
DEGRADED = "degraded"
FAILING = "failing"
STATUSES = (OK, DEGRADED, FAILING)
"""From best to worst."""

_HIDDEN_SCENARIO = "(hidden)"
_SESSION_DIGITS = 13
"""The hexadecimal digits of a session's hash: as many as a float holds."""
_RECENT_REQUESTS = 20
_IN_A_ROW = 3
_QUIET_S = 10.0
"""However many requests fail, no more than one warning is given in this time."""


_EVERY_S = 0.5
"""How often a policy or a config is polled."""
_RETRY_S = 60.0
"""A file that was refused is tried again this often: the disk or the server may be at fault."""

_log = logging.getLogger("thinkclock")


class UpstreamHealth:
    """Follows how the requests to the model of this name end, and warns of failures."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._failed: deque[bool] = deque(maxlen=_RECENT_REQUESTS)
        self._failures = 0
        self._last_error: str | None = None
        self._warned_at_s: float | None = None

    @property
    def status(self) -> str:
        """`failing` if the last few requests all failed; `degraded` if any recent one did."""
        latest = list(self._failed)[-_IN_A_ROW:]
        if len(latest) == _IN_A_ROW and all(latest):
            return FAILING
        return DEGRADED if any(self._failed) else OK

    def note(self, outcome: HttpOutcome) -> None:
        """Record a finished request. An invalid one says nothing about the upstream's health."""
        if outcome.admitted_s is None or outcome.label == INVALID:
            return
        if outcome.reply is not None:
            if self.status == FAILING:
                _log.info("%s: the upstream server answers again.", self._name)
            self._failed.append(False)
        elif isinstance(outcome.error, OutOfFiles):
            self._warn(Notice("out_of_files"))
        elif isinstance(outcome.error, ModelError):
            self._note_failure(without_quotes(outcome.error))
        elif outcome.missed_by is Cause.CPU:
            return
        elif outcome.status is Status.MISSED and outcome.first_token_s is None:
            self._note_failure("The server sent nothing before the deadline.")

    def _note_failure(self, cause: str) -> None:
        """Count a failure, and warn. `cause` is public, so it must not quote a prompt."""
        self._failed.append(True)
        self._failures += 1
        self._last_error = cause
        self._warn(
            Notice("upstream_failure", model=self._name, failures=self._failures, cause=cause)
        )

    def _warn(self, notice: Notice) -> None:
        now_s = time.monotonic()
        if self._warned_at_s is None or now_s - self._warned_at_s >= _QUIET_S:
            self._warned_at_s = now_s
            _log.warning(notice)

    def record(self) -> Json:
        """Its part of /health."""
        return {"upstream_failures": self._failures, "upstream_error": self._last_error}


def without_quotes(error: ModelError) -> str:
    """An upstream error's message without the server's own text, which may quote a prompt."""
    if not error.quotes_server:
        return str(error)
    what = "an error amid its reply" if error.status is None else f"status {error.status}"
    code = f" ({error.code})" if error.code else ""
    return f"The server gave {what}{code}."


class FileWatch:
    """Takes up a file again when it changes. It polls, to work on any mount and swapped symlinks.

    Make it before the file is first read, so that no change can fall between the two.

    Attributes:
        path: The file.
        is_broken: Whether the file, as it stands, was refused.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._seen = self._fingerprint()
        self._loaded_at = time.time()
        self._reloads = 0
        self.is_broken = False
        self._retry_at_s = 0.0

    async def run(self, reload: Callable[[], Awaitable[bool]]) -> None:
        """Call `reload` after each change, until cancelled. It returns whether it took the file."""
        while True:
            await asyncio.sleep(_EVERY_S)
            # In a thread, since a network's disk may stall.
            fingerprint = await asyncio.to_thread(self._fingerprint)
            is_retry_due = self.is_broken and time.monotonic() >= self._retry_at_s
            if fingerprint == self._seen and not is_retry_due:
                continue
            self._seen = fingerprint
            self.is_broken = not await reload()
            self._retry_at_s = time.monotonic() + _RETRY_S
            if not self.is_broken:
                self._reloads += 1
                self._loaded_at = time.time()

    def record(self) -> Json:
        """Its part of /health."""
        return {
            "loaded_at": round(self._loaded_at, 3),
            "reloads": self._reloads,
            "file_is_broken": self.is_broken,
        }

    def _fingerprint(self) -> tuple[int, ...] | None:
        """The file's inode, size and times, to detect a change; None if it cannot be read."""
        try:
            facts = self.path.stat()
        except OSError:
            return None
        return facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns


class Rollout(NamedTuple):
    """How much of a model's traffic is governed.

    Attributes:
        shadow: Whether none is, and each request gets a forecast instead.
        share: Otherwise the share that is. The rest is the control.
    """

    shadow: bool = False
    share: float = 1.0

    def arm_of(self, session: str | None) -> Arm:
        """A request's arm. A session's is the same on every replica, and as `share` grows."""
        if self.shadow:
            return Arm.SHADOW
        draw = random.random() if session is None else int(session, 16) / 16 ** len(session)
        return Arm.GOVERNED if draw < self.share else Arm.CONTROL


def session_of(body: Json, headers: Mapping[str, str]) -> str | None:
    """A hash of who sent a request, by any API's field for that, or else its X-Session."""
    metadata = body.get("metadata")
    user_id = metadata.get("user_id") if isinstance(metadata, dict) else None
    names = [body.get("user"), body.get("safety_identifier"), user_id, headers.get("x-session")]
    name = next((str(each) for each in names if each not in (None, "")), None)
    return name and hashlib.sha256(f"thinkclock {name}".encode()).hexdigest()[:_SESSION_DIGITS]


class ConfigWatch:
    """Takes up changes to `shadow` and `share` in a config file. Any other needs a restart.

    Args:
        path: The file.
        defaults: The settings of a table that does not give its own.
    """

    def __init__(self, path: Path, defaults: ServedModel) -> None:
        self.file = FileWatch(path)
        self._defaults = defaults
        self.models = read_config(path, defaults)

    async def reload(self, backends: Sequence["Backend"]) -> bool:
        """Give each model its table's rollout, unless the file is refused."""
        try:
            models = await asyncio.to_thread(read_config, self.file.path, self._defaults)
            for each in models:
                with _naming_the_table(each):
                    check_settings(each)
        except (InputError, OSError) as error:
            _log.error(Notice("config_not_reloaded", error=str(error)))
            return False
        rollouts = {each.name: Rollout(each.shadow, each.share) for each in models}
        for backend in backends:
            rollout = rollouts.get(backend.name, backend.rollout)
            if rollout != backend.rollout:
                backend.rollout = rollout
                _log.info("%s now has shadow = %s, and share = %g.", backend.name, *rollout)
        if _apart_from_rollout(models) != _apart_from_rollout(self.models):
            _log.warning(Notice("config_needs_restart", file=self.file.path))
        return True


def _apart_from_rollout(models: Sequence[ServedModel]) -> list[ServedModel]:
    return [replace(each, shadow=False, share=1.0) for each in models]


@dataclass
class Backend:
    """One model behind the proxy.

    Attributes:
        name: What replies, the log and the metrics call it.
        governor: What holds its requests to their deadlines.
        deadline_s: The deadline of a request that names none.
        takes_any_name: Whether it is the only model, so that a request's `model` is ignored.
        watch: What notices changes to its policy, if that is in a file.
        spec: How its model is reached.
        rollout: How much of its traffic is governed.
        starts_on_demand: Whether its server is left alone until a request names it.
    """

    name: str
    governor: AsyncGovernor
    deadline_s: float = math.inf
    takes_any_name: bool = True
    watch: FileWatch | None = None
    spec: ModelSpec | None = None
    rollout: Rollout = field(default_factory=Rollout)
    starts_on_demand: bool = False

    def __post_init__(self) -> None:
        self.health = UpstreamHealth(self.name)
        self.shadow = Shadow(self.governor)
        model = self.governor.model
        self.relay = Relay(model) if isinstance(model, HasServer) else None
        self._estimator = UsageEstimator(is_hosted=model.capabilities.is_hosted)

    @property
    def native_api(self) -> str | None:
        """The API in which its model is called, if that is Messages or Responses."""
        return getattr(self.governor.model, "native_api", None)

    def read(self, wire: Wire, body: Json, headers: Mapping[str, str]) -> tuple[Request, Writer]:
        """A caller's body as a request to this model, and what writes its reply."""
        fields = {name: value for name, value in body.items() if name not in ("model", "stream")}
        if self.native_api == wire.name:
            return read_native(wire, fields, headers, self.name)
        return wire.read(fields, self.name)

    def note(self, outcome: HttpOutcome) -> None:
        """Learn from a request that has ended, and add what is modelled of an ungoverned one."""
        self.health.note(outcome)
        if self.rollout != Rollout():
            self._estimator.learn(outcome)
        if outcome.arm is Arm.GOVERNED:
            return
        if outcome.step is None:  # it was relayed, so no governor has seen it
            self.governor.staleness.saw_identity(outcome.calls.identity)
            outcome.estimated = self._estimator.estimate(outcome)
        if outcome.arm is Arm.SHADOW and outcome.refusal is None:
            outcome.shadow = self.shadow.forecast(outcome)

    @cached_property
    def passive_governor(self) -> PassiveGovernor:
        """What serves a request that is not governed, and that cannot be relayed."""
        return PassiveGovernor(self.governor)

    async def reload_policy(self) -> bool:
        """Load the policy's file again. If it is refused, the old policy stays."""
        assert self.watch is not None and self.spec is not None  # noqa: PT018
        try:
            policy = await asyncio.to_thread(policy_for, self.spec, self.watch.path)
            await self.governor.adopt(policy)
        except Exception as error:  # whatever it is, the watch must go on
            _log.error(Notice("policy_not_reloaded", model=self.name, error=str(error)))
            return False
        _log.info("%s has taken up the changed policy in %s.", self.name, self.watch.path)
        return True

    @property
    def status(self) -> str:
        """`ok`, `degraded` or `failing`."""
        governor = self.governor
        if governor.failure is not None:
            # Under shadow, no request depends on forcing.
            return DEGRADED if self.rollout.shadow else FAILING
        is_policy_broken = self.watch is not None and self.watch.is_broken
        is_amiss = is_policy_broken or governor.promise.broken_by or governor.staleness.cause
        if self.health.status == OK and is_amiss:
            return DEGRADED
        return self.health.status

    def record(self, named: Container[str] | None) -> Json:
        """Its part of /health. Only the scenarios in `named` are shown by name; with None, all."""
        governor = self.governor
        estimates = governor.estimates()
        tuning = self._tuning_record()
        for each in (*estimates["scenarios"], *(tuning["segments"] if tuning else ())):
            if named is not None and each["scenario"] is not None and each["scenario"] not in named:
                each["scenario"] = _HIDDEN_SCENARIO
        return {
            "status": self.status,
            **self.health.record(),
            **self.rollout._asdict(),
            "stale": governor.staleness.cause,
            "upstream_model": governor.staleness.latest.model,
            "fingerprint": governor.staleness.latest.fingerprint,
            "policy_hash": governor.policy_hash,
            "miss_rate": governor.miss_rate,
            "promise": governor.promise.record(),
            "lag_s": governor.lag.lag_s,
            "thinking_share": governor.lag.thinking_share,
            "drifted": governor.drifted,
            "checking": governor.is_checking,
            "refused": governor.outcomes[Status.REFUSED],
            "running": governor.queue.running,
            "waiting": governor.queue.waiting,
            "policy": None if self.watch is None else self.watch.record(),
            "estimates": estimates,
            "tuning": tuning,
        }

    def _tuning_record(self) -> Json | None:
        """Where self-tuning stands, over all and in each segment; None if it is off."""
        tuning = self.governor.tuning
        if tuning is None:
            return None
        segments = [
            segment._asdict() | msgspec.to_builtins(status)
            for segment, status in tuning.statuses().items()
        ]
        for each in segments:
            del each["audit"]  # that is said of a request
        can_force = self.governor.control is Control.CUT
        is_learning = not segments or any(each["learning"] for each in segments)
        return {
            "max_changed": tuning.max_changed,
            "learning": can_force and is_learning,
            "unprobed": None if can_force else Unprobed.NO_FORCING,
            "audits": sum(each["audits"] for each in segments),
            "tokens_saved": sum(each["tokens_saved"] for each in segments),
            "segments": segments,
        }


def find_models(served: Sequence[ServedModel]) -> list[ServedModel]:
    """The settings of each model, once any server that stands in for a name has been asked."""
    found = []
    for each in served:
        with _naming_the_table(each):
            found += with_models_found(each, only_one=each.name is not None)
    return found


def open_backend(
    served: ServedModel, state: StateFile | None = None, proxy_key: str | None = None
) -> Backend:
    """A model behind the proxy. The arguments are those of `open_governor`."""
    with _naming_the_table(served):
        spec = spec_of(served)
        deadline_s = parse_duration(served.deadline, "`deadline`") if served.deadline else math.inf
        watch = None
        if isinstance(served.policy, str | os.PathLike):
            watch = FileWatch(Path(served.policy))
        governor = open_governor(served, state, proxy_key)
        return Backend(
            name=governor.model.name if served.name is None else served.name,
            governor=governor,
            deadline_s=deadline_s,
            takes_any_name=served.name is None,
            watch=watch,
            spec=spec,
            rollout=Rollout(served.shadow, served.share),
            starts_on_demand=served.is_one_of_many,
        )


def welcome(backend: Backend, url: str, *, needs_key: bool) -> Notice:
    """What a proxy says as it starts: its promises, and a request to try on one of its models."""
    governor = backend.governor
    body = {"model": backend.name, "messages": [{"role": "user", "content": "What is 17 * 23?"}]}
    command = f"curl {shlex.quote(url)}/chat/completions -H 'X-Deadline: 20s'"
    if needs_key:
        command += ' -H "Authorization: Bearer $THINKCLOCK_API_KEY"'
    command += f" \\\n    -H 'Content-Type: application/json' -d {shlex.quote(json.dumps(body))}"
    if backend.rollout.shadow:
        return Notice("welcome_to_shadow", command=command)
    return Notice(
        "welcome",
        on_time=governor.promise.on_time,
        max_changed=governor.tuning and governor.tuning.max_changed,
        command=command,
    )


def backend_for(name: str | None, backends: Sequence[Backend]) -> Backend:
    """The model that a request has named."""
    for backend in backends:
        if backend.takes_any_name or backend.name == name:
            return backend
    problem = "The request names no model" if name is None else f"There is no model {quoted(name)}"
    names = listed(backend.name for backend in backends)
    raise Refusal(404, "model_not_found", f"{problem}; use one of {names}.")


@contextmanager
def _naming_the_table(served: ServedModel) -> Iterator[None]:
    """Reword an InputError in the block to name the config's table and key, not an argument."""
    try:
        yield
    except InputError as error:
        if served.place is None:
            raise
        message = re.sub(r"`(\w+)`", r'"\1"', str(error))
        message = re.sub(r"`(\w+)=([^`]*)`", r"\1 = \2", message)
        if message.startswith(str(served.policy)):
            message = f'"policy": {message}'
        raise InputError(f"{served.place}: {message}") from None
