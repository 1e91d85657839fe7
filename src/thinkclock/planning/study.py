"""The reference study, recomputed with the general clocks and estimators, and its claims checked.

docs/research.md describes the study, and what was found here.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np

from thinkclock.core.deadlines import Deadline, Deadlines, Exponential, Lognormal, Observed, Uniform
from thinkclock.core.reply import Floats
from thinkclock.core.time import Clock, ModelledWall, Paused, TokenClock
from thinkclock.planning.estimators import chain, pass_all
from thinkclock.planning.results import Comparison, Plan, Question
from thinkclock.planning.simulator import Curve, Overthinking, Plateau, Saturating, Simulator
from thinkclock.planning.timing import Draws

HOLDS = "Holds"

# The study's own settings.
TASKS = 2000
K = 3
CURVE = Saturating(192)
GRID = (16, 32, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048)
WALLS = tuple(ModelledWall(latency_s) for latency_s in (0.01, 0.02, 0.04, 0.08))
WALL = WALLS[1]
"""The serving speed used wherever the study does not vary it: 20 ms a token."""
DEADLINE_RANGE = (2, 12)
"""The shortest and longest deadline, in seconds, wherever the study does not vary them."""
TOKEN_SLACK = 4
"""The study's token clock allows this many times the deadline."""
LATER_RANGES = ((1, 3), (2, 6), (2, 12), (5, 30))
"""The ranges of deadlines that the study compares. Each is both wider and later."""
WIDER_RANGES = ((6, 8), (4, 10), (2, 12), (1, 13))
"""Ranges that only grow wider, about the same mean, to tell those two causes apart."""
SIMULATOR = Simulator(CURVE, budgets=GRID)

# Every set of deadlines has the study's mean of 7 s, so only its shape differs. A lognormal's
# median is its mean times exp(-sigma^2 / 2).
_VARIATIONS: tuple[tuple[str, Curve, Deadline], ...] = (
    ("the study's model", CURVE, Uniform(2, 12)),
    ("plateau at 60%", Plateau(192, 0.6), Uniform(2, 12)),
    ("plateau at 40%", Plateau(192, 0.4), Uniform(2, 12)),
    ("overthinking past 512", Overthinking(192, 512), Uniform(2, 12)),
    ("overthinking past 256", Overthinking(192, 256), Uniform(2, 12)),
    ("exponential deadlines", CURVE, Exponential(7)),
    ("lognormal, sigma 1", CURVE, Lognormal(7 * float(np.exp(-0.5)), 1)),
)


@dataclass(frozen=True)
class Claim:
    """One thing that the study says, and whether it is so.

    Attributes:
        claim: What the study says.
        verdict: "Holds" or "Does not hold".
        evidence: The figures behind the verdict, in a sentence or two.
    """

    claim: str
    verdict: str
    evidence: str


def check_claims(
    *,
    latency: Sequence[Comparison],
    clocks: Sequence[Comparison],
    kept_deadlines: Sequence[Comparison],
    token_clocks: Sequence[Comparison],
    later_ranges: Sequence[Comparison],
    wider_ranges: Sequence[Comparison],
) -> list[Claim]:
    """Give each of the study's claims a verdict.

    Args:
        latency: The budgets at 10, 20, 40 and 80 ms a token.
        clocks: The budgets under the wall, token and paused clocks.
        kept_deadlines: As `latency`, with one deadline for all the attempts at a task.
        token_clocks: The budgets under the study's token clock, at the same four speeds.
        later_ranges: The budgets under ranges of deadlines that grow wider and later.
        wider_ranges: The budgets under ranges that only grow wider.
    """
    at_10_ms, at_20_ms, at_40_ms, _ = map(best_tokens, latency)
    under_wall, _, under_paused = map(best_tokens, clocks)
    return [
        Claim(
            "The clock can reverse the best strategy.",
            _verdict(under_wall < under_paused),
            f"The best budget is {under_paused} paused and {under_wall} by the wall clock.",
        ),
        Claim(
            "Double the latency, halve the budget (its text).",
            _verdict(at_10_ms == 2 * at_20_ms),
            f"From 10 to 20 ms the best budget goes from {at_10_ms} to {at_20_ms}.",
        ),
        Claim(
            "Four times the latency halves it (its title).",
            _verdict(at_10_ms == 2 * at_40_ms),
            f"From 10 to 40 ms it goes from {at_10_ms} to {at_40_ms}.",
        ),
        Claim(
            "Pass^3 = (Pass^1)^3.",
            _verdict(_best_scores(kept_deadlines) == _best_scores(latency)),
            "True only if each attempt draws a new deadline. If a task keeps its deadline, the "
            f"bests become {_best_budgets(kept_deadlines)} with {_best_scores(kept_deadlines)}.",
        ),
        Claim(
            "Wider deadline ranges raise the budget and the score.",
            _verdict(_score_rises(wider_ranges)),
            f"Later ranges do: {_best_scores(later_ranges)}. Wider ones at a 7 s mean give "
            f"{_best_scores(wider_ranges)}.",
        ),
        Claim(
            "Its token clock separates the model from serving speed.",
            _verdict(len(set(map(best_tokens, token_clocks))) == 1),
            "A true token clock does. The study's is token:(4 / latency), so from 10 to 80 ms "
            f"its best budget is {_best_budgets(token_clocks)}.",
        ),
    ]


