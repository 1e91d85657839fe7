"""Live, on the embedded model: the governor, beside fixed budgets and a cut at the deadline.

The five ways take turns on each new task, in a shuffled order, with the same deadline and seed.
Deadlines and plans follow the speed that is timed at the start, so any machine gives a fair test.
"""

import asyncio
import json
import random
import sys
from dataclasses import replace

import numpy as np
from scipy import stats

import thinkclock
from benchmarks.common import CHAINS, MODEL, figure, results_folder
from tests.scripted import under_budget
from thinkclock.core.budgets import Budget
from thinkclock.core.policy import Step
from thinkclock.core.tasks import FinalAnswer
from thinkclock.formats.policies import read_policy
from thinkclock.govern.governor import AsyncGovernor
from thinkclock.models.protocol import Control
from thinkclock.models.providers import ModelSpec
from thinkclock.planning.estimators import interval
from thinkclock.report import charts
from thinkclock.tasks.chains import ANSWER_PREFIX, chains
from thinkclock.tasks.graders import load_grader
from thinkclock.thinking.loop import Limits

TASKS = 30
DEADLINE_TOKENS = (70, 220)
"""The shortest and the longest deadline, in tokens' time. They span the rise of the curve."""
LIMITS = Limits(Control.CUT, max_thinking=1024, answer_prefix=ANSWER_PREFIX)
CUT = "cut at the deadline"
OUT = results_folder("live")


async def timed_speed(model, task):
    """The seconds to the first token, and for each later one. The first call fills the cache."""
    await under_budget(model, chains(1, seed=2, recheck=True)[0].request, 8, LIMITS)
    usage = (await under_budget(model, task.request, 64, LIMITS)).usage
    return usage.first_token_s, (usage.seconds - usage.first_token_s) / (usage.output_tokens - 1)


def predict(first_token_s, token_s, deadlines_s):
    """What plan expects of each way, from the stored trials, which use other tasks.

    They end at a budget of 256, and so predict nothing of a way that may think for longer.
    """
    planned = thinkclock.plan(
        CHAINS,
        deadline="{}s..{}s".format(*deadlines_s),
        first_token=f"{first_token_s}s",
        latency=f"{token_s}s",
        k=1,
    )
    planned.save_policy(OUT / "live-policy.json")
    record = planned.to_dict()
    rates = {row["budget"]: row["pass_1"] for row in record["rows"] if row["scenario"] is None}
    budgets = {
        "no thinking": 0,
        "unlimited": "unlimited",
        f"fixed {planned.budget}": planned.budget,
    }
    expected = {way: rates.get(budget) for way, budget in budgets.items()}
    return budgets, expected | {CUT: None, "governor": record["policy_gain"]["policy"]}


async def attempt(governor, request, scenario, budget, deadline_s):
    """The answer, or None if there was none in time. A late call is not waited for."""
    if budget is None:
        reply = await governor.ask(request, deadline_s, scenario)
        return None if reply.late else reply.answer
    call = under_budget(governor.model, request, budget, LIMITS)
    return (await asyncio.wait_for(call, deadline_s)).answer


async def outcome_of(answer, task):
    if answer is None:
        return "late"
    grade = await load_grader("number")(FinalAnswer(answer), task)
    return "right" if grade.correct else "wrong"


