"""Racing: drop beaten budgets as tasks come in, using an anytime-valid sequential test.

Each ordered pair of budgets is a bet that the first beats the second by more than a margin m.
With a stake s on each task's gap d in [-1, 1], wealth is the product of 1 + s (d - m). If the
mean gap is at most m, Ville's inequality bounds the chance that wealth ever reaches W by 1 / W.
The choice can only go wrong through a bet against the truly best budget, of which there is one
for each rival; so W = rivals / alpha. See Waudby-Smith and Ramdas (2024), "Estimating means of
bounded random variables by betting".
"""

import numpy as np
from numpy.typing import NDArray

from thinkclock.core import defaults
from thinkclock.core.reply import Floats
from thinkclock.planning.estimators import ALPHA, first_best

ROUND_TASKS = 8
"""How many tasks are measured between one look at the race and the next."""
_STAKES = np.array([0.15, 0.35, 0.6, 0.9])
"""Wealth is split evenly between these, as the best stake is not known beforehand."""


class Race:
    """Budgets racing on the same tasks. Each is known by its place in the caller's list.

    With 95% confidence the best budget is never dropped, and a `clear` leader is within
    `tolerance` of it.

    Attributes:
        alive: For each budget, whether it is still in the race.
    """

    def __init__(self, budgets: int, tolerance: float = defaults.TOLERANCE) -> None:
        self.alive = np.ones(budgets, dtype=bool)
        self._total_scores = np.zeros(budgets)
        self._is_better = _Bets(budgets, margin=0.0)
        self._is_nearly_as_good = _Bets(budgets, margin=-tolerance)

    @property
    def leader(self) -> int:
        """The budget still in the race that has scored most so far."""
        # No score is negative, so -1 keeps a dropped budget from leading.
        return int(first_best(np.where(self.alive, self._total_scores, -1)))

    @property
    def clear(self) -> bool:
        """Whether the leader is shown to be within the tolerance of every rival that is left."""
        rivals = self.alive.copy()
        rivals[self.leader] = False
        return bool(self._is_nearly_as_good.won[self.leader, rivals].all())

    def add(self, scores: Floats) -> None:
        """Take the scores of new tasks, drawn at random, and drop the budgets that are beaten.

        `scores` is tasks by budgets. The columns of dropped budgets are not read.
        """
        scores = np.where(self.alive, scores, 0)
        self._total_scores += scores.sum(axis=0)
        # gaps[task, first, second] is how far the first budget is ahead of the second.
        gaps = scores[:, :, None] - scores[:, None, :]
        both_alive = np.outer(self.alive, self.alive)
        self._is_better.settle(gaps, both_alive)
        self._is_nearly_as_good.settle(gaps, both_alive)
        beaten = np.asarray(self._is_better.won.any(axis=0))
        # The leader always stays, so that the race never empties.
        beaten[self.leader] = False
        self.alive &= ~beaten


class _Bets:
    """For each ordered pair of budgets, the bet that the first leads by more than a margin.

    Attributes:
        won: Budgets by budgets: whether the bet's wealth has ever reached its goal.
    """

    def __init__(self, budgets: int, margin: float) -> None:
        self.won = np.zeros((budgets, budgets), dtype=bool)
        self._margin = margin
        self._log_wealth = np.zeros((budgets, budgets, len(_STAKES)))
        rivals = max(budgets - 1, 1)
        # Each stake starts with a wealth of 1, so the goal for their sum is that many times W.
        self._log_goal = np.log(rivals / ALPHA * len(_STAKES))

    def settle(self, gaps: Floats, open_bets: NDArray[np.bool_]) -> None:
        """Stake on each task's gaps, tasks by budgets by budgets. Only `open_bets` can be won."""
        returns = (gaps - self._margin)[..., None] * _STAKES
        self._log_wealth += np.log1p(returns).sum(axis=0)
        reached_goal = np.logaddexp.reduce(self._log_wealth, axis=-1) >= self._log_goal
        self.won |= reached_goal & open_bets
