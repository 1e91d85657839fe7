"""The models behind the proxy, and which of them a request goes to."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from thinkclock.core.errors import InputError, listed, quoted
from thinkclock.core.requests import Json
from thinkclock.core.served import ServedModel
from thinkclock.core.units import parse_duration
from thinkclock.govern.governor import AsyncGovernor, Outcome
from thinkclock.govern.opening import open_governor
from thinkclock.models.controls import parse_control
from thinkclock.models.providers import ModelSpec
from thinkclock.proxy.policy_watch import PolicyWatch
from thinkclock.proxy.refusals import Refusal
from thinkclock.proxy.upstream_health import DEGRADED, FAILING, OK, UpstreamHealth


@dataclass
class Backend:
    """One model behind the proxy.

    Attributes:
        name: What replies, the log and the metrics call it.
        governor: What holds its requests to their deadlines.
        deadline_s: The deadline of a request that names none.
        takes_any_name: Whether it is the only model, so that a request's `model` is ignored.
        watch: What takes up changes to its policy, if that is in a file.
        key: Its server's key, if the user named a variable for it.
    """

    name: str
    governor: AsyncGovernor
    deadline_s: float = math.inf
    takes_any_name: bool = True
    watch: PolicyWatch | None = None
    key: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        self.health = UpstreamHealth(self.name)

    @property
    def status(self) -> str:
        """`ok`, `degraded` or `failing`."""
        if self.governor.obstacle is not None:
            return FAILING
        if self.health.status == OK and self.watch is not None and self.watch.is_broken:
            return DEGRADED
        return self.health.status

    def record(self) -> Json:
        """Its part of /health."""
        governor = self.governor
        return {
            "status": self.status,
            **self.health.record(),
            "miss_rate": governor.miss_rate,
            "drifted": governor.drifted,
            "checking": governor.is_checking,
            "refused": governor.outcomes[Outcome.REFUSED],
            "running": governor.line.running,
            "waiting": governor.line.waiting,
            "policy": None if self.watch is None else self.watch.record(),
            "estimates": governor.estimates(),
        }


def open_backend(served: ServedModel) -> Backend:
    """Check a model's settings, read its policy and open it. No call is made yet."""
    with _naming_the_table(served):
        spec = ModelSpec(
            served.model, served.base_url, served.budget_field, served.precision, served.api_key_env
        )
        deadline_s = parse_duration(served.deadline, "`deadline`") if served.deadline else math.inf
        watch = PolicyWatch(served.policy, spec)
        governor = open_governor(
            spec,
            served.policy,
            parse_control(served.control),
            served.fallback,
            slots=served.slots,
            max_in_flight=served.max_in_flight,
        )
        return Backend(
            name=governor.model.name if served.name is None else served.name,
            governor=governor,
            deadline_s=deadline_s,
            takes_any_name=served.name is None,
            watch=watch,
            key=spec.key,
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
    """Have an error in the block name a config's table and key, where it would name a setting."""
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
