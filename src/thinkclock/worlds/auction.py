"""An auction of lots that are each open for five seconds."""

import random
import re
from typing import NamedTuple

from thinkclock.core.time import TOLERANCE_S
from thinkclock.worlds.protocol import World, last_of

LOT_S = 5

_BARGAIN = -1
_OVERPRICED = 1
_LOT_KINDS = [_BARGAIN] * 3 + [_OVERPRICED] * 2
"""The lots of an episode, each as the sign of its opening price less its worth."""
_ITEMS = (6, 19)
_ITEM_WORTH = (7, 29)
_PRICE_GAP = (LOT_S + 1, 20)
"""The range of the gap between price and worth. The rival's raises never close it."""


class Lot(NamedTuple):
    """Some items that are sold together.

    Attributes:
        items: How many there are.
        item_worth: What each is worth, in dollars.
        opening_price: The price of them all when the lot opens.
    """

    items: int
    item_worth: int
    opening_price: int

    @property
    def is_bargain(self) -> bool:
        """Whether the lot is worth more than it costs."""
        return self.opening_price < self.items * self.item_worth


class Auction(World):
    """Buy every lot that is worth more than its price, and no other.

    A slow player loses a bargain to the rival, or its bid lands on the next lot. A careless one
    overpays.
    """

    rules = (
        f"You are at an auction of {len(_LOT_KINDS)} lots, each open for {LOT_S} seconds. A rival "
        "raises the price by $1 a second. Buy every lot that is worth more than its price, and no "
        "other. Reply with one word: buy or pass. A bid goes to the lot that is open when it "
        "arrives."
    )
    scenario = "e-commerce"

    def reset(self, seed: int) -> None:
        """Draw the lots, and open the first."""
        rng = random.Random(seed)
        self._lots = []
        for sign in rng.sample(_LOT_KINDS, len(_LOT_KINDS)):
            items = rng.randint(*_ITEMS)
            item_worth = rng.randint(*_ITEM_WORTH)
            opening_price = items * item_worth + sign * rng.randint(*_PRICE_GAP)
            self._lots.append(Lot(items, item_worth, opening_price))
        self._decided: set[int] = set()
        self._time_s = 0.0
        self.passed = None

    def observe(self) -> str | None:
        """The open lot and its price, unless the player has already decided on it."""
        index = self._open_lot
        if index in self._decided or self.passed is not None:
            return None
        lot = self._lots[index]
        price = lot.opening_price + self._whole_seconds % LOT_S  # The rival adds $1 a second.
        return (
            f"Lot {index + 1}: {lot.items} items worth ${lot.item_worth} each. "
            f"The price is ${price}."
        )

    def time_left_s(self) -> float:
        """The seconds until the open lot closes."""
        return LOT_S * (self._open_lot + 1) - self._time_s

    def advance(self, seconds: float) -> None:
        """Let time pass. A lot that closes without a bid counts as passed over."""
        self._time_s += seconds
        closed_lots = min(self._open_lot, len(self._lots))
        for index in range(closed_lots):
            self._decide(index, buy=False)

    def act(self, action: str) -> bool:
        """Buy or pass over whichever lot is open."""
        word = last_of(("buy", "pass"), action)
        if word is None:
            return False
        self._decide(self._open_lot, buy=word == "buy")
        return True

    @staticmethod
    def solve(seen: str) -> str:
        """The right reply to an observation, which shows that the world can be won."""
        _, items, item_worth, price = map(int, re.findall(r"\d+", seen))
        return "buy" if items * item_worth > price else "pass"

    @property
    def _whole_seconds(self) -> int:
        return int(self._time_s + TOLERANCE_S)

    @property
    def _open_lot(self) -> int:
        """The index of the lot that is open. Once all have closed, it is past the last."""
        return self._whole_seconds // LOT_S

    def _decide(self, index: int, *, buy: bool) -> None:
        """Settle a lot, if it is not settled yet. One wrong decision loses the episode."""
        if index in self._decided or self.passed is not None:
            return
        self._decided.add(index)
        if buy != self._lots[index].is_bargain:
            self.passed = False
        elif len(self._decided) == len(self._lots):
            self.passed = True