def best_tokens(comparison: Comparison) -> int:
    """The best budget of a simulated comparison, where every budget is a number of tokens."""
    tokens = comparison.best.arm.cap
    assert tokens is not None
    return tokens


def _verdict(holds: bool) -> str:
    """Whether a claim holds, in words."""
    return HOLDS if holds else "Does not hold"


def _best_budgets(comparisons: Sequence[Comparison]) -> str:
    """The best budget of each comparison, as a list within a sentence."""
    return ", ".join(each.best.arm.budget_name for each in comparisons)


def _best_scores(comparisons: Sequence[Comparison]) -> str:
    """The best pass^k of each comparison, to the two decimals that the study prints."""
    return ", ".join(f"{each.best.pass_k * 100:.2f}" for each in comparisons) + "%"


def _score_rises(comparisons: Sequence[Comparison]) -> bool:
    """Whether each comparison's best pass^k is above that of the one before."""
    return all(first.best.pass_k < second.best.pass_k for first, second in pairwise(comparisons))


@dataclass(frozen=True)
class Averaging:
    """The bias from averaging over tasks before raising to the power k, instead of after.

    Attributes:
        mean_of_cubes: pass^3 done rightly, task by task.
        cube_of_mean: The cube of the mean pass^1.
        too_low_by: The share of the first that the second misses.
    """

    mean_of_cubes: float
    cube_of_mean: float
    too_low_by: float


@dataclass(frozen=True)
class RelativeLoss:
    """How a small fall in pass^1 compounds over a chain of decisions.

    Attributes:
        before: The pass^1 before the fall.
        after: The pass^1 after it.
        points: The difference.
        relative: The difference, as a share of `before`.
        steps: The length of the chain.
        chain_left: The share of the chain's successes that is left after the fall.
    """

    before: float
    after: float
    points: float
    relative: float
    steps: int
    chain_left: float


@dataclass(frozen=True)
class Variation:
    """The study's question under another curve or other deadlines, at 20 ms a token.

    Attributes:
        case: What was changed.
        wall_budget: The best budget under the wall clock.
        wall_pass_k: Its pass^k.
        paused_budget: The best budget with the clock paused.
        paused_pass_k: Its pass^k.
        reversal: The pass^k lost under the wall clock by using the paused clock's best budget.
    """

    case: str
    wall_budget: int
    wall_pass_k: float
    paused_budget: int
    paused_pass_k: float
    reversal: float


@dataclass(frozen=True)
class Study:
    """Everything that `reproduce` computes.

    Attributes:
        latency: The budgets at each of the study's serving speeds.
        clocks: The budgets under the wall, token and paused clocks, in that order.
        deadlines: The budgets under each range of deadlines, by the range's name.
        kept_deadlines: As `latency`, but each task keeps one deadline for all its attempts.
        averaging: The study's example of averaging in the wrong order.
        relative_loss: Its example of a loss that compounds.
        holds: Each of its claims, with a verdict.
        variations: Its question under other curves and deadlines.
    """

    latency: Plan
    clocks: Plan
    deadlines: dict[str, Comparison]
    kept_deadlines: Plan
    averaging: Averaging
    relative_loss: RelativeLoss
    holds: list[Claim]
    variations: list[Variation]


