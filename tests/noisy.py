"""A modelled server with the noise of production, and traffic for it, to run in virtual time.

Unloaded, it writes a token in 20 ms, and each other stream adds 1%. It reads 10,000 tokens of a
prompt in a second, and has a prefix cache. A task is answered right after the thinking that it
needs, and the model would think half as long again by itself.
"""

import asyncio
import math
import random
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from thinkclock.core.budgets import Budget
from thinkclock.core.chat import Request
from thinkclock.core.policy import Policy, Step
from thinkclock.core.reply import End
from thinkclock.core.time import ModelledWall
from thinkclock.govern.outcome import DeadlineError
from thinkclock.models.protocol import Answer, Capabilities, Control, Model, ModelError, Thinking
from thinkclock.models.replayed import Batch

TOKEN_S = 0.02
PER_STREAM_S = 0.0002
FIRST_TOKEN_S = 0.2
PREFILL_TOKEN_S = 0.0001
ANSWER_TOKENS = 20
EFFORTS = {"none": 0, "low": 64, "medium": 160, "high": 360}
"""The median thinking under each label."""
DEADLINES_S = (4, 12)
REQUESTS_PER_S = 1
CYCLE_S = 1250
"""A server that restarts or slows does so once in this time."""
_DOWN_S = (300, 310)
_COLD_S = (310, 340)
_SLOW_SPELL_S = (900, 960)


@dataclass(frozen=True)
class Noise:
    """What disturbs the server. Each sigma is that of a lognormal.

    Attributes:
        stalls: The share of calls that stand still for 0.5 to 2 s, at a random token.
        burst: How many requests arrive together.
        longest_prompt: Prompts are log-uniform from 100 tokens to this.
        restarts: Whether it is down for 10 s in each cycle, and then at half speed for 30 s.
        slow_spells: Whether it is at half speed for 60 s in each cycle.
    """

    first_token_sigma: float = 0.1
    answer_sigma: float = 0.2
    stalls: float = 0.0
    burst: int = 1
    longest_prompt: int = 100
    restarts: bool = False
    slow_spells: bool = False


NOISES = {
    "calm": Noise(),
    "first tokens": Noise(first_token_sigma=0.8),
    "answers": Noise(answer_sigma=0.8),
    "stalls": Noise(stalls=0.05),
    "bursts": Noise(burst=32),
    "prompts": Noise(longest_prompt=20_000),
    "restarts": Noise(restarts=True),
    "slow spells": Noise(slow_spells=True),
    "all": Noise(0.8, 0.8, 0.05, 32, 20_000, restarts=True, slow_spells=True),
}


class Arrival(NamedTuple):
    at_s: float
    deadline_s: float
    seed: int
    prompt_tokens: int

    @property
    def request(self):
        return Request.of_prompt(f"{self.seed} ".ljust(4 * self.prompt_tokens, "."))


def arrivals(noise, count, seed=0, deadlines_s=DEADLINES_S):
    """Requests at random moments. Those of a burst come within 5 ms."""
    rng = random.Random(seed)
    burst_at_s = 0.0
    for number in range(count):
        if number % noise.burst == 0:
            burst_at_s += rng.expovariate(REQUESTS_PER_S / noise.burst)
        prompt_tokens = round(100 * (noise.longest_prompt / 100) ** rng.random())
        at_s = burst_at_s + rng.uniform(0, 0.005)
        yield Arrival(at_s, rng.uniform(*deadlines_s), rng.getrandbits(48), prompt_tokens)


