"""Stopping when sure beside a fixed budget at equal tokens, through the real proxy.

A server replays public traces in real time, and counts what it writes. Each policy is fitted on
half of the tasks, and serves the first attempt at each of the others.
"""

import asyncio
import sys
from collections import Counter

import httpx2
import numpy as np

import thinkclock
from benchmarks.common import figure, results_folder, server
from benchmarks.traces import folds
from tests.replayed import Replaying, is_right
from tests.scripted import serving
from thinkclock.planning.estimators import interval, t_interval

MODELS = {"qwen3-8b": 8, "r1-distill-qwen-32b": None}
"""With the points that each has to gain."""
MEAN_TOKENS = (1500, 2000)
AT_ONCE = 32
TOKEN_S = 0.002
CHUNK_TOKENS = 32


async def ask_all(url, prompts):
    """Whether the proxy's answer to each prompt is right."""
    room = asyncio.Semaphore(AT_ONCE)
    async with httpx2.AsyncClient(timeout=600) as client:

        async def ask(prompt):
            body = {"model": "m", "messages": [{"role": "user", "content": prompt}]}
            async with room:
                reply = await client.post(f"{url}/v1/chat/completions", json=body)
            return is_right(reply.json()["choices"][0]["message"]["content"])

        return await asyncio.gather(*map(ask, prompts))


def through_proxy(recordings, policy):
    """Each request's verdict, and all the tokens that the server wrote."""
    upstream = Replaying(recordings, TOKEN_S, chunk_tokens=CHUNK_TOKENS)
    with serving(upstream.app()) as upstream_url:
        command = ["serve", "--model", "vllm:m", "--base-url", f"{upstream_url}/v1"]
        command += ["--policy", policy, "--port"]
        with server(sys.executable, "-m", "thinkclock", *command) as (_, url):
            verdicts = asyncio.run(ask_all(url, list(recordings)))
    return verdicts, Counter(upstream.written)


def best_fixed(recordings, mean_tokens):
    """The verdicts under the best budget that spends no more, or is the first to spend more."""
    options = []
    for budget in range(64, 8192, 64):
        lengths = [min(budget, each.length) for each in recordings]
        rows = [each.cut_after(length) for each, length in zip(recordings, lengths, strict=True)]
        options.append((np.array([row.correct for row in rows], float), budget))
        if np.mean(lengths) + np.mean([row.answer_tokens for row in rows]) >= mean_tokens:
            break
    return max(options, key=lambda option: option[0].mean())


def compare(model, both_folds, mean_tokens, out):
    verdicts = []
    recordings = []
    written = Counter()
    for fold in both_folds:
        thinkclock.plan(fold.table, mean_tokens=mean_tokens).save_policy(out / "policy.json")
        first_attempts = {name: each for name, each in fold.held_out.items() if name[-1] == "0"}
        served, tokens = through_proxy(first_attempts, out / "policy.json")
        verdicts += served
        recordings += first_attempts.values()
        written += tokens

    right = np.array(verdicts, float)
    spent = written.total() / len(right)
    fixed, budget = best_fixed(recordings, spent)
    low, high = interval(right)
    print(
        f"{model} within {mean_tokens}: {right.mean():.1%} ({low:.1%} to {high:.1%}) of "
        f"{len(right)} on {spent:.0f} tokens, {written['probes'] / written.total():.1%} in probes; "
        f"a budget of {budget} gets {fixed.mean():.1%}"
    )
    low, high = t_interval(100 * (right - fixed))
    gain = 100 * (right - fixed).mean()
    figure(f"  gain in points ({low:.1f} to {high:.1f})", gain, at_least=MODELS[model])


if __name__ == "__main__":
    out = results_folder("stopping")
    for model in MODELS:
        both_folds = folds(model)
        for mean_tokens in MEAN_TOKENS:
            compare(model, both_folds, mean_tokens, out)
