"""The planner beside plain-Python loops that compute the same figures, and on large files."""

import hashlib
import os
import random
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from math import comb
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

import thinkclock
from benchmarks.common import BUDGETS, figure, timed
from thinkclock.planning import study
from thinkclock.planning.simulator import Simulator


def deadline_of(task):
    return (
        2 + 10 * int(hashlib.sha256(f"deadline:{task}".encode()).hexdigest()[:8], 16) / 0xFFFFFFFF
    )


def plain_grid(deadline):
    grid = []
    for wall in study.WALLS:
        for budget in study.GRID:
            total = 0.0
            for task in range(study.TASKS):
                if budget * wall.latency_s <= deadline(task):
                    total += budget / (budget + 192)
            grid.append((total / study.TASKS) ** 3)
    return grid


def plain_cold_grid():
    return plain_grid([deadline_of(task) for task in range(study.TASKS)].__getitem__)


def our_grid():
    question, budgets = study.question(study.WALLS), np.array(study.GRID, dtype=float)
    simulator = Simulator(study.CURVE)
    return [simulator.pass_k(budgets, wall, question, 3) for wall in study.WALLS]


def our_cold_grid():
    study.uniforms.cache_clear()
    return our_grid()


def grid():
    stored = [deadline_of(task) for task in range(study.TASKS)]
    plain_cold_s, expected = timed(plain_cold_grid, 20)
    stored_s, _ = timed(partial(plain_grid, stored.__getitem__), 20)
    ours_s, found = timed(our_grid, 200)
    cold_s, _ = timed(our_cold_grid, 20)
    assert np.allclose(np.ravel(found), expected)
    print(
        f"13 x 4 grid: {ours_s * 1e6:.0f} us, or {cold_s * 1e3:.2f} ms with hashing the deadlines"
    )
    figure("  speed-up, both hashing once inside the timing", plain_cold_s / cold_s, at_least=300)
    figure("  speed-up, both hashed before", stored_s / ours_s, at_least=300)


def trials(count):
    rng, tasks = np.random.default_rng(0), -(-count // (3 * len(BUDGETS)))
    task, budget, attempt = (a.ravel() for a in np.meshgrid(np.arange(tasks), BUDGETS, range(3)))
    correct = rng.random(len(task)) < budget / (budget + rng.lognormal(4, 1, tasks)[task])
    seconds = 0.5 + 0.027 * budget * rng.lognormal(0, 0.2, len(task))
    columns = {"task": task, "budget": budget, "attempt": attempt}
    tokens = {"prompt_tokens": rng.integers(50, 500, len(task)), "output_tokens": budget + 10}
    return pl.DataFrame(columns | {"correct": correct, "seconds": seconds} | tokens)


def plain_plan(rows, resamples):
    passes = defaultdict(lambda: dict.fromkeys(BUDGETS, 0))
    for task, budget, _, correct, seconds, *_ in rows:
        passes[task][budget] += correct and seconds <= 5
    scores = [[comb(task[budget], 3) for task in passes.values()] for budget in BUDGETS]
    rng, tasks, unseen_scores = random.Random(0), range(len(passes)), []
    for _ in range(resamples):
        drawn = rng.choices(tasks, k=len(tasks))
        chosen = max(scores, key=lambda column: sum(column[task] for task in drawn))
        unseen = set(tasks) - set(drawn)
        unseen_scores.append(sum(chosen[task] for task in unseen) / len(unseen))
    return max(map(sum, scores)) / len(tasks), sum(unseen_scores) / resamples


def million():
    large = trials(1_000_000)
    plan = partial(thinkclock.plan, deadline="5s", price="1,4")
    large_s, result = timed(lambda: plan(large), 3)
    assert result.table.select("mean_cost", "p95_seconds").null_count().row(0) == (0, 0)
    plain_s, expected = timed(partial(plain_plan, large.rows(), 2000))
    assert np.allclose(result.best.select("pass_k", "expected").row(0), expected, atol=1e-3)
    print(f"1 million trials, 2,000 resamples: {large_s:.2f} s; plain Python {plain_s:.1f} s")
    figure("  speed-up", plain_s / large_s, at_least=8)


def write_trials(count, path):
    trials(count).write_csv(path)


def plan_file(path, *flags):
    """The peak memory in GB, and the CPU seconds, of the command in a process of its own."""
    command = [sys.executable, "-m", "thinkclock", "plan", path, *flags]
    command += ["--deadline", "5s", "--price", "1,4"]
    quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    _, status, usage = os.wait4(
        os.posix_spawn(sys.executable, command, os.environ, file_actions=quiet), 0
    )
    assert status == 0
    return usage.ru_maxrss * 1024 / 1e9, usage.ru_utime + usage.ru_stime


def files():
    with TemporaryDirectory() as folder:
        small, large = Path(folder, "small.csv"), Path(folder, "large.csv")
        # A process inherits its parent's peak memory, so this one must not hold the trials.
        with ProcessPoolExecutor(1, get_context("spawn")) as writer:
            list(writer.map(write_trials, (1_000_000, 10_000_000), (small, large)))
        small_gb, small_s = plan_file(small)
        _, report_s = plan_file(small, "--report", Path(folder, "report.html"))
        large_gb, large_s = plan_file(large)
    print(f"1 million trials from CSV: {small_gb:.2f} GB, {small_s:.1f} s of CPU")
    figure("  with a report, CPU seconds", report_s, at_most=10)
    print(f"10 million trials from CSV: {large_s:.1f} s of CPU")
    figure("  peak memory of the process, GB", large_gb, at_most=1)
    figure("  CPU for ten times the trials", large_s / small_s, at_most=12)


if __name__ == "__main__":
    grid()
    files()
    million()
