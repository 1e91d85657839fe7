"""Requests at random moments on a server that slows with load: three ways, in virtual time.

The governor is the real one, and is not told the rate or the server's speed. Each policy is fitted
on half of the tasks and serves the others. The fixed budget is the best for each load, chosen on
the very requests that score it, and is held by the server, whose caller leaves at the deadline.
"""

import asyncio
import logging
import random
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

import thinkclock
from benchmarks.common import figure, results_folder
from benchmarks.traces import folds
from tests.replayed import Replaying, is_right
from tests.scripted import in_virtual_time
from thinkclock.core.budgets import Budget, Ending
from thinkclock.core.chat import Request
from thinkclock.core.policy import Step
from thinkclock.formats.policies import read_policy
from thinkclock.govern.governor import AsyncGovernor
from thinkclock.planning.estimators import t_interval
from thinkclock.thinking.loop import LoopSettings, ThinkingLoop

ALONE_S = 0.01025
PER_STREAM_S = 0.00025
DEADLINES_S = (20, 120)
SUCCESS = 0.75
FIXED_BUDGETS = (512, 768, 1024, 1536, 2048, 3072, 4096)
CHUNK_TOKENS = 32
"""Larger chunks make the run quicker. The server's own count and timing are by the token."""


@dataclass(frozen=True)
class Case:
    rate: float
    burst: int = 1
    slots: int | None = None
    reading_share: float = 0.0

    def __str__(self):
        words = [f"{self.rate:g}/s"]
        if self.burst > 1:
            words.append(f"in bursts of {self.burst}")
        if self.slots:
            words.append(f"on {self.slots} slots")
        if self.reading_share:
            words.append("with no prefix cache")
        return " ".join(words)


STEADY = [Case(rate) for rate in (0.1, 0.8, 1.1, 1.6, 2, 3)]
OTHERS = [Case(1.5, burst=64), Case(1.5, slots=32), Case(1.5, reading_share=0.05)]


class Arrival(NamedTuple):
    at_s: float
    prompt: str
    deadline_s: float
    is_scored: bool


