"""An auction of lots that are each open for five seconds."""

import random
import re
from typing import NamedTuple

from thinkclock.core.units import TOLERANCE_S
from thinkclock.worlds.protocol import World, last_of

LOT_S = 5


class Lot(NamedTuple):
    items: int
    each: int
    opening: int


class Auction(World):
    """Slow: a bargain goes to the rival, or the bid lands on the next lot. Careless: overpay."""

    rules = (
        f"You are at an auction of 5 lots, each open for {LOT_S} seconds. A rival raises the price "
        "by $1 a second. Buy every lot that is worth more than its price, and no other. Reply "
        "with one word: buy or pass. A bid goes to the lot that is open when it arrives."
    )
    scenario = "e-commerce"

    def reset(self, seed: int) -> None:
        rng = random.Random(seed)
        self._lots = []
        for sign in rng.sample([-1, -1, -1, 1, 1], 5):
            items, each = rng.randint(6, 19), rng.randint(7, 29)
            self._lots.append(Lot(items, each, items * each + sign * rng.randint(LOT_S + 1, 20)))
        self._bought: dict[int, bool] = {}
        self._time_s, self.passed = 0.0, None

    def observe(self) -> str | None:
        at, raises = self._place()
        if at in self._bought or self.passed is not None:
            return None
        items, each, opening = self._lots[at]
        return f"Lot {at + 1}: {items} items worth ${each} each. The price is ${opening + raises}."

    def time_left_s(self) -> float:
        return LOT_S * (self._place()[0] + 1) - self._time_s

    def advance(self, seconds: float) -> None:
        self._time_s += seconds
        for at in range(min(self._place()[0], len(self._lots))):
            self._decide(at, buy=False)

    def act(self, action: str) -> bool:
        if word := last_of(("buy", "pass"), action):
            self._decide(self._place()[0], buy=word == "buy")
        return word is not None

    def _place(self) -> tuple[int, int]:
        return divmod(int(self._time_s + TOLERANCE_S), LOT_S)

    def _decide(self, at: int, *, buy: bool) -> None:
        if at not in self._bought and self.passed is None:
            self._bought[at], lot = buy, self._lots[at]
            if buy != (lot.opening < lot.items * lot.each):
                self.passed = False
            elif len(self._bought) == len(self._lots):
                self.passed = True

    @staticmethod
    def solve(seen: str) -> str:
        _, items, each, price = map(int, re.findall(r"\d+", seen))
        return "buy" if items * each > price else "pass"
