"""One trace for all budgets, beside one run for each, in the same engine with the same cache."""

import asyncio
import time
from dataclasses import replace
from statistics import median

from benchmarks.common import BUDGETS, MODEL, figure
from thinkclock.models.protocol import Control, Request
from thinkclock.models.providers import ModelSpec
from thinkclock.models.replies import Limits, ask
from thinkclock.run.attempts import Attempt, Sampling
from thinkclock.tasks.chains import ANSWER_PREFIX, chains

TASKS = 3
LIMITS, GREEDY = Limits(Control.CUT), Sampling(0, answer_prefix=ANSWER_PREFIX)


async def shared(model, task):
    records = [each async for each in Attempt(task, 0, BUDGETS, LIMITS, GREEDY).run(model)]
    return {each["budget"]: (each["answer"], each["seconds"]) for each in records[1:]}


async def separate(model, task):
    request = GREEDY.request(task.messages)
    replies = {b: await ask(model, replace(request, budget=b), LIMITS) for b in BUDGETS}
    return {budget: (reply.answer, reply.seconds) for budget, reply in replies.items()}


async def main():
    model, (*tasks, spare) = ModelSpec(MODEL).open(), chains(TASKS + 1, seed=0, recheck=True)
    await ask(model, Request(spare.messages, 8), LIMITS)  # caches the examples
    tokens, seconds, pairs = {shared: 0, separate: 0}, {shared: 0, separate: 0}, []
    for task in tasks:
        trials = {}
        for way in (shared, separate):
            before, start = model.engine.generated_tokens, time.perf_counter()
            trials[way] = await way(model, task)
            seconds[way] += time.perf_counter() - start
            tokens[way] += model.engine.generated_tokens - before
        pairs += [(trials[shared][budget], trials[separate][budget]) for budget in BUDGETS]
    for way in tokens:
        print(f"{way.__name__}: {tokens[way]} tokens, {seconds[way]:.1f} s")
    figure("times fewer tokens", tokens[separate] / tokens[shared], at_least=3)
    figure("times less time", seconds[separate] / seconds[shared], at_least=2.5)
    figure("greedy answers that agree", sum(a[0] == b[0] for a, b in pairs), at_least=len(pairs))
    figure(
        "median error of composed seconds",
        median(abs(a[1] / b[1] - 1) for a, b in pairs),
        at_most=0.1,
    )


asyncio.run(main())
