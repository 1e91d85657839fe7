"""From a user's settings to a governor: checking them, and opening the model and the policy."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral, Real
from pathlib import Path

from thinkclock.core import defaults
from thinkclock.core.errors import (
    InputError,
    check_kind,
    check_on_time,
    check_range,
    check_switch,
    listed,
    needs_extra,
)
from thinkclock.core.notices import Notice
from thinkclock.core.policy import Policy
from thinkclock.core.probes import check_stop_rule
from thinkclock.formats.policies import PolicyLike, policy_of
from thinkclock.formats.serve_config import ServedModel
from thinkclock.formats.state import StateFile
from thinkclock.govern.governor import AsyncGovernor
from thinkclock.models.keys import redactor
from thinkclock.models.protocol import parse_control
from thinkclock.models.providers import ModelSpec

_MOST_IN_FLIGHT = 1000
"""More streams than this are beyond one process, and call for replicas."""
_MOST_FOUND = 64
"""A server that lists more models is a gateway, of whose models a team uses few."""
_MAX_CHANGED = (0.001, 0.5)
"""A stricter promise would take over 25,000 audits to learn, and a looser one promises nothing."""
_LEAST_AUDIT = 0.001
"""With no audits, nothing would show that the promise had ceased to hold."""

_log = logging.getLogger("thinkclock")


def with_models_found(served: ServedModel, *, only_one: bool) -> list[ServedModel]:
    """The settings as they are, if they name a model; or else for each that their server has.

    Args:
        served: The settings, with a `model` or a `base_url`.
        only_one: Whether to refuse a server that has several.
    """
    if served.model is not None:
        return [served]
    if served.base_url is None:
        raise InputError(
            'Give the address of a model server, as `base_url="http://127.0.0.1:8000"`; or to run '
            'a Hugging Face model with no server, `model="local:NAME"`.'
        )
    with needs_extra("openai"):
        from thinkclock.models.discovery import discover
    server = discover(served.base_url, served.api_key_env)
    names = server.models
    # A policy was measured on one model.
    if len(names) > (1 if only_one or served.policy is not None else _MOST_FOUND):
        raise InputError(
            f"The server at {server.base_url} has several models, {listed(names)}; name one, as "
            f'`model="{server.provider}:{names[0]}"` with `base_url="{server.base_url}"`.'
        )
    _log.info("Found %s at %s, with %s.", server.kind, server.base_url, listed(names))
    found = replace(served, base_url=server.base_url)
    if len(names) == 1:
        return [replace(found, model=f"{server.provider}:{names[0]}")]
    return [
        replace(found, model=f"{server.provider}:{name}", name=name, is_one_of_many=True)
        for name in names
    ]


def spec_of(served: ServedModel) -> ModelSpec:
    """How to reach the model that some settings name."""
    assert served.model is not None  # by now, its server has been asked for it
    return ModelSpec.of(
        served.model, served.base_url, served.budget_field, served.precision, served.api_key_env
    )


def open_governor(
    served: ServedModel, state: StateFile | None = None, proxy_key: str | None = None
) -> AsyncGovernor:
    """Check a model's settings, read its policy and open it. No call is made yet.

    Args:
        served: The settings.
        state: Where self-tuning keeps what it learns, if not in memory alone.
        proxy_key: A key to keep out of that file, beside the server's own.
    """
    check_settings(served)
    spec = spec_of(served)
    control = parse_control(served.control)
    policy = None if served.policy is None else policy_for(spec, served.policy)
    model = spec.open()
    tuning = None
    if served.max_changed is not None:
        # Imported here, so that a governor which does not tune loads neither SciPy nor a grader.
        from thinkclock.govern.tuning import SelfTuning

        tuning = SelfTuning(
            model,
            served.max_changed,
            defaults.AUDIT if served.audit is None else served.audit,
            state or StateFile(),
            served.name,
            redactor([proxy_key, spec.key]),
        )
    return AsyncGovernor(
        model,
        policy,
        control,
        served.hedge,
        slots=served.slots,
        max_in_flight=served.max_in_flight,
        stop_rule=served.stop_rule,
        on_time=served.on_time,
        tuning=tuning,
    )


def check_settings(served: ServedModel) -> None:
    """Refuse a setting that is out of range, or that another rules out."""
    for name, count in (("`slots`", served.slots), ("`max_in_flight`", served.max_in_flight)):
        if count is not None and not isinstance(count, Integral):
            raise InputError(f"{name} is {count!r}; give a whole number, such as 4.")
        check_range(name, count, 1, _MOST_IN_FLIGHT)
    check_on_time(served.on_time)
    for name, share in (("`max_changed`", served.max_changed), ("`audit`", served.audit)):
        check_kind(name, share, Real, "a share, such as 0.05")
    check_range("`max_changed`", served.max_changed, *_MAX_CHANGED)
    check_range("`audit`", served.audit, _LEAST_AUDIT, 1)
    check_switch("`shadow`", served.shadow)
    check_range("`share`", served.share, 0, 1)
    if served.stop_rule is not None:
        check_stop_rule(served.stop_rule, "`stop_rule`")
    if served.stop_rule is not None and served.max_changed is not None:
        raise InputError("`stop_rule` and `max_changed` each say when to stop; give only one.")


def open_state(
    path: str | os.PathLike[str] | None, served: Sequence[ServedModel], log: Path | None = None
) -> StateFile | None:
    """The state file of some models, once it is known that one of them has a use for it."""
    check_kind("`state`", path, str | os.PathLike, "a path")
    if all(each.max_changed is None for each in served):
        given = {"`state`": path, "`audit`": served[0].audit}
        for name in (name for name, value in given.items() if value is not None):
            raise InputError(f"{name} is for self-tuning; add `max_changed=0.05`, or leave it out.")
    if path is None:
        return None
    for name, other in [("`log`", log), *(("`policy`", each.policy) for each in served)]:
        is_file = isinstance(other, str | os.PathLike)
        if is_file and os.path.realpath(str(other)) == os.path.realpath(path):
            raise InputError(f"`state` and {name} are both {path}; give each a file of its own.")
    return StateFile(path)


def policy_for(spec: ModelSpec, given: PolicyLike) -> Policy:
    """The policy that a user gives, with a warning if it was fitted to another model."""
    policy = policy_of(given)
    # The provider may differ: a policy measured on one server can be served from another.
    if policy.model and not policy.model.endswith(spec.name):
        _log.warning(Notice("policy_of_other_model", fitted_to=policy.model, model=spec.model))
        if policy.thresholds:
            # A threshold that is safe for one model may change many of another's answers.
            _log.warning(Notice("thresholds_of_other_model"))
            policy = replace(policy, thresholds={})
    if (policy.model or "").startswith("local:") and not spec.embedded:
        _log.warning(Notice("policy_of_embedded_model"))
    return policy
