"""A policy's file."""

import json
import math
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path
from typing import Any

from thinkclock.core.budgets import parse_budget
from thinkclock.core.clocks import ModelledWall
from thinkclock.core.policy import Policy, Step
from thinkclock.formats.files import laid_out_as, read_versioned, write_file

FORMAT, VERSION = "thinkclock.policy", 1


def policy_record(policy: Policy) -> dict[str, Any]:
    speed = policy.speed and {
        "first_token_s": policy.speed.first_token_s,
        "latency_s": policy.speed.latency_s,
    }
    return {"format": FORMAT, "version": VERSION, **asdict(policy), "speed": speed}


def write_policy(path: Path, policy: Policy) -> None:
    write_file(path, json.dumps(policy_record(policy), indent=2) + "\n")


def read_policy(path: Path) -> Policy:
    """Only `steps`, each with `from_s` and `budget`, is required: a policy may be hand-written."""
    stored = read_versioned(path, FORMAT, VERSION)

    def step(each: Any) -> Step:
        from_s = _amount(each["from_s"])
        times = (_amount(each.get(name, from_s)) for name in ("typical_s", "slow_s"))
        return Step(from_s, parse_budget(str(each["budget"]), str(path)), *times)

    def steps(listed: Any) -> tuple[Step, ...]:
        found = tuple(map(step, listed))
        if not found or any(a.from_s >= b.from_s for a, b in pairwise(found)):
            raise ValueError("its steps must be one or more, in rising order of from_s")
        return found

    with laid_out_as("a policy", path):
        speed, answer = stored.get("speed"), stored.get("answer_tokens")
        if speed and not _amount(speed["latency_s"]):
            raise ValueError("latency_s must be above 0")
        return Policy(
            steps(stored["steps"]),
            {name: steps(each) for name, each in stored.get("scenarios", {}).items()},
            speed and ModelledWall(speed["latency_s"], _amount(speed.get("first_token_s", 0))),
            None if answer is None else math.ceil(_amount(answer)),
            _amount(stored.get("least_s", 0)),
            stored.get("model"),
            stored.get("control"),
            str(stored.get("answer_prefix", "")),
        )


def _amount(value: Any) -> float:
    if not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise ValueError(f"{value!r} is not a number of 0 or more")
    return float(value)
