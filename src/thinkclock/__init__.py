"""How long should a model think, given its latency and your deadlines?"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from thinkclock.core.errors import InputError

if TYPE_CHECKING:
    from thinkclock.api.demo import demo
    from thinkclock.api.measure import measure
    from thinkclock.api.runs import RunResult, grade, show
    from thinkclock.api.plan import plan
    from thinkclock.api.results import PlanResult, StudyResult
    from thinkclock.api.simulate import reproduce, simulate

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "PlanResult",
    "StudyResult",
    "RunResult",
    "demo",
    "grade",
    "measure",
    "show",
    "plan",
    "reproduce",
    "simulate",
]

# Imported on first use, so that `thinkclock --help` loads no numerical library.
_HOMES = {
    "api.demo": ["demo"],
    "api.measure": ["measure"],
    "api.runs": ["RunResult", "grade", "show"],
    "api.plan": ["plan"],
    "api.results": ["PlanResult", "StudyResult"],
    "api.simulate": ["reproduce", "simulate"],
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"thinkclock.{home}"), name)
    raise AttributeError(f"module 'thinkclock' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
