"""A server's measured speed under one load, and the wall clock that it implies."""

import math
from statistics import NormalDist
from typing import NamedTuple

from thinkclock.core.clocks import ModelledWall


class Spread(NamedTuple):
    mean_s: float
    median_s: float
    p99_s: float | None

    def scaled(self, factor: float) -> "Spread":
        if not 0 <= self.median_s < math.inf:
            raise ValueError(f"a median time of {self.median_s}")
        return Spread(
            self.mean_s * factor, self.median_s * factor, self.p99_s and self.p99_s * factor
        )

    @property
    def sigma(self) -> float:
        """Of the lognormal that has this median and this 99th percentile."""
        if not (self.p99_s and self.median_s):
            return 0.0
        return max(0.0, math.log(self.p99_s / self.median_s) / NormalDist().inv_cdf(0.99))


class Speed(NamedTuple):
    """The times are those of the requests that completed; `failed` is the share that did not."""

    load: str
    first_token: Spread
    per_token: Spread
    failed: float = 0.0
    caveat: str = ""

    @property
    def wall(self) -> ModelledWall:
        first, token = self.first_token, self.per_token
        return ModelledWall(token.median_s, first.median_s, token.sigma, first.sigma, self.load)

    def record(self) -> dict[str, object]:
        spreads = {name: getattr(self, name)._asdict() for name in ("first_token", "per_token")}
        return {"load": self.load, **spreads, "failed": self.failed}