def run_study() -> Study:
    """Recompute the study's tables, test its claims, and vary its assumptions."""
    latency = SIMULATOR.solve(question(WALLS))
    clocks = SIMULATOR.solve(question([WALL, _token_clock(WALL), Paused()]))
    kept_deadlines = SIMULATOR.solve(question(WALLS, redraw=False))
    token_clocks = SIMULATOR.solve(question([_token_clock(wall) for wall in WALLS]))
    later = _compare_ranges(LATER_RANGES)
    wider = _compare_ranges(WIDER_RANGES)
    claims = check_claims(
        latency=latency.overall,
        clocks=clocks.overall,
        kept_deadlines=kept_deadlines.overall,
        token_clocks=token_clocks.overall,
        later_ranges=list(later.values()),
        wider_ranges=list(wider.values()),
    )
    return Study(
        latency=latency,
        clocks=clocks,
        deadlines=later | wider,
        kept_deadlines=kept_deadlines,
        averaging=_averaging(),
        relative_loss=_relative_loss(before=0.44, after=0.36, steps=10),
        holds=claims,
        variations=[_vary(case, curve, deadline) for case, curve, deadline in _VARIATIONS],
    )


@cache
def uniforms(seed: str) -> Floats:
    """The study's number in [0, 1] for each task i: the first 32 bits of SHA-256 of "seed:i"."""
    digests = (hashlib.sha256(f"{seed}:{task}".encode()).hexdigest() for task in range(TASKS))
    return np.array([int(digest[:8], 16) / 0xFFFFFFFF for digest in digests])


class _Generated(Observed):
    """The study's deadlines, which come from `uniforms` and were never observed."""

    def scaled(self, factor: float) -> "_Generated":
        return _Generated(self.seconds * factor)

    def __str__(self) -> str:
        return super().__str__().replace("observed", "generated")


def question(
    clocks: Sequence[Clock], range_s: tuple[int, int] = DEADLINE_RANGE, *, redraw: bool = True
) -> Question:
    """The study's question under some clocks, with its own deadlines spread over a range.

    The study cubes pass^1, which is what it comes to if each attempt `redraw`s its deadline.
    """
    low_s, high_s = range_s
    deadline = _Generated(low_s + (high_s - low_s) * uniforms("deadline"))
    return Question(tuple(clocks), Deadlines(deadline), K, Draws(redraw_deadlines=redraw))


def range_name(range_s: tuple[int, int]) -> str:
    """A range of deadlines as users write one, such as 2s..12s."""
    low_s, high_s = range_s
    return f"{low_s}s..{high_s}s"


def _compare_ranges(ranges_s: Sequence[tuple[int, int]]) -> dict[str, Comparison]:
    """The budgets at the usual speed under each range of deadlines, by the range's name."""
    return {
        range_name(range_s): SIMULATOR.solve(question([WALL], range_s)).overall[0]
        for range_s in ranges_s
    }


def _token_clock(wall: ModelledWall) -> TokenClock:
    """The study's token clock: B x latency <= 4 x deadline is 4 / latency tokens a second."""
    return TokenClock(TOKEN_SLACK / wall.latency_s)


def _averaging() -> Averaging:
    """Average pass^3 in both orders, over the study's tasks with pass^1 from 0.1 to 0.9."""
    pass_1 = 0.1 + 0.8 * uniforms("p")
    attempts = pass_1[:, None].repeat(K, axis=1)
    mean_of_cubes = float(pass_all(attempts, K, independent=True).mean())
    cube_of_mean = chain(float(pass_1.mean()), K)
    return Averaging(mean_of_cubes, cube_of_mean, too_low_by=1 - cube_of_mean / mean_of_cubes)


def _relative_loss(before: float, after: float, steps: int) -> RelativeLoss:
    """Measure a fall in pass^1 in points, as a share, and over a chain of decisions."""
    return RelativeLoss(
        before=before,
        after=after,
        points=before - after,
        relative=1 - after / before,
        steps=steps,
        chain_left=chain(after, steps) / chain(before, steps),
    )


def _vary(case: str, curve: Curve, deadline: Deadline) -> Variation:
    """Find the best budget under the wall and paused clocks, among all up to the study's last."""
    varied = Question((WALL, Paused()), Deadlines(deadline), K, Draws(redraw_deadlines=True))
    wall, paused = Simulator(curve, budgets=range(GRID[-1] + 1)).solve(varied).overall
    # The budgets count up from 0, so each is also the number of its row.
    paused_best_under_wall = wall.rows[best_tokens(paused)]
    return Variation(
        case=case,
        wall_budget=best_tokens(wall),
        wall_pass_k=wall.best.pass_k,
        paused_budget=best_tokens(paused),
        paused_pass_k=paused.best.pass_k,
        reversal=wall.best.pass_k - paused_best_under_wall.pass_k,
    )