class NoisyServer(Model):
    """Its draws depend only on the request, so every way of serving meets the same ones."""

    name = "m"

    def __init__(self, noise, control, chunk_tokens=8):
        self.capabilities = Capabilities(controls=(control,))
        if control is Control.HANDOVER:
            self.capabilities = Capabilities(controls=(Control.EFFORT,), is_hosted=True)
        self.noise = noise
        self.chunk_tokens = chunk_tokens
        self.batch = Batch(TOKEN_S, PER_STREAM_S)
        self.is_down = False

    async def run_cycles(self):
        """Go through its restarts and slow spells, until cancelled."""
        spans = [_DOWN_S, _COLD_S] * self.noise.restarts + [_SLOW_SPELL_S] * self.noise.slow_spells
        now = asyncio.get_running_loop().time
        cycle_s = 0
        while spans:
            for span in spans:
                await asyncio.sleep(cycle_s + span[0] - now())
                self.is_down = span is _DOWN_S
                self.batch.slow_down(2)
                await asyncio.sleep(cycle_s + span[1] - now())
                self.is_down = False
                self.batch.slow_down(1)
            cycle_s += CYCLE_S

    async def stream(self, call):
        prompt = call.request.chat[0].text
        given = call.given_thinking or ""
        seed = int(prompt[: prompt.index(" ")])
        task = random.Random(seed)
        needed = task.lognormvariate(math.log(200), 0.8)
        answer_tokens = math.ceil(ANSWER_TOKENS * task.lognormvariate(0, self.noise.answer_sigma))
        budget = call.budget.tokens
        if call.budget.label is not None:
            budget = round(EFFORTS[call.budget.label] * task.lognormvariate(0, 0.2))
        thinking = 0
        if call.may_think:
            thinking = round(min(1.5 * needed, math.inf if budget is None else budget))

        # A forced answer is a call of its own, with its own luck, and finds its prompt cached.
        luck = random.Random(seed + 1 + bool(given))
        wait_s = FIRST_TOKEN_S * luck.lognormvariate(0, self.noise.first_token_sigma)
        if not call.thought:  # a handover reads it all again
            wait_s += PREFILL_TOKEN_S * len(prompt) / 4
        stall_at = math.inf
        if luck.random() < self.noise.stalls:
            stall_at = luck.uniform(0, thinking + answer_tokens)

        word = "right" if thinking + len(given) >= needed else "wrong"
        chunks = [Thinking("w" * size, size) for size in self._sizes(thinking)]
        chunks += [Answer(word, size) for size in self._sizes(answer_tokens)]
        self._fail_if_down()
        await asyncio.sleep(wait_s * self.batch.slowdown)
        self.batch.change_streams(+1)
        try:
            origin = self.batch.progress() - 1
            written = 0
            for chunk in chunks:
                written += chunk.tokens
                if written > stall_at:
                    stall_at = math.inf
                    origin += luck.uniform(0.5, 2) / TOKEN_S
                await self.batch.reach(origin + written)
                self._fail_if_down()
                yield chunk
        finally:
            self.batch.change_streams(-1)
        yield End(thinking_tokens=thinking, output_tokens=thinking + answer_tokens)

    def _sizes(self, tokens):
        """The tokens of each chunk. The first has one, so that its time is a first token's."""
        rest = range(tokens - 1, 0, -self.chunk_tokens)
        return [1] * bool(tokens) + [min(left, self.chunk_tokens) for left in rest]

    def _fail_if_down(self):
        if self.is_down:
            raise ModelError("The server is restarting.", 503)


def calm_policy(control):
    """What a team would have measured on the calm server: it knows nothing of the noise."""

    def step(budget, tokens):
        typical_s = FIRST_TOKEN_S + (tokens + ANSWER_TOKENS) * TOKEN_S
        return Step(typical_s * 1.1, budget, typical_s, typical_s * 1.25)

    steps = [Step(0, Budget(1024), 0, 0)]
    if control is Control.EFFORT:
        steps = [step(Budget(label=label), tokens) for label, tokens in EFFORTS.items()]
    speed = ModelledWall(TOKEN_S, FIRST_TOKEN_S)
    named = control if control is Control.HANDOVER else None  # no model offers it by itself
    return Policy(tuple(steps), speed=speed, answer_tokens=28, control=named)


class Score(NamedTuple):
    """The shares of the requests that were not on time, and that were right and on time."""

    missed: float
    right: float


async def score(server, traffic, ask):
    """Send the traffic. `ask` gives an answer that came in time, or else None.

    Requests that fail because the server is down are left out.
    """
    counts = Counter()

    async def one(arrival):
        try:
            answer = await ask(arrival)
        except (DeadlineError, TimeoutError):
            answer = None
        except ModelError as error:
            if error.status == 503:
                return
            raise
        counts["missed" if answer is None else "right" if "right" in answer else "wrong"] += 1

    now = asyncio.get_running_loop().time
    cycles = asyncio.create_task(server.run_cycles())
    async with asyncio.TaskGroup() as requests:
        for arrival in sorted(traffic):
            await asyncio.sleep(arrival.at_s - now())
            requests.create_task(one(arrival))
    cycles.cancel()
    return Score(counts["missed"] / counts.total(), counts["right"] / counts.total())


def through(governor):
    """The `ask` of a governor."""

    async def ask(arrival):
        reply = await governor.ask(arrival.request, arrival.deadline_s)
        return None if reply.late else reply.answer

    return ask
