"""A governor from a model's address and a policy's file."""

import logging
from numbers import Integral
from pathlib import Path

from thinkclock.core.errors import InputError, check_range
from thinkclock.core.policy import Policy
from thinkclock.formats.policies import read_policy
from thinkclock.govern.governor import AsyncGovernor
from thinkclock.models.protocol import Control
from thinkclock.models.providers import ModelSpec

_MOST_AT_ONCE = 1000

_log = logging.getLogger("thinkclock")


def open_governor(
    spec: ModelSpec,
    policy_path: Path,
    control: Control | None,
    fallback: bool,
    *,
    slots: int | None,
    max_in_flight: int | None,
) -> AsyncGovernor:
    """Read the policy and open the model. See `AsyncGovernor` for the other arguments."""
    for name, count in (("`slots`", slots), ("`max_in_flight`", max_in_flight)):
        if count is not None and not isinstance(count, Integral):
            raise InputError(f"{name} is {count!r}; give a whole number, such as 4.")
        check_range(name, count, 1, _MOST_AT_ONCE)
    policy = policy_for(spec, policy_path)
    return AsyncGovernor(
        spec.open(), policy, control, fallback, slots=slots, max_in_flight=max_in_flight
    )


def policy_for(spec: ModelSpec, path: Path) -> Policy:
    """The policy in a file, with a warning if it was fitted to another model."""
    policy = read_policy(path)
    # The provider may differ: a policy measured on one server can be served from another.
    if policy.model and not policy.model.endswith(spec.name):
        _log.warning("The policy was fitted to %r, not %r.", policy.model, spec.model)
    if (policy.model or "").startswith("local:") and not spec.embedded:
        _log.warning(
            "The policy was measured on the embedded engine, which opens the thinking for the "
            "model. A server does not, and there the model may leave its thinking empty; measure "
            "on this server to be sure."
        )
    return policy
