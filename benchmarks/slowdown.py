"""A scripted server halves its speed midway: the governor under each control, and none."""

import asyncio
import logging
import random
from contextlib import aclosing, suppress
from statistics import mean

from benchmarks.common import figure
from tests.scripted import EFFORTS, Script, one_call, serving, under_budget
from thinkclock import DeadlineError
from thinkclock.core.budgets import Budget
from thinkclock.core.chat import Request
from thinkclock.core.policy import Policy, Step
from thinkclock.core.time import ModelledWall
from thinkclock.govern.governor import AsyncGovernor
from thinkclock.models.protocol import Control
from thinkclock.models.providers import ModelSpec
from thinkclock.thinking.loop import Limits

BEFORE, AFTER, GRACE = 20, 80, 20
DEADLINES_S, SPEED = (0.6, 1.2), ModelledWall(0.005, 0.02)
REQUEST = Request([{"role": "user", "content": "need 40 say 7"}])


def policy(control):
    def step(label):
        seconds = SPEED.seconds_for(EFFORTS[label] + 1.0) * 1.05
        budget = Budget(label=label) if control is Control.EFFORT else Budget(EFFORTS[label])
        return Step(seconds, budget, seconds, seconds)

    return Policy(tuple(map(step, ("low", "medium", "high"))), speed=SPEED, answer_tokens=1)


async def is_late(model, governor, deadline_s):
    if governor is None:  # the largest budget, which at first meets every deadline
        reply = await under_budget(model, REQUEST, EFFORTS["high"], Limits(Control.BUDGET))
        return reply.usage.seconds > deadline_s
    with suppress(DeadlineError):
        return (await governor.ask(REQUEST, deadline_s)).late
    return True


async def main(script, url):
    async with aclosing(ModelSpec("vllm:m", url).open()) as model:
        ways = {f"governor by {c}": AsyncGovernor(model, policy(c), c) for c in Control}
        ways["fixed budget"], rng, late = None, random.Random(0), []
        await one_call(model, REQUEST)
        for index in range(BEFORE + AFTER):
            script.token_s = SPEED.latency_s * (1 if index < BEFORE else 2)
            deadline_s = rng.uniform(*DEADLINES_S)
            late.append(
                await asyncio.gather(*(is_late(model, g, deadline_s) for g in ways.values()))
            )
    for (way, governor), series in zip(ways.items(), zip(*late, strict=True), strict=True):
        before, during = series[:BEFORE], series[BEFORE : BEFORE + GRACE]
        name = (
            f"{way}: late {mean(before):.0%} before, {mean(during):.0%} in the next {GRACE}, then"
        )
        figure(name, mean(series[BEFORE + GRACE :]), at_most=governor and 0.05)


logging.getLogger("thinkclock").setLevel(logging.ERROR)
with serving((script := Script(first_s=SPEED.first_token_s)).app()) as url:
    asyncio.run(main(script, url))
