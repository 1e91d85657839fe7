"""The episode loop beside a bare Gymnasium loop, with the same scripted agent."""

import asyncio
import json
import tracemalloc
from functools import partial

import gymnasium

from benchmarks.common import figure, timed
from thinkclock.core.time import Paused
from thinkclock.run.play.world_loop import Decision, Playthrough, play_episode
from thinkclock.worlds.gym import GymWorld, describe

STEPS = 5000


def balance(seen):
    place, speed, angle, turning = json.loads(seen.partition(": ")[2])
    return str(int(0.02 * place + 0.1 * speed + angle + 0.5 * turning > 0))


def bare(steps):
    env = gymnasium.make("CartPole-v1", max_episode_steps=steps)
    state, _ = env.reset(seed=0)
    for _ in range(steps):
        state, _, fallen, _, _ = env.step(int(balance(describe(state))))
    assert not fallen


def looped(steps):
    async def agent(seen, _):
        return Decision(balance(seen.text))

    world = GymWorld("CartPole-v1", max_episode_steps=steps)
    past = Playthrough()
    world.reset(0)
    asyncio.run(play_episode(world, agent, Paused(), past))
    assert len(past.turns) == steps


def peak(steps):
    tracemalloc.start()
    looped(steps)
    _, most = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return most


bare_s, loop_s, long_s = (
    timed(partial(*each), 5)[0] for each in [(bare, STEPS), (looped, STEPS), (looped, 10 * STEPS)]
)
name = f"a step: {loop_s / STEPS * 1e6:.0f} us, bare {bare_s / STEPS * 1e6:.0f} us; ratio"
figure(name, loop_s / bare_s, at_most=2)
figure("time for ten times the horizon", long_s / loop_s, at_most=12)
figure("memory for ten times the horizon", peak(10 * STEPS) / peak(STEPS), at_most=12)
