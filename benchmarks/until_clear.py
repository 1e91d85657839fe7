"""Tokens that `--until-clear` spends, and what its choice loses, beside the full grid.

A population is pass^3 by task and budget, with the thinking and answer tokens of each attempt.
Both ways share traces. A choice is scored on the whole population.
"""

import numpy as np
import polars as pl

from benchmarks.common import CHAINS, figure
from thinkclock.planning.racing import ROUND_TASKS, Race
from thinkclock.planning.simulator import parse_curve

BUDGETS = np.array([32, 64, 128, 256, 512, 1024, 2048])
CURVES = ("saturating:192", "plateau:192,0.6", "overthinking:192,256")
REPEATS, ANSWER_TOKENS = 100, 8
CHAINS_DEADLINE_S = 13


def simulated(curve, timed, tasks=20_000):
    """Tasks differ in difficulty. If `timed`, each has 2 to 12 s, at 20 ms a token."""
    rng = np.random.default_rng(0)
    accuracy = parse_curve(curve).accuracy(BUDGETS / rng.lognormal(0, 1, (tasks, 1)))
    right = (rng.random((tasks, 3, 1)) < accuracy[:, None]).all(axis=1)
    in_time = rng.uniform(2, 12, (tasks, 1)) >= (BUDGETS + ANSWER_TOKENS) * 0.02 * timed
    thinking = np.broadcast_to(BUDGETS, (tasks, 3, len(BUDGETS)))
    return (right & in_time).astype(float), thinking, np.broadcast_to(ANSWER_TOKENS, thinking.shape)


def measured():
    trials = pl.read_csv(CHAINS).sort("task", "attempt", "budget")
    right, seconds, thinking, output = (
        trials[name].to_numpy().reshape(trials["task"].n_unique(), 3, -1)
        for name in ("correct", "seconds", "thinking_tokens", "output_tokens")
    )
    passed = (right & (seconds <= CHAINS_DEADLINE_S)).all(axis=1)
    return passed.astype(float), thinking, output - thinking


def compare(name, population, count, **target):
    scores, thinking, answers = population
    rng, truth, outcomes = np.random.default_rng(1), scores.mean(axis=0), []

    def cost(tasks, alive):
        cuts = thinking[tasks][..., alive]
        distinct = np.diff(cuts, prepend=-1) > 0
        return cuts.max(axis=2).sum() + (answers[tasks][..., alive] * distinct).sum()

    for _ in range(REPEATS):
        order = rng.choice(len(scores), count, replace=count > len(scores))
        race, spent = Race(len(truth)), 0
        for batch in np.split(order, range(ROUND_TASKS, count, ROUND_TASKS)):
            spent += cost(batch, race.alive)
            race.add(scores[batch])
            if race.clear:
                break
        lost = truth[scores[order].mean(axis=0).argmax()] - truth[race.leader]
        outcomes.append((spent / cost(order, slice(None)), 100 * lost))
    share, points = np.mean(outcomes, axis=0)
    figure(
        f"{name}, {count} tasks: loses {points:.2f} points; share of output tokens", share, **target
    )


for count in (100, 500):
    for timed in (True, False):
        for curve in CURVES:
            name = f"{curve} {'under deadlines' if timed else 'paused'}"
            compare(name, simulated(curve, timed), count, at_most=0.5)
compare("chains, replayed", measured(), 42, at_most=0.5)
compare("chains, resampled", measured(), 500, at_most=0.5)
