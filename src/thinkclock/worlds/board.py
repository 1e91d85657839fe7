"""Nim, with a move timer, against an opponent who makes no mistakes."""

import random
import re
from functools import reduce
from operator import xor

from thinkclock.core.units import TOLERANCE_S
from thinkclock.worlds.protocol import World

MOVE_S = 10
ROWS = "ABC"


class Board(World):
    """Slow: the move timer runs out. Careless: one wrong move hands over the game."""

    rules = (
        "You are playing Nim. On your move, take one or more stones from one row. Whoever takes "
        f"the last stone wins. You lose if a move takes over {MOVE_S} seconds. "
        "Reply as: take 2 from B"
    )
    scenario = "strategy"

    def reset(self, seed: int) -> None:
        rng, self._rows = random.Random(seed), [0]
        while not reduce(xor, self._rows):  # the first player can win unless this is 0
            self._rows = [rng.randint(2, 7) for _ in ROWS]
        self._left_s, self.passed = float(MOVE_S), None

    def observe(self) -> str:
        rows = ", ".join(
            f"{name} has {stones}" for name, stones in zip(ROWS, self._rows, strict=True)
        )
        return f"{rows}. Your timer shows {max(self._left_s, 0):.1f} s."

    def time_left_s(self) -> float:
        return self._left_s

    def advance(self, seconds: float) -> None:
        self._left_s -= seconds
        if self.passed is None and self._left_s < -TOLERANCE_S:
            self.passed = False

    def act(self, action: str) -> bool:
        moves = re.findall(r"(\d{1,3}) (?:STONES? )?FROM (?:ROW )?([ABC])\b", action.upper())
        if (
            not moves
            or not 1 <= (stones := int(moves[-1][0])) <= self._rows[row := ROWS.index(moves[-1][1])]
        ):
            return False
        self._rows[row] -= stones
        if not any(self._rows):
            self.passed = True
            return True
        row, stones = _best_move(self._rows)
        self._rows[row] -= stones
        self._left_s, self.passed = MOVE_S, None if any(self._rows) else False
        return True

    @staticmethod
    def solve(seen: str) -> str:
        row, stones = _best_move([int(count) for count in re.findall(r"has (\d+)", seen)])
        return f"take {stones} from {ROWS[row]}"


def _best_move(rows: list[int]) -> tuple[int, int]:
    """Bouton's rule: leave rows whose exclusive or is 0. With no such move, take one stone."""
    total = reduce(xor, rows)
    wins = [
        (at, stones - (stones ^ total)) for at, stones in enumerate(rows) if stones ^ total < stones
    ]
    return wins[0] if wins else (rows.index(max(rows)), 1)
