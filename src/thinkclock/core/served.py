"""The settings of one model behind the proxy, as its user wrote them."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from thinkclock.core import defaults

if TYPE_CHECKING:
    from thinkclock.core.probes import StopRule
    from thinkclock.formats.policies import PolicyLike
    from thinkclock.models.protocol import Model


@dataclass(frozen=True, kw_only=True)
class ServedModel:
    """One table of a config file, or the arguments of `serve`, which documents the others.

    Attributes:
        name: What requests call it. None for a proxy's only model, which takes any name.
        place: The file and the table that it came from, for an error.
    """

    name: str | None = None
    place: str | None = None
    model: "str | Model" = ""
    policy: "PolicyLike" = Path()
    base_url: str | None = None
    deadline: str | None = None
    api_key_env: str | None = None
    control: str | None = None
    budget_field: str | None = None
    precision: str | None = None
    hedge: bool = False
    slots: int | None = None
    max_in_flight: int = defaults.MAX_IN_FLIGHT
    stop_rule: "StopRule | None" = None
