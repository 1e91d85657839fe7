"""Probes fall at the ends of steps, however many tokens a chunk holds."""

import asyncio
from dataclasses import dataclass, field

from hypothesis import given
from hypothesis import strategies as st

from tests.scripted import in_virtual_time
from thinkclock.core.budgets import BOXED_PREFIX, Ending
from thinkclock.core.chat import Request
from thinkclock.core.reply import End, split_into_lines
from thinkclock.models.protocol import Answer, Model, Thinking
from thinkclock.thinking.forcing import Forcing
from thinkclock.thinking.loop import LoopSettings, ThinkingLoop
from thinkclock.thinking.rules import TokenCap


@dataclass
class Rechunked(Model):
    """Thinks the given tokens, so many to a chunk. It is sure once it has read `sure_from`."""

    tokens: list
    tokens_a_chunk: int
    sure_from: int
    probed: list = field(default_factory=list)
    name: str = "m"

    async def stream(self, call):
        if call.thought is not None:
            self.probed.append(call.thought)
            is_sure = len(call.thought) >= len("".join(self.tokens[: self.sure_from]))
            yield Answer("1}", 1, so_far=End(logprobs=(-0.01 if is_sure else -2,)))
            return
        for start in range(0, len(self.tokens), self.tokens_a_chunk):
            chunk = self.tokens[start : start + self.tokens_a_chunk]
            await asyncio.sleep(0.02 * len(chunk))
            yield Thinking("".join(chunk), len(chunk))
        yield End()


def is_sure(probes):
    return probes[-1].confidence > 0.9


def probed_thoughts(tokens, tokens_a_chunk, sure_from):
    """What each probe was handed. The last is where the thinking stopped."""
    model = Rechunked(tokens, tokens_a_chunk, sure_from)
    forcing = Forcing(ending=Ending.BRIEF, brief_prefix=BOXED_PREFIX)
    settings = LoopSettings(cutoff=TokenCap(10_000), forcing=forcing, stop_rule=lambda: is_sure)
    in_virtual_time(ThinkingLoop(model, Request.of_prompt("?"), settings).run())
    return model.probed


@given(st.lists(st.integers(1, 60), min_size=8, max_size=20), st.sampled_from([4, 16]))
def test_the_same_steps_are_probed_and_the_same_one_stops_the_thinking(steps, tokens_a_chunk):
    tokens = [token for words in steps for token in [*[" word"] * words, ".\n\n"]]
    tokens += [" on"] * 40
    at_one = probed_thoughts(tokens, 1, sure_from=200)
    assert probed_thoughts(tokens, tokens_a_chunk, sure_from=200) == at_one
    assert all(thought.endswith("\n\n") for thought in at_one[:-1])


@given(st.text("a 1.\n", min_size=1), st.integers(1, 20))
def test_the_lines_of_a_chunk_add_up_to_it(text, tokens):
    lines, shares = zip(*split_into_lines(text, tokens), strict=True)
    assert ("".join(lines), sum(shares)) == (text, tokens)
    assert min(shares) >= 1
