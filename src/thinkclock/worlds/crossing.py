"""A road to cross, one lane at a time."""

import random
import re
from typing import NamedTuple

from thinkclock.core.time import TOLERANCE_S
from thinkclock.worlds.protocol import World, last_of

LANES = 5
STEP_S = 2

_PERIOD_S = (4, 7)
_ARRIVAL_S = (1, 7)
_METRES_PER_S = (8, 19)
_SOLVER_MARGIN_S = 1
"""The time that the solver allows for its own reply to land."""


class Lane(NamedTuple):
    """A lane whose cars come at even intervals.

    Attributes:
        period_s: The seconds from one car to the next.
        arrival_s: A time at which one of them reaches the crossing.
        metres_per_s: Their speed.
    """

    period_s: int
    arrival_s: int
    metres_per_s: int


class Crossing(World):
    """Cross each lane in a gap that is long enough, judging it from a distance and a speed.

    For a slow player, the gap that it saw has closed by the time that it steps out. A careless one
    steps out in front of a car.
    """

    rules = (
        f"Cross {LANES} lanes of traffic within a minute. It is safe between lanes. Crossing a "
        f"lane takes {STEP_S} seconds, so you are hit if its next car arrives sooner than that. "
        "Reply with one word: go or wait."
    )
    scenario = "arcade"
    horizon_s = 60.0

    def reset(self, seed: int) -> None:
        """Draw the traffic, and stand before the first lane."""
        rng = random.Random(seed)
        self._lanes = [
            Lane(rng.randint(*_PERIOD_S), rng.randint(*_ARRIVAL_S), rng.randint(*_METRES_PER_S))
            for _ in range(LANES)
        ]
        self._crossed = 0
        self._time_s = 0.0
        self._walking_until_s = 0.0
        self.passed = None

    def observe(self) -> str | None:
        """The next car in the lane ahead, unless the player is still crossing the last one."""
        if self.passed is not None or self._is_walking:
            return None
        speed = self._lane_ahead.metres_per_s
        distance = round(self._gap_s * speed)
        return f"Lane {self._crossed + 1}: the next car is {distance} m away, at {speed} m/s."

    def time_left_s(self) -> float:
        """The seconds for which it stays safe to step out."""
        return max(self._gap_s - STEP_S, 0)

    def advance(self, seconds: float) -> None:
        """Let the traffic move. Waiting between lanes is safe."""
        self._time_s += seconds

    def act(self, action: str) -> bool:
        """Step out on "go"; stay on "wait"."""
        word = last_of(("go", "wait"), action)
        if word == "go" and not self._is_walking and self.passed is None:
            self._step_out()
        return word is not None

    @staticmethod
    def solve(seen: str) -> str:
        """The right reply to an observation, which shows that the world can be won."""
        _, distance, speed = map(int, re.findall(r"\d+", seen))
        safe_distance = (STEP_S + _SOLVER_MARGIN_S) * speed
        return "go" if distance >= safe_distance else "wait"

    def _step_out(self) -> None:
        """Enter the lane ahead: be hit, finish the crossing, or walk on to the next lane."""
        if self._gap_s < STEP_S - TOLERANCE_S:
            self.passed = False
        elif self._crossed == LANES - 1:
            self.passed = True
        else:
            self._crossed += 1
            self._walking_until_s = self._time_s + STEP_S

    @property
    def _lane_ahead(self) -> Lane:
        return self._lanes[self._crossed]

    @property
    def _is_walking(self) -> bool:
        return self._time_s < self._walking_until_s - TOLERANCE_S

    @property
    def _gap_s(self) -> float:
        """The seconds until the next car in the lane ahead."""
        lane = self._lane_ahead
        # Without the rounding, a float's error could turn a car that is here into a whole gap.
        return round(lane.arrival_s - self._time_s, 9) % lane.period_s
