"""One trace for all budgets, beside one run for each, in the same engine with the same cache."""

import asyncio
import time
from collections import Counter
from statistics import median

from benchmarks.common import BUDGETS, MODEL, figure
from tests.scripted import under_budget
from thinkclock.core.budgets import Budget
from thinkclock.models.protocol import Control
from thinkclock.models.providers import ModelSpec
from thinkclock.run.measure.attempt import Attempt
from thinkclock.run.runner import Sampling
from thinkclock.tasks.chains import ANSWER_PREFIX, chains
from thinkclock.thinking.loop import Limits

TASKS = 3
LIMITS = Limits(Control.CUT, answer_prefix=ANSWER_PREFIX)
GREEDY = Sampling(temperature=0)


async def shared(model, task):
    attempt = Attempt(task, 0, tuple(map(Budget, BUDGETS)), LIMITS, GREEDY)
    _trace, *trials = [record async for record in attempt.run(model)]
    return {trial.budget: (trial.answer, trial.seconds) for trial in trials}


async def separate(model, task):
    request = GREEDY.applied_to(task.request)
    replies = {budget: await under_budget(model, request, budget, LIMITS) for budget in BUDGETS}
    return {budget: (reply.answer, reply.usage.seconds) for budget, reply in replies.items()}


def count_tokens(engine):
    """Has an engine add up the prompts that it is sent, and all that its network really reads."""
    counts = Counter()
    generate = engine.generate
    step = engine.network.step

    def counted_generate(job):
        counts["calls"] += 1
        counts["sent"] += len(job.ids)
        return generate(job)

    def counted_step(feeds):
        counts["computed"] += sum(len(feed.ids) for feed in feeds)
        return step(feeds)

    engine.generate = counted_generate
    engine.network.step = counted_step
    return counts


async def main():
    model = ModelSpec(MODEL).open()
    *tasks, spare = chains(TASKS + 1, seed=0, recheck=True)
    await under_budget(model, spare.request, 8, LIMITS)  # caches the examples
    counts = count_tokens(model.engine)
    spent = {shared: Counter(), separate: Counter()}
    pairs = []
    for task in tasks:
        trials = {}
        for way, total in spent.items():
            counts.clear()
            generated_before = model.engine.generated_tokens
            start = time.perf_counter()
            trials[way] = await way(model, task)
            total["seconds"] += time.perf_counter() - start
            total["output"] += model.engine.generated_tokens - generated_before
            total.update(counts)
        pairs += [(trials[shared][budget], trials[separate][budget]) for budget in BUDGETS]

    for way, total in spent.items():
        total["uncached"] = total["sent"] + total["output"]
        print(way.__name__, {name: round(value, 1) for name, value in total.items()})

    def saving(name):
        return spent[separate][name] / spent[shared][name]

    figure("times fewer output tokens", saving("output"), at_least=3)
    figure("times fewer tokens with the prompts, under a prefix cache", saving("computed"))
    figure("times fewer tokens with the prompts, with no cache", saving("uncached"))
    figure("times less time", saving("seconds"), at_least=2.5)
    figure("greedy answers that agree", sum(a[0] == b[0] for a, b in pairs), at_least=len(pairs))
    figure(
        "median error of composed seconds",
        median(abs(a[1] / b[1] - 1) for a, b in pairs),
        at_most=0.1,
    )


asyncio.run(main())
