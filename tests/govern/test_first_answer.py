"""A deadline for the answer's first token, from the measurement to the reply."""

import json
import random
from pathlib import Path

import pytest

import thinkclock
from tests.scripted import Direct, heard, in_virtual_time, solve
from thinkclock.core.chat import Request
from thinkclock.formats.policies import read_policy
from thinkclock.govern.governor import AsyncGovernor
from thinkclock.models.protocol import Control

LONG_ANSWER = "word " * 300


def first_answers(governor, deadline_s, count):
    """Each reply, with the time at which a caller that streams saw its answer begin."""

    async def one():
        try:
            reply, chunks = await heard(governor, Request.of_prompt("need 9 say 7"), deadline_s)
            return reply, next(at_s for chunk, at_s in chunks if chunk.text.startswith("word"))
        except thinkclock.DeadlineError:
            return None, None

    async def each():
        return [await one() for _ in range(count)]

    return in_virtual_time(each())


@pytest.mark.parametrize("control", ["cut", "budget"])
def test_it_thinks_as_long_as_the_plan_says_and_begins_in_time(cli, virtual, write, control):
    rng = random.Random(0)
    virtual.length = 10**6
    virtual.first_s = lambda _: 0.05 * rng.lognormvariate(0, 0.3)
    virtual.token_s = lambda _: 0.01 * rng.lognormvariate(0, 0.3)
    virtual.answer = lambda prompt, thought: LONG_ANSWER + solve(prompt, thought)
    rows = (f"need {need} say 7,7\n" for need in range(10, 250, 20))
    tasks = write("prompt,answer\n" + "".join(rows), "tasks.csv")
    cli(
        f"measure --model vllm:m --budgets 0,60,120,240 --control {control} --out run --tasks",
        tasks,
    )

    plan = "plan run --deadline 1.5s --on-time 0.95 --json"
    assert cli(plan).code == 1, "no whole answer fits"
    [best] = cli(f"{plan} --deadline-for first-answer --save p.json").json["best"]
    assert best["budget"] == 120
    assert json.loads(Path("p.json").read_text())["version"] == 3

    governor = AsyncGovernor(Direct(virtual, (Control(control),)), read_policy(Path("p.json")))
    served = first_answers(governor, 1.5, 100)
    in_time = [reply for reply, began_s in served if reply is not None and began_s <= 1.5]
    assert len(in_time) >= 95
    assert min(reply.thinking_tokens for reply in in_time) >= 115
    # The answers take twice the deadline, and are neither cut short nor called late.
    assert all(reply.answer.startswith(LONG_ANSWER) and not reply.late for reply in in_time)
    assert min(reply.seconds for reply in in_time) > 3
    assert governor.misses == 100 - len(in_time)
