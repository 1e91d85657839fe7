"""The engine gives the same tokens when its libraries' private interfaces are gone or changed."""

import asyncio
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from thinkclock.models.embedded import internals
from thinkclock.models.embedded.engine import Engine, Generation

PROMPTS = ["The capital of France is", "1, 2, 3, 4,"]


def tokens_of(engine, model):
    """Greedy tokens for a batch of prompts, and then for one that takes up the first midway."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)

    async def generate(ids):
        generation = Generation(list(ids), len(ids), 8, 0, np.random.default_rng(0))
        return [token async for token in engine.generate(generation)]

    async def work():
        prompts = [tokenizer.encode(prompt) for prompt in PROMPTS]
        replies = await asyncio.gather(*map(generate, prompts))
        return [*replies, await generate(prompts[0] + replies[0][:3])]

    return asyncio.run(work())


@pytest.fixture(scope="module")
def usual_tokens(small_model):
    engine = Engine(small_model, None)
    assert engine.network.rewinds
    return tokens_of(engine, small_model)


def gone(*_):
    raise AttributeError("no such attribute")


def test_without_any_private_interface_it_gives_the_same_tokens(
    small_model, usual_tokens, monkeypatch
):
    monkeypatch.setattr(torch.ops, "quantized", SimpleNamespace())
    monkeypatch.setattr(internals, "layer_index", gone)
    name_in_use = internals.attention_in_use
    nameless = SimpleNamespace(config=SimpleNamespace())
    monkeypatch.setattr(internals, "attention_in_use", lambda _: name_in_use(nameless))

    engine = Engine(small_model, None)
    assert (engine.network.rewinds, engine.network.packed) == (False, False)
    assert tokens_of(engine, small_model) == usual_tokens


def test_when_they_silently_mean_something_else_it_gives_the_same_tokens(
    small_model, usual_tokens, monkeypatch
):
    changed = SimpleNamespace(
        linear_prepack_fp16=lambda weight, bias: weight,
        linear_dynamic_fp16=lambda inputs, weight: -inputs @ weight.T,
    )
    monkeypatch.setattr(torch.ops, "quantized", changed)
    monkeypatch.setattr(internals, "layer_index", lambda _: 0)

    engine = Engine(small_model, None)
    assert (engine.network.rewinds, engine.network.packed) == (False, False)
    assert tokens_of(engine, small_model) == usual_tokens


@pytest.mark.skipif(
    "fbgemm" not in torch.backends.quantized.supported_engines, reason="this CPU has no FBGEMM"
)
def test_weights_are_packed_where_torch_can():
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.Linear(32, 8))
    layers.requires_grad_(False)
    inputs = torch.randn(3, 64)
    expected = layers(inputs)

    assert internals.pack_weights(layers, "float16")
    assert list(layers.parameters()) == []
    assert torch.allclose(layers(inputs), expected, atol=1e-2)


def test_int8_keeps_the_small_channels_beside_an_outlier():
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(256, 32)).requires_grad_(False)
    # As in a language model, one channel is huge and its weights are tiny.
    layers[0].weight[:, 7] /= 100
    inputs = torch.randn(1, 5, 256)
    inputs[..., 7] = 100
    expected = layers(inputs)
    level = 100 / 127
    plainly_rounded = layers((inputs / level).round() * level)
    if not internals.pack_weights(layers, "int8"):
        pytest.skip("this CPU cannot compute in int8")
    assert (layers(inputs) - expected).norm() < (plainly_rounded - expected).norm() / 3


def test_a_failure_while_a_job_joins_reaches_every_reader(small_model, monkeypatch):
    engine = Engine(small_model, None)

    def out_of_memory(*_):
        raise RuntimeError("out of memory")

    async def generate():
        generation = Generation([10, 11, 12], 0, 2, 0, np.random.default_rng(0))
        return [token async for token in engine.generate(generation)]

    async def work():
        readers = asyncio.gather(generate(), generate(), return_exceptions=True)
        return await asyncio.wait_for(readers, timeout=60)

    monkeypatch.setattr(engine.network, "adopt", out_of_memory)
    assert list(map(str, asyncio.run(work()))) == ["out of memory"] * 2
