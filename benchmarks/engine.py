"""The embedded engine beside transformers' own `generate`, on SmolLM3-3B, at 1 and 32 streams.

Each way runs in a process of its own, so that its peak memory is its own. It needs 15 GB.
"""

import asyncio
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch
import transformers

from benchmarks.common import figure
from thinkclock.models.embedded.engine import Engine, Generation
from thinkclock.models.embedded.network import Feed, Slot

MODEL = "HuggingFaceTB/SmolLM3-3B"
STREAMS = (1, 32)
PROMPT_TOKENS = 8
NEW_TOKENS = {1: 33, 32: 9}
"""By the number of streams. The first token is left out of the speed, with the prompt."""


def prompts(streams):
    return np.random.default_rng(streams).integers(1000, 20_000, (streams, PROMPT_TOKENS)).tolist()


def speed(streams, step_times_s):
    """Tokens a second over all the streams, from the moment at which each step ended."""
    return streams / np.median(np.diff(step_times_s))


def peak_gb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def through_generate(dtype):
    network = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    speeds = {}
    for streams in STREAMS:
        times_s = []

        def note_time(_, scores, times_s=times_s):
            times_s.append(time.perf_counter())
            return scores

        ids = torch.tensor(prompts(streams))
        network.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            min_new_tokens=NEW_TOKENS[streams],
            max_new_tokens=NEW_TOKENS[streams],
            logits_processor=[note_time],
        )
        speeds[streams] = speed(streams, times_s)
    return speeds, peak_gb()


def through_engine(precision):
    engine = Engine(MODEL, precision)
    engine.network.end_ids = set()

    async def times_of(ids, new_tokens):
        generation = Generation(ids, 0, new_tokens, 0, np.random.default_rng(0))
        return [time.perf_counter() async for _ in engine.generate(generation)]

    async def run(streams):
        readers = (times_of(ids, NEW_TOKENS[streams]) for ids in prompts(streams))
        first, *_ = await asyncio.gather(*readers)
        return speed(streams, first)

    speeds = {streams: asyncio.run(run(streams)) for streams in STREAMS}
    peak = peak_gb()
    for streams in STREAMS:
        print(f"  in the linear layers at {streams}: {linear_share(engine.network, streams):.0%}")
    return speeds, peak


def linear_share(network, streams):
    """The share of a step that goes on multiplying by the weights, which no scheduler can save."""
    feeds = [Feed(Slot(), [1000]) for _ in range(streams)]
    network.step(feeds)
    with torch.profiler.profile() as profile:
        start = time.perf_counter()
        network.step(feeds)
        step_s = time.perf_counter() - start
    linear = [each for each in profile.key_averages() if "linear" in each.key]
    return sum(each.cpu_time_total for each in linear) / 1e6 / step_s


def alone(name, way, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        speeds, peak = process.submit(way, *arguments).result()
    rates = ", ".join(f"{rate:.2f} at {streams}" for streams, rate in speeds.items())
    print(f"{name}: tokens a second {rates}; peak {peak:.1f} GB", flush=True)
    return speeds, peak


if __name__ == "__main__":
    ours = {t: alone(f"thinkclock, {t}", through_engine, t) for t in ("float16", "int8")}
    theirs = [alone(f"generate, {t}", through_generate, t)[0] for t in ("bfloat16", "float32")]
    for precision, (our_speeds, our_peak_gb) in ours.items():
        for streams in STREAMS:
            ratio = our_speeds[streams] / max(speeds[streams] for speeds in theirs)
            figure(f"{precision}: times as fast as the better, at {streams}", ratio, at_least=1.5)
        figure(f"{precision}: peak GB", our_peak_gb, at_most=12)
