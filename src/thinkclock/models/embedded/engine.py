"""The embedded engine: many sequences generated in one batch, each with its own KV cache."""

import asyncio
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax
from torch import Tensor

from thinkclock.models.embedded.network import Feed, Network, Slot

MAX_BATCH = 32
_PREFILL_TOKENS = 256
"""A prompt is read this many tokens a step, so that it holds up the other calls only briefly."""
_READER_TURNS = 3
"""The event loop iterations that readers get after a step, to cancel or to send a next call."""


@dataclass(eq=False)
class Generation:
    """One request for tokens, and its progress.

    Attributes:
        ids: The prompt. Each token that is generated is added to it.
        reusable: How many of the prompt's first tokens may come from the cache.
        max_tokens: How many more tokens may be generated.
        temperature: The temperature of sampling; 0 always takes the likeliest token.
        rng: The generation's own random generator, so that the rest of the batch cannot affect it.
        logprobs: If it is a list, the logarithm of each new token's probability is added to it.
        picture_inputs: What a vision model's processor has made of the prompt's pictures.
        tokens: The way from the engine to the reader: each token, then None or an error.
        done: Whether the generation has ended, or its reader has hung up.
    """

    ids: list[int]
    reusable: int
    max_tokens: int
    temperature: float
    rng: np.random.Generator
    logprobs: list[float] | None = None
    picture_inputs: dict[str, Tensor] = field(default_factory=dict)
    tokens: asyncio.Queue[int | Exception | None] = field(default_factory=asyncio.Queue)
    done: bool = False


class Engine:
    """Continuous batching: a call joins the batch at the next step, and leaves with its reader.

    A slot keeps its cache after its call has left, so a later call with the same prefix reads only
    what is new.

    Args:
        name: The network's Hugging Face name, or its folder.
        precision: The precision of its weights, as `Network` takes it.
        sees_pictures: Whether it is a vision model.

    Attributes:
        network: The loaded network.
        generated_tokens: How many tokens it has generated, for all generations together.
    """

    def __init__(self, name: str, precision: str | None, sees_pictures: bool = False) -> None:
        # One thread does all of torch's work. Each thread that does any gets its own pool of
        # workers, and pools that outnumber the cores halve each other's speed.
        self._thread = ThreadPoolExecutor(1)
        self.network = self._thread.submit(Network, name, precision, sees_pictures).result()
        self.generated_tokens = 0
        self._waiting: list[Generation] = []
        self._running: dict[Generation, Slot] = {}
        self._slots: list[Slot] = []
        self._driver: asyncio.Task[None] | None = None

    async def generate(self, generation: Generation) -> AsyncGenerator[int, None]:
        """The call's tokens as they come, with any end token. Closing this stops the call."""
        self._waiting.append(generation)
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        try:
            while True:
                token = await generation.tokens.get()
                if token is None:
                    return
                if isinstance(token, Exception):
                    raise token
                yield token
        finally:
            generation.done = True

    async def _drive(self) -> None:
        """Step the network for as long as any generation is running or waiting."""
        while self._waiting or self._running:
            try:
                self._admit()
                if self._running:
                    await self._step()
            except Exception as error:
                self._fail_all(error)
            # Let readers cancel first, or the next step would decode tokens that nobody wants.
            for _ in range(_READER_TURNS):
                await asyncio.sleep(0)

    def _fail_all(self, error: Exception) -> None:
        """Hand an error to every reader, and drop the caches, which may be half written."""
        for generation in (*self._running, *self._waiting):
            generation.tokens.put_nowait(error)
        self._running = {}
        self._waiting = []
        self._slots = []

    def _admit(self) -> None:
        """Let the calls that are done leave the batch, and as many waiting ones join as fit."""
        self._running = {
            generation: slot for generation, slot in self._running.items() if not generation.done
        }
        waiting = [generation for generation in self._waiting if not generation.done]
        room = MAX_BATCH - len(self._running)
        # Those with the least to read go first, so that a forced answer claims the slot with its
        # own trace before a new task can overwrite it.
        for generation in sorted(
            waiting[:room], key=lambda generation: len(generation.ids) - generation.reusable
        ):
            self._running[generation] = self._slot_for(generation)
        self._waiting = waiting[room:]

    def _slot_for(self, generation: Generation) -> Slot:
        """An idle slot, filled with the longest prefix of the call's prompt that any slot holds."""
        idle = [slot for slot in self._slots if slot not in self._running.values()]
        if idle:
            slot = max(idle, key=lambda each: _cached_tokens(generation, each))
        else:
            slot = Slot()
            self._slots.append(slot)
        # The slot itself comes first and so wins a tie, since rewinding is cheaper than copying.
        source = max([slot, *self._slots], key=lambda each: _cached_tokens(generation, each))
        self._thread.submit(
            self.network.adopt, slot, source, _cached_tokens(generation, source)
        ).result()
        slot.picture_inputs = generation.picture_inputs
        return slot

    async def _step(self) -> None:
        """Run one forward pass over the batch, and sample for each call whose prefill is done."""
        feeds = []
        for generation, slot in self._running.items():
            start = len(slot.ids)
            # Pixels have to be read in one pass with all the tokens that stand for them.
            end = None if slot.picture_inputs else start + _PREFILL_TOKENS
            feeds.append(Feed(slot, generation.ids[start:end]))
        logits = await asyncio.wrap_future(self._thread.submit(self.network.step, feeds))
        for (generation, slot), row in zip(self._running.items(), logits.numpy(), strict=True):
            has_read_prompt = len(slot.ids) >= len(generation.ids)
            if has_read_prompt:
                self._deliver(generation, row)

    def _deliver(self, generation: Generation, logits: NDArray[np.float32]) -> None:
        """Draw a token and hand it to a call's reader, and end the call if that was its last."""
        token = _sample(logits, generation.temperature, generation.rng)
        if generation.logprobs is not None:
            generation.logprobs.append(float(log_softmax(logits)[token]))
        self.generated_tokens += 1
        generation.ids.append(token)
        generation.max_tokens -= 1
        generation.tokens.put_nowait(token)
        if token in self.network.end_ids or generation.max_tokens <= 0:
            generation.done = True
            generation.tokens.put_nowait(None)


def common_length(first: list[int], second: list[int]) -> int:
    """The length of the prefix that two sequences share.

    >>> common_length([1, 2, 3], [1, 2, 4, 5])
    2
    """
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))


def _cached_tokens(generation: Generation, slot: Slot) -> int:
    """How many of a generation's prompt tokens can be reused from a slot's KV cache."""
    # The last token is always read, since the first new token is drawn from its logits.
    return min(
        common_length(generation.ids, slot.ids), generation.reusable, len(generation.ids) - 1
    )


def _sample(logits: NDArray[np.float32], temperature: float, rng: np.random.Generator) -> int:
    """Draw a token from softmax(logits / temperature), by inverting its cumulative weights."""
    if not temperature:
        return int(logits.argmax())
    weights = np.exp((logits - logits.max()) / temperature)  # Less the largest: no overflow.
    cumulative = weights.cumsum(dtype=np.float64)
    return int(cumulative.searchsorted(rng.random() * cumulative[-1]))
