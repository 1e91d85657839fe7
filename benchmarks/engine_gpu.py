"""The embedded engine on a GPU, beside transformers' own `generate`, at 1 and 32 streams.

The network has the shape of SmolLM3-3B and random weights, so nothing has to be downloaded.
"""

import asyncio
import sys
import tempfile
import time

import numpy as np
import torch
import transformers
from torch.nn.attention import sdpa_kernel

from benchmarks.common import figure
from thinkclock.models.embedded.engine import Engine, Generation
from thinkclock.models.embedded.network import ATTENTION_KERNELS

PROMPT_TOKENS = 256
NEW_TOKENS = 128


def through_engine(engine, prompts):
    async def read(ids):
        generation = Generation(list(ids), 0, NEW_TOKENS, 0.6, np.random.default_rng(0))
        return [token async for token in engine.generate(generation)]

    async def read_all():
        await asyncio.gather(*map(read, prompts))

    asyncio.run(read_all())


def through_generate(network, prompts):
    ids = torch.tensor(prompts, device="cuda")
    sampling = {"do_sample": True, "temperature": 0.6, "top_k": 0}
    with sdpa_kernel(ATTENTION_KERNELS):  # which speeds it up as much as it does the engine
        network.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS, **sampling
        )


def tokens_a_second(way, runner, prompts):
    # This loads the kernels. The timed lengths are then still new, as most are in serving.
    way(runner, [prompt[:8] for prompt in prompts])
    started_s = time.perf_counter()
    way(runner, prompts)
    return len(prompts) * NEW_TOKENS / (time.perf_counter() - started_s)


def main():
    if not torch.cuda.is_available():
        print("Skipped: there is no CUDA GPU.")
        sys.exit()
    with torch.device("cuda"):
        config = transformers.SmolLM3Config(eos_token_id=None)
        network = transformers.SmolLM3ForCausalLM(config).to(torch.bfloat16).eval()
    with tempfile.TemporaryDirectory() as folder:
        network.save_pretrained(folder)
        engine = Engine(folder, None)
    print(f"{engine.network.hardware}; batched attention: {engine.network.rewinds}")
    for streams in (1, 32):
        prompts = np.random.default_rng(0).integers(20_000, size=(streams, PROMPT_TOKENS)).tolist()
        ours = tokens_a_second(through_engine, engine, prompts)
        theirs = tokens_a_second(through_generate, network, prompts)
        figure(
            f"At {streams}: {ours:.0f} tokens a second over generate's {theirs:.0f}", ours / theirs
        )


if __name__ == "__main__":
    main()
