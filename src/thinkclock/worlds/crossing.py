"""A road to cross, one lane at a time."""

import random
import re

from thinkclock.core.units import TOLERANCE_S
from thinkclock.worlds.protocol import World, last_of

LANES = 5
STEP_S = 2


class Crossing(World):
    """Slow: the gap that was seen has closed on stepping out. Careless: step out before a car."""

    rules = (
        f"Cross {LANES} lanes of traffic within a minute. It is safe between lanes. Crossing a "
        f"lane takes {STEP_S} seconds, so you are hit if its next car arrives sooner than that. "
        "Reply with one word: go or wait."
    )
    scenario = "arcade"
    horizon_s = 60.0

    def reset(self, seed: int) -> None:
        rng = random.Random(seed)
        # A lane's seconds between cars, when one of them arrives, and their metres a second.
        self._lanes = [
            (rng.randint(4, 7), rng.randint(1, 7), rng.randint(8, 19)) for _ in range(LANES)
        ]
        self._lane, self._time_s, self._walking_until_s, self.passed = 0, 0.0, 0.0, None

    def observe(self) -> str | None:
        if self.passed is not None or self._walking:
            return None
        speed = self._lanes[self._lane][2]
        distance = round(self._gap_s() * speed)
        return f"Lane {self._lane + 1}: the next car is {distance} m away, at {speed} m/s."

    def time_left_s(self) -> float:
        return max(self._gap_s() - STEP_S, 0)

    def advance(self, seconds: float) -> None:
        self._time_s += seconds

    def act(self, action: str) -> bool:
        word = last_of(("go", "wait"), action)
        if word == "go" and not self._walking and self.passed is None:
            safe = self._gap_s() >= STEP_S - TOLERANCE_S
            if not safe or self._lane == LANES - 1:
                self.passed = safe
            else:
                self._lane, self._walking_until_s = self._lane + 1, self._time_s + STEP_S
        return word is not None

    @property
    def _walking(self) -> bool:
        return self._time_s < self._walking_until_s - TOLERANCE_S

    def _gap_s(self) -> float:
        period_s, phase_s, _ = self._lanes[self._lane]
        return round(phase_s - self._time_s, 9) % period_s

    @staticmethod
    def solve(seen: str) -> str:
        _, distance, speed = map(int, re.findall(r"\d+", seen))
        return "go" if distance >= (STEP_S + 1) * speed else "wait"