def arrivals(case, prompts):
    """Each trace once, between unscored requests that bring the load up and keep it there."""
    rng = random.Random(0)
    padding = round(case.rate * DEADLINES_S[1])
    scored = rng.sample(prompts, len(prompts))
    order = [*rng.choices(prompts, k=padding), *scored, *rng.choices(prompts, k=padding // 2)]
    # The gaps are scaled to their expected sum, so that the rate is the stated one and not a draw.
    gaps = [rng.expovariate(1) * (index % case.burst == 0) for index in range(len(order))]
    times_s = np.cumsum(gaps) / sum(gaps) * len(order) / case.rate
    return [
        Arrival(at_s, prompt, rng.uniform(*DEADLINES_S), padding <= index < padding + len(scored))
        for index, (at_s, prompt) in enumerate(zip(times_s.tolist(), order, strict=True))
    ]


def serve(case, fold, make_asker, chunk_tokens=CHUNK_TOKENS):
    """The outcome of each scored request, and the server's tokens for each request."""
    server = Replaying(
        fold.held_out, ALONE_S, PER_STREAM_S, case.slots, case.reading_share, chunk_tokens
    )
    ask = make_asker(server)
    requests = arrivals(case, sorted(fold.held_out))

    async def one(arrival):
        await asyncio.sleep(arrival.at_s)
        with suppress(thinkclock.DeadlineError, TimeoutError):
            answer = await ask(Request.of_prompt(arrival.prompt), arrival.deadline_s)
            if answer is not None:
                return "right" if is_right(answer) else "wrong"
        return "late"

    async def every():
        return await asyncio.gather(*map(one, requests))

    outcomes = zip(in_virtual_time(every()), requests, strict=True)
    written = Counter({kind: tokens / len(requests) for kind, tokens in server.written.items()})
    return [outcome for outcome, arrival in outcomes if arrival.is_scored], written


def governed(policy, slots):
    def make_asker(server):
        governor = AsyncGovernor(server, policy, slots=slots)

        async def ask(request, deadline_s):
            reply = await governor.ask(request, deadline_s)
            return None if reply.late else reply.answer

        return ask

    return make_asker


def fixed(budget):
    def make_asker(server):
        async def ask(request, deadline_s):
            loop = ThinkingLoop(server, request, LoopSettings(server_budget=Budget(budget)))
            return (await asyncio.wait_for(loop.run(), deadline_s)).answer

        return ask

    return make_asker


def rights(outcomes):
    return np.array([outcome == "right" for outcome in outcomes], float)


def measure(case, fitted):
    """Print one case. Returns each way's share right and on time."""
    outcomes = {way: [] for way in ("cut", "policy", *FIXED_BUDGETS)}
    written = Counter()
    for fold, policy, _ in fitted:
        unlimited = Step(0, Budget(ending=Ending.BRIEF), 0, 0, policy.steps[0].answer_tokens)
        only_cutting = replace(policy, steps=(unlimited,), frontier=())
        outcomes["cut"] += serve(case, fold, governed(only_cutting, case.slots))[0]
        served, tokens = serve(case, fold, governed(policy, case.slots))
        outcomes["policy"] += served
        written += tokens
        for budget in FIXED_BUDGETS:
            outcomes[budget] += serve(case, fold, fixed(budget), chunk_tokens=10**6)[0]

    best = max(FIXED_BUDGETS, key=lambda budget: rights(outcomes[budget]).mean())
    scores = {way: rights(outcomes[way]) for way in ("cut", "policy")}
    scores["fixed"] = rights(outcomes[best])
    print(f"{case}: fixed {best}:", ", ".join(f"{way} {s.mean():.1%}" for way, s in scores.items()))
    print("  the policy's tokens:", {kind: round(n / len(fitted)) for kind, n in written.items()})
    for baseline in ("fixed", "cut"):
        gains = scores["policy"] - scores[baseline]
        low, high = t_interval(gains)
        figure(f"  gain on {baseline}: {gains.mean():+.1%}, from {low:+.1%} to", high, at_least=0)
    late = outcomes["policy"].count("late") / len(outcomes["policy"])
    figure("  late", late, at_most=0.05)
    return {way: each.mean() for way, each in scores.items()}


def fit(fold, path):
    """A fold, the policy for it, and the capacities that `plan` expects of each way."""
    thinkclock.plan(fold.table).save_policy(path)
    planned = thinkclock.plan(
        fold.table,
        capacity=SUCCESS,
        deadline="{}s..{}s".format(*DEADLINES_S),
        latency=f"{ALONE_S}s",
        per_stream=f"{PER_STREAM_S}s",
    )
    capacities = {each["way"]: each["requests_per_s"] for each in planned.to_dict()["capacity"]}
    return fold, read_policy(path), capacities


if __name__ == "__main__":
    logging.getLogger("thinkclock").setLevel(logging.ERROR)
    out = results_folder("load")
    fitted = [fit(fold, out / f"{n}.json") for n, fold in enumerate(folds("qwen3-8b"))]
    steady = [measure(case, fitted) for case in STEADY]
    for case in OTHERS:
        measure(case, fitted)

    carried = {}
    for way in ("fixed", "cut", "policy"):
        failure = [1 - scores[way] for scores in steady]
        rates = [case.rate for case in STEADY]
        carried[way] = np.interp(1 - SUCCESS, failure, rates, left=0)
        planned = np.mean([capacities[way] for *_, capacities in fitted])
        print(f"{way} carries {carried[way]:.2f}/s at {SUCCESS:.0%}; planned {planned:.2f}/s")
        if carried[way]:
            figure("  error of the plan", abs(planned / carried[way] - 1), at_most=0.15)
    figure("times the requests of the cut", carried["policy"] / carried["cut"], at_least=2)