async def play(model, tasks, budgets, deadlines_s, log, done):
    policy = replace(read_policy(OUT / "live-policy.json"), answer_prefix=ANSWER_PREFIX)
    governor = AsyncGovernor(model, policy)
    one_step = (Step(0, Budget(LIMITS.max_thinking), 0, 0),)
    cutting = AsyncGovernor(governor.model, replace(policy, steps=one_step, scenarios={}))
    for index, task in list(enumerate(tasks))[done:]:
        rng = random.Random(index)
        deadline_s = rng.uniform(*deadlines_s)
        ways = [*budgets, CUT, "governor"]
        request = replace(task.request, seed=index)
        outcomes = {}
        for way in rng.sample(ways, len(ways)):
            try:
                answer = await attempt(
                    cutting if way == CUT else governor,
                    request,
                    task.scenario,
                    budgets.get(way),
                    deadline_s,
                )
                outcome = await outcome_of(answer, task)
            except (TimeoutError, thinkclock.DeadlineError) as error:
                outcome = "refused" if getattr(error, "refused", False) else "late"
            outcomes[way] = outcome
            await asyncio.sleep(0.3)  # lets a step that was abandoned end before the next is timed
        record = {"deadline_s": deadline_s, "slowdown": governor.latency.slowdown, **outcomes}
        print(json.dumps(record), file=log, flush=True)


def summarise(records, expected):
    passed = {way: np.array([each[way] == "right" for each in records], float) for way in expected}
    points = []
    for way, scores in passed.items():
        low, high = interval(scores)
        late = np.mean([each[way] == "late" for each in records])
        print(f"{way}: pass^1 {scores.mean():.1%} ({low:.1%} to {high:.1%}), late {late:.1%}")
        live = {"kind": "live, with 95% interval", "rate": scores.mean(), "low": low, "high": high}
        points.append({"way": way} | live)
        if expected[way] is not None:
            print(f"  predicted {expected[way]:.1%}")
            points.append({"way": way, "kind": "predicted by plan", "rate": expected[way]})
    fixed = next(way for way in expected if way.startswith("fixed"))
    for baseline, target in ((fixed, 5), (CUT, None)):
        gaps = 100 * (passed["governor"] - passed[baseline])
        low, high = stats.ttest_1samp(gaps, 0).confidence_interval()
        name = f"gain in points over {baseline}, on {len(gaps)} tasks ({low:.1f} to {high:.1f})"
        figure(name, gaps.mean(), at_least=target)
    accepted = [each["governor"] for each in records if each["governor"] != "refused"]
    figure(
        f"late share of {len(accepted)} accepted",
        accepted.count("late") / len(accepted),
        at_most=0.05,
    )
    figure("median live time over the trials'", np.median([each["slowdown"] for each in records]))
    return points


def chart(points):
    x = {"type": "quantitative", "title": "pass^1", "axis": {"format": "%"}}
    kind = {"field": "kind"}
    return {
        "width": 480,
        "height": 200,
        "data": {"values": points},
        "encoding": {"y": {"field": "way", "sort": None, "title": None}, "yOffset": kind},
        "layer": [
            {"mark": "rule", "encoding": {"x": x | {"field": "low"}, "x2": {"field": "high"}}},
            {
                "mark": {"type": "point", "filled": True, "size": 90, "opacity": 1},
                "encoding": {"x": x | {"field": "rate"}, "color": kind, "shape": kind},
            },
        ],
        "config": charts.CONFIG,
    }


async def main():
    model = ModelSpec(MODEL).open()
    *tasks, spare = chains(TASKS + 1, seed=1, recheck=True)
    first_token_s, token_s = await timed_speed(model, spare)
    deadlines_s = [first_token_s + tokens * token_s for tokens in DEADLINE_TOKENS]
    print(f"{first_token_s:.2f} s to the first token, and {1000 * token_s:.0f} ms for each after")
    print("Deadlines of {:.1f} to {:.1f} s".format(*deadlines_s), flush=True)
    budgets, expected = predict(first_token_s, token_s, deadlines_s)
    with (OUT / "live.jsonl").open("a+") as log:
        log.seek(0)
        await play(model, tasks, budgets, deadlines_s, log, done=len(log.readlines()))
        log.seek(0)
        return summarise([json.loads(line) for line in log], expected)


if __name__ == "__main__":
    points = asyncio.run(main())
    (OUT / "live.png").write_bytes(charts.picture(chart(points), ".png"))
    print(f"Chart: {OUT / 'live.png'}", file=sys.stderr)
