"""A policy's file. It may be written by hand, so all but the steps is optional.

`Policy`, `Step` and `FittedRule` describe the fields that they share with the classes here.
"""

import hashlib
import json
import logging
import math
import os
import sys
from collections.abc import Iterable, Mapping
from itertools import chain, pairwise
from pathlib import Path
from typing import Annotated, Any, Protocol, TypeAlias

import msgspec
from msgspec import Meta, Struct

from thinkclock.core.budgets import LINE_PREFIX, MAX_BUDGET, Budget, Ending
from thinkclock.core.chat import Form, Json
from thinkclock.core.errors import InputError, closest
from thinkclock.core.notices import Notice
from thinkclock.core.policy import FittedRule, Policy, Segment, Step
from thinkclock.core.time import DeadlineFor, ModelledWall
from thinkclock.formats.files import check_version, read_versioned, write_file

FORMAT = "thinkclock.policy"
VERSION = 3
"""A policy is written in the oldest version that holds all of it, so that older releases read what
they can, and refuse what they would follow only in part."""

_Amount = Annotated[float, Meta(ge=0, le=sys.float_info.max)]
_Share = Annotated[float, Meta(ge=0, le=1)]

_log = logging.getLogger("thinkclock")


class HasPolicy(Protocol):
    """Anything that holds a policy, such as the result of `plan`."""

    @property
    def policy(self) -> Policy:
        """The policy."""


PolicyLike: TypeAlias = Policy | HasPolicy | Mapping[str, Any] | str | os.PathLike[str]
"""What may be given wherever a policy is asked for."""


class StoredStep(Struct, kw_only=True, omit_defaults=True):
    """One step of a policy. One that gives no times is taken to need all of `from_s`.

    Attributes:
        budget: The budget to use then: a number of tokens, `unlimited` or an effort label.
        ending: `brief` or `full`, if the step chooses how the reply goes on.
    """

    from_s: _Amount
    budget: int | float | str
    ending: str | None = None
    typical_s: _Amount | None = None
    slow_s: _Amount | None = None
    answer_tokens: Annotated[int, Meta(ge=0)] | None = None
    spent_share: _Share | None = None


class StoredRule(Struct, kw_only=True, forbid_unknown_fields=True):
    """A stop rule, with what it gave on the traces that it was fitted to."""

    cap: Annotated[int, Meta(ge=0, le=MAX_BUDGET)]
    threshold: _Share | None = None
    success: _Share = 0.0
    mean_tokens: _Amount = 0.0


class StoredThreshold(Struct, kw_only=True, forbid_unknown_fields=True):
    """A threshold that was learnt from audits.

    Attributes:
        scenario: The scenario that it is for; null for requests that name none.
        form: The kind of answer that it is for: `prose`, `schema` or `tools`.
        threshold: Thinking stops at the first probe whose confidence is above this.
    """

    scenario: str | None = None
    form: Form = Form.PROSE
    threshold: _Share


class StoredSpeed(Struct, kw_only=True):
    """A serving speed.

    Attributes:
        first_token_s: The wait for the first token.
        latency_s: The time for each token.
    """

    first_token_s: _Amount = 0.0
    latency_s: Annotated[float, Meta(gt=0, le=sys.float_info.max)]


class StoredPolicy(Struct, kw_only=True):
    """A policy's file: the budget to give a request, for each amount of time left.

    Attributes:
        format: Always `thinkclock.policy`. A file has to state it.
        version: 3 if it has `on_time`, `probed_forms` or `thresholds`; 2 if it has endings, a
            `frontier` or a `deadline_for`; and else 1. A file has to state it.
    """

    format: str = FORMAT
    version: int = VERSION
    steps: list[StoredStep]
    scenarios: dict[str, list[StoredStep]] = msgspec.field(default_factory=dict)
    speed: StoredSpeed | None = None
    answer_tokens: _Amount | None = None
    least_s: _Amount = 0.0
    model: str | None = None
    load: str | None = None
    deadline_for: str = DeadlineFor.LAST_TOKEN.value
    control: str | None = None
    answer_prefix: str = ""
    prefill: str | None = None
    brief_prefix: str = LINE_PREFIX
    has_switch: bool = False
    frontier: list[StoredRule] = msgspec.field(default_factory=list)
    on_time: _Share | None = None
    probed_forms: list[Form] = msgspec.field(default_factory=lambda: [Form.PROSE])
    thresholds: list[StoredThreshold] = msgspec.field(default_factory=list)
    upstream_model: str | None = None
    fingerprint: str | None = None


