"""The embedded engine on a GPU. The weights are random, so that nothing has to be downloaded."""

import asyncio

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import thinkclock
from thinkclock.models.embedded.engine import Engine, Generation

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")

NEW_TOKENS = 24


def save_model(folder, dtype):
    """A small network of SmolLM3's architecture, with a tokenizer of single bytes."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {character: index for index, character in enumerate(alphabet)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)

    torch.manual_seed(0)
    config = transformers.SmolLM3Config(
        vocab_size=len(vocabulary),
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=4,
        num_attention_heads=8,
        num_key_value_heads=2,
        initializer_range=0.1,  # large enough for each token to depend on those before
        tie_word_embeddings=False,
        pad_token_id=None,
        bos_token_id=None,
        eos_token_id=None,
    )
    transformers.SmolLM3ForCausalLM(config).to(dtype).save_pretrained(folder)
    return str(folder)


def test_a_batch_and_a_reused_prefix_give_the_tokens_of_transformers_own_generate(tmp_path):
    folder = save_model(tmp_path, torch.float32)
    engine = Engine(folder, "float32")
    assert (engine.network.device, engine.network.rewinds) == ("cuda", True)
    prompts = [np.random.default_rng(n).integers(256, size=n).tolist() for n in (3, 40, 300, 700)]

    async def generate(ids):
        generation = Generation(list(ids), len(ids), NEW_TOKENS, 0, np.random.default_rng(0))
        return [token async for token in engine.generate(generation)]

    async def work():
        replies = await asyncio.gather(*map(generate, prompts))
        prompts.append(prompts[2] + replies[2][:5] + [1, 2, 3])
        return [*replies, await generate(prompts[-1])]

    replies = asyncio.run(work())
    network = transformers.AutoModelForCausalLM.from_pretrained(folder).cuda()
    for prompt, reply in zip(prompts, replies, strict=True):
        ids = torch.tensor([prompt], device="cuda")
        expected = network.generate(ids, do_sample=False, max_new_tokens=NEW_TOKENS)
        assert reply == expected[0, len(prompt) :].tolist()
        assert len(set(reply)) > 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_in_half_precision_it_still_batches_and_an_answer_can_be_forced(tmp_path, dtype):
    folder = save_model(tmp_path, dtype)
    assert Engine(folder, None).network.rewinds
    with thinkclock.Governor(f"local:{folder}") as governor:
        reply = governor.ask("What is 17 * 23?", None, max_tokens=200)
    assert (reply.forced, reply.stopped_by, reply.calls) == (True, "budget", 2)


def test_int8_is_refused_with_the_name_of_the_gpu(tmp_path):
    with pytest.raises(thinkclock.InputError, match=torch.cuda.get_device_name()):
        Engine(save_model(tmp_path, torch.bfloat16), "int8")
