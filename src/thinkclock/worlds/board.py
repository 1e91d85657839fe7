"""Nim, with a move timer, against an opponent who makes no mistakes."""

import random
import re
from collections.abc import Sequence
from functools import reduce
from operator import xor
from typing import NamedTuple

from thinkclock.core.time import TOLERANCE_S
from thinkclock.worlds.protocol import World

MOVE_S = 10
ROWS = "ABC"

_STONES_IN_A_ROW = (2, 7)
_MOVE = re.compile(rf"(\d{{1,3}}) (?:STONES? )?FROM (?:ROW )?([{ROWS}])\b")


class Move(NamedTuple):
    """Taking some stones from one row.

    Attributes:
        row: The index of the row.
        stones: How many are taken.
    """

    row: int
    stones: int

    def __str__(self) -> str:
        return f"take {self.stones} from {ROWS[self.row]}"


class Board(World):
    """Win a game of Nim that the player, who moves first, can always win.

    A slow player runs out its move timer. A careless one hands over the game with one wrong move.
    """

    rules = (
        "You are playing Nim. On your move, take one or more stones from one row. Whoever takes "
        f"the last stone wins. You lose if a move takes over {MOVE_S} seconds. "
        "Reply as: take 2 from B"
    )
    scenario = "strategy"

    def reset(self, seed: int) -> None:
        """Lay out rows from which the first player can win."""
        rng = random.Random(seed)
        while True:
            self._rows = [rng.randint(*_STONES_IN_A_ROW) for _ in ROWS]
            if _nim_sum(self._rows) != 0:
                break
        self._timer_s = float(MOVE_S)
        self._mistake: str | None = None
        self.passed = None

    def observe(self) -> str:
        """The stones in each row, and the move timer."""
        rows = [f"{name} has {stones}" for name, stones in zip(ROWS, self._rows, strict=True)]
        return f"{', '.join(rows)}. Your timer shows {max(self._timer_s, 0):.1f} s."

    def time_left_s(self) -> float:
        """The seconds on the move timer."""
        return self._timer_s

    def advance(self, seconds: float) -> None:
        """Run the move timer down. The game is lost once it is below 0."""
        self._timer_s -= seconds
        self._mistake = None
        if self.passed is None and self._timer_s < -TOLERANCE_S:
            self.passed = False
            if _nim_sum(self._rows):
                self._mistake = "The move timer ran out, in a game that could still be won."

    def act(self, action: str) -> bool:
        """Make the player's move, and at once the opponent's. An illegal move is no action."""
        move = _last_move_in(action)
        if move is None or not 1 <= move.stones <= self._rows[move.row]:
            return False
        winning_move = _best_move(self._rows) if _nim_sum(self._rows) else None
        self._rows[move.row] -= move.stones
        if winning_move and _nim_sum(self._rows):
            self._mistake = f'"{move}" lets the opponent force a win; "{winning_move}" would win.'
        if not any(self._rows):
            self.passed = True
            return True

        response = _best_move(self._rows)
        self._rows[response.row] -= response.stones
        self._timer_s = MOVE_S
        if not any(self._rows):
            self.passed = False
        return True

    def explain_mistake(self) -> str | None:
        """Why the last move threw away a won game. Every move after such a one is lost anyway."""
        return self._mistake

    @staticmethod
    def solve(seen: str) -> str:
        """The right reply to an observation, which shows that the world can be won."""
        rows = [int(stones) for stones in re.findall(r"has (\d+)", seen)]
        return str(_best_move(rows))


def _last_move_in(reply: str) -> Move | None:
    moves = _MOVE.findall(reply.upper())
    if not moves:
        return None
    stones, row_name = moves[-1]
    return Move(ROWS.index(row_name), int(stones))


def _nim_sum(rows: Sequence[int]) -> int:
    """The exclusive or of the rows. Whoever is to move can win unless it is 0 (Bouton, 1901)."""
    return reduce(xor, rows)


def _best_move(rows: Sequence[int]) -> Move:
    """A move that leaves a nim-sum of 0, or if there is none, one stone from the longest row."""
    nim_sum = _nim_sum(rows)
    for row, stones in enumerate(rows):
        stones_to_leave = stones ^ nim_sum
        if stones_to_leave < stones:
            return Move(row, stones - stones_to_leave)
    return Move(rows.index(max(rows)), 1)
