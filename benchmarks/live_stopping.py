"""SmolLM3-3B on new GSM8K tasks, all served at once, with and without a rule that stops when sure.

The rule is fitted to the probes of the demo's run, which has the 40 tasks before these. It needs
the first 80 tasks of GSM8K's test set, and 12 GB of memory.
"""

import asyncio
import math
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

import thinkclock
from benchmarks.common import results_folder
from benchmarks.traces import FOLDER
from thinkclock.core.policy import FittedRule
from thinkclock.core.tasks import FinalAnswer
from thinkclock.formats.policies import read_policy
from thinkclock.govern.governor import AsyncGovernor
from thinkclock.models.providers import ModelSpec
from thinkclock.planning.estimators import interval, t_interval
from thinkclock.run.task_sets import load_tasks
from thinkclock.tasks.graders import load_grader

MODEL = ModelSpec("local:HuggingFaceTB/SmolLM3-3B", precision="int8")
SYSTEM = "Solve the problem, and put the final answer in \\boxed{}. /system_override"
PROBES = Path(__file__).with_name("smollm3-probes.csv")
GSM8K = FOLDER / "gsm8k_test_300.jsonl"
TASKS = 40
AT_ONCE = 20
"""With a probe beside each, that is about what the engine takes in one batch."""


def compare_cuts():
    """Is an answer from a step's end better than one from mid-sentence, after as many tokens?"""
    rows = pl.read_csv(PROBES, schema_overrides={"answer": pl.String})
    rows = rows.filter(pl.col("finished") == 0).sort("thinking_tokens")
    at_steps = rows.filter(pl.col("confidence").is_not_null())
    # Each cut is paired with the step's end before it, and with the one after it.
    cuts = rows.filter(pl.col("confidence").is_null())
    for side in ("backward", "forward"):
        ends = at_steps.select("task", "attempt", "correct", "thinking_tokens")
        ends = ends.rename({"correct": side, "thinking_tokens": f"{side}_at"})
        cuts = cuts.join_asof(
            ends,
            left_on="thinking_tokens",
            right_on=f"{side}_at",
            by=["task", "attempt"],
            strategy=side,
            check_sortedness=False,
        )
    back = pl.col("thinking_tokens") - pl.col("backward_at")
    share = (back / (pl.col("forward_at") - pl.col("backward_at"))).fill_nan(0)
    mixed = pl.col("backward") * (1 - share) + pl.col("forward") * share
    paired = cuts.drop_nulls(["backward", "forward"])
    for name, at_step in (("at as many tokens", mixed), ("going back", pl.col("backward"))):
        gains = paired.group_by("task").agg(gain=(at_step - pl.col("correct")).mean())["gain"]
        print(
            f"A step's end over a cut, {name}, in points: {with_interval(100 * gains.to_numpy())}"
        )


def policies(path):
    """The fitted rule, and the same cap alone."""
    planned = thinkclock.plan(PROBES)
    print(planned, flush=True)
    planned.save_policy(path)
    fitted = read_policy(path)
    # Where `plan` finds no gain that it can be sure of, its best guess is put to the test.
    best = planned.to_dict()["stopping"]["frontier"][-1]
    rule = FittedRule(best["budget"], best["threshold"], best["success"], best["mean_tokens"])
    if fitted.stops_when_sure:
        rule = next(each for each in reversed(fitted.frontier) if each.threshold is not None)
    print(f"Serving {rule}.", flush=True)
    return {
        "cap alone": replace(fitted, frontier=(replace(rule, threshold=None),)),
        "when sure": replace(fitted, frontier=(rule,)),
    }


async def serve(model, policy, tasks):
    """For each task: whether it is right, its tokens, and its seconds from when it got a slot."""
    governor = AsyncGovernor(model, policy)
    room = asyncio.Semaphore(AT_ONCE)

    async def ask(seed, task):
        async with room:
            return await governor.ask(replace(task.request, seed=seed), math.inf)

    start = time.perf_counter()
    replies = await asyncio.gather(*(ask(seed, task) for seed, task in enumerate(tasks)))
    sure = sum(reply.stopped_by == "sure" for reply in replies)
    print(f"  all done in {time.perf_counter() - start:.0f} s; {sure} stopped when sure")
    grader = load_grader("number")
    rows = []
    for reply, task in zip(replies, tasks, strict=True):
        grade = await grader(FinalAnswer(reply.answer), task)
        rows.append((grade.correct, reply.output_tokens, reply.seconds))
    return np.array(rows, float).T


def with_interval(values):
    low, high = t_interval(values)
    return f"{values.mean():.1f} ({low:.1f} to {high:.1f})"


async def main():
    compare_cuts()
    ways = policies(results_folder("live_stopping") / "policy.json")
    tasks = load_tasks(str(GSM8K), 2 * TASKS, 0, None).with_system(SYSTEM).tasks[TASKS:]
    model = MODEL.open()
    results = []
    for way, policy in ways.items():
        print(way, flush=True)
        right, tokens, seconds = await serve(model, policy, tasks)
        results.append(np.array([100 * right, tokens, seconds]))
        low, high = interval(right)
        print(f"  right {right.mean():.1%} ({low:.1%} to {high:.1%})")
        print(f"  tokens {with_interval(tokens)}; seconds {with_interval(seconds)}", flush=True)
    for name, change in zip(("points", "tokens", "seconds"), results[1] - results[0], strict=True):
        print(f"The rule's change in {name}: {with_interval(change)}")


if __name__ == "__main__":
    if not GSM8K.exists():
        print(f"Skipped: {GSM8K} is not there.")
        sys.exit()
    asyncio.run(main())