def policy_document(policy: Policy) -> Json:
    """A policy as the JSON of its file."""
    speed = None
    if policy.speed is not None:
        speed = StoredSpeed(
            first_token_s=float(policy.speed.first_token_s), latency_s=float(policy.speed.latency_s)
        )
    stored = StoredPolicy(
        version=_oldest_version_for(policy),
        steps=_stored_steps(policy.steps),
        scenarios={name: _stored_steps(steps) for name, steps in policy.scenarios.items()},
        speed=speed,
        answer_tokens=policy.answer_tokens,
        least_s=float(policy.least_s),
        model=policy.model,
        load=policy.load,
        deadline_for=policy.deadline_for.value,
        control=policy.control,
        answer_prefix=policy.answer_prefix,
        prefill=policy.prefill,
        brief_prefix=policy.brief_prefix,
        has_switch=policy.has_switch,
        frontier=[
            StoredRule(
                cap=rule.cap,
                threshold=rule.threshold,
                success=rule.success,
                mean_tokens=rule.mean_tokens,
            )
            for rule in policy.frontier
        ],
        on_time=policy.on_time,
        upstream_model=policy.upstream_model,
        fingerprint=policy.fingerprint,
        probed_forms=sorted(policy.probed_forms),
        thresholds=[
            StoredThreshold(scenario=scenario, form=form, threshold=threshold)
            for (scenario, form), threshold in policy.thresholds.items()
        ],
    )
    document: Json = msgspec.to_builtins(stored)
    # An agent's run stores this document, and is resumed only under an equal one.
    for key in ("prefill", "on_time", "load", "upstream_model", "fingerprint"):
        if document[key] is None:
            del document[key]
    if policy.deadline_for is DeadlineFor.LAST_TOKEN:
        del document["deadline_for"]
    if not policy.frontier:
        del document["frontier"]
    if not _probes_more_than_prose(policy):
        del document["probed_forms"]
    if not policy.thresholds:
        del document["thresholds"]
    if not policy.has_brief_prefix:
        del document["brief_prefix"], document["has_switch"]
    return document


def _probes_more_than_prose(policy: Policy) -> bool:
    return bool(policy.frontier) and policy.probed_forms != {Form.PROSE}


def _oldest_version_for(policy: Policy) -> int:
    if policy.on_time is not None or policy.thresholds or _probes_more_than_prose(policy):
        return 3
    if policy.has_endings or policy.frontier or policy.deadline_for is not DeadlineFor.LAST_TOKEN:
        return 2
    return 1


def policy_hash(policy: Policy) -> str:
    """A short name for a policy's contents, however its file is laid out."""
    written = json.dumps(policy_document(policy), sort_keys=True)
    return hashlib.sha256(written.encode()).hexdigest()[:12]


def policy_text(policy: Policy) -> str:
    """A policy's file, laid out for a person to read and edit."""
    return json.dumps(policy_document(policy), indent=2) + "\n"


def write_policy(path: Path, policy: Policy) -> None:
    """Save a policy."""
    write_file(path, policy_text(policy))


def policy_of(given: PolicyLike) -> Policy:
    """The policy that a caller gave: itself, a dict as in its file, that file, or a plan.

    >>> policy_of({"steps": [{"from_s": 0, "budget": 256}]}).step(5.0).budget.tokens
    256
    """
    if isinstance(given, str | os.PathLike):
        if Path(given).is_dir():
            raise InputError(
                f"`policy`: {given} is a folder; name a policy's file. For a run, plan fits one."
            )
        return read_policy(Path(given))
    if isinstance(given, Mapping):
        # Unlike a file, a dict cannot be mistaken for something else, so it may omit these two.
        document = {"format": FORMAT, "version": VERSION, **given}
        check_version(document, FORMAT, VERSION, "`policy`")
        return _parse_policy(document, "`policy`")
    policy = getattr(given, "policy", given)
    if not isinstance(policy, Policy):
        raise InputError(
            f"`policy` is of type {type(given).__name__}; give a Policy, the result of plan, "
            "the path of a saved policy, or a dict as in that file."
        )
    if not policy.steps or not all(isinstance(step, Step) for step in policy.steps):
        raise InputError(
            "`policy`: a Policy comes from plan. To write one by hand, give a dict such as "
            '{"steps": [{"from_s": 0, "budget": 256}]}.'
        )
    return policy


def read_policy(path: Path) -> Policy:
    """The policy in a file."""
    return _parse_policy(read_versioned(path, FORMAT, VERSION), str(path))


def _parse_policy(document: Json, where: str) -> Policy:
    """The policy in a JSON document. `where` names its file or setting, for an error."""
    try:
        stored = msgspec.convert(document, StoredPolicy)
    except msgspec.ValidationError as error:
        raise _unreadable(where, str(error)) from None
    _warn_of_unused_keys([document], StoredPolicy, where)
    _warn_of_unused_keys([document.get("speed") or {}], StoredSpeed, where)
    steps = chain(document["steps"], *document.get("scenarios", {}).values())
    _warn_of_unused_keys(steps, StoredStep, where)
    speed = None
    if stored.speed is not None:
        speed = ModelledWall(stored.speed.latency_s, stored.speed.first_token_s)
    return Policy(
        steps=_steps(stored.steps, where),
        scenarios={name: _steps(steps, where) for name, steps in stored.scenarios.items()},
        speed=speed,
        answer_tokens=None if stored.answer_tokens is None else math.ceil(stored.answer_tokens),
        least_s=stored.least_s,
        model=stored.model,
        load=stored.load,
        deadline_for=DeadlineFor.parse(stored.deadline_for, f'{where}, "deadline_for"'),
        control=stored.control,
        answer_prefix=stored.answer_prefix,
        prefill=stored.prefill,
        brief_prefix=stored.brief_prefix,
        has_switch=stored.has_switch,
        frontier=_frontier(stored.frontier, where),
        on_time=stored.on_time,
        upstream_model=stored.upstream_model,
        fingerprint=stored.fingerprint,
        probed_forms=frozenset(stored.probed_forms),
        thresholds={
            Segment(each.scenario, each.form): each.threshold for each in stored.thresholds
        },
    )


def _warn_of_unused_keys(objects: Iterable[Json], record: type[Struct], where: str) -> None:
    """Warn once of each key, in some objects of one kind, that is none of that kind's."""
    known = record.__struct_fields__
    for key in sorted({str(key) for each in objects for key in each.keys() - known}):
        _log.warning(Notice("policy_key_unused", file=where, key=key, like=closest(key, known)))


def _stored_steps(steps: tuple[Step, ...]) -> list[StoredStep]:
    return [
        StoredStep(
            from_s=float(step.from_s),
            budget=step.budget.value,
            ending=step.budget.ending_name,
            typical_s=float(step.typical_s),
            slow_s=float(step.slow_s),
            answer_tokens=step.answer_tokens,
            spent_share=step.spent_share,
        )
        for step in steps
    ]


def _steps(stored: list[StoredStep], where: str) -> tuple[Step, ...]:
    """The stored steps, once they are known to be in order."""
    if not stored or any(first.from_s >= second.from_s for first, second in pairwise(stored)):
        raise _unreadable(where, "its steps must be one or more, in rising order of from_s")
    return tuple(
        Step(
            from_s=step.from_s,
            budget=_budget(step, where),
            typical_s=step.from_s if step.typical_s is None else step.typical_s,
            slow_s=step.from_s if step.slow_s is None else step.slow_s,
            answer_tokens=step.answer_tokens,
            spent_share=step.spent_share,
        )
        for step in stored
    )


def _frontier(stored: list[StoredRule], where: str) -> tuple[FittedRule, ...]:
    """The stored stop rules, checked to be in rising order of mean tokens."""
    if any(first.mean_tokens >= second.mean_tokens for first, second in pairwise(stored)):
        raise _unreadable(where, "its frontier must be in rising order of mean_tokens")
    return tuple(
        FittedRule(rule.cap, rule.threshold, rule.success, rule.mean_tokens) for rule in stored
    )


def _budget(step: StoredStep, where: str) -> Budget:
    """Parse a stored step's budget together with its ending."""
    ending = None if step.ending is None else Ending.parse(step.ending, where)
    return Budget.parse(str(step.budget), where).with_ending(ending)


def _unreadable(where: str, cause: str) -> InputError:
    return InputError(f"{where} cannot be read as a policy ({cause}); mend it, or save it again.")
