"""How long should a model think, given its latency and your deadlines?"""

import logging
from importlib import import_module
from typing import TYPE_CHECKING, Any

from thinkclock.core.errors import InputError
from thinkclock.core.notices import Notice, spelt

if TYPE_CHECKING:
    from thinkclock.api.demo import demo
    from thinkclock.api.governor import Governor
    from thinkclock.api.overloads import measure, measure_async
    from thinkclock.api.plan import plan
    from thinkclock.api.play import play
    from thinkclock.api.reproduce import StudyResult, reproduce
    from thinkclock.api.results.base import Result
    from thinkclock.api.results.plan import PlanResult, StoppingResult
    from thinkclock.api.results.run import CostResult, RunResult, TraceResult
    from thinkclock.api.runs import grade, show
    from thinkclock.api.serve import AsgiApp, proxy_app, serve
    from thinkclock.api.simulate import simulate
    from thinkclock.api.traffic import TrafficResult, traffic_report
    from thinkclock.core.chat import Request, ToolCall
    from thinkclock.core.episodes import Observation
    from thinkclock.core.policy import Policy
    from thinkclock.core.probes import Probe, StopRule
    from thinkclock.core.records import Tuning
    from thinkclock.core.reply import End, Usage
    from thinkclock.core.tasks import Task
    from thinkclock.govern.outcome import DeadlineError, GovernedReply
    from thinkclock.models.own import check_model
    from thinkclock.models.protocol import (
        Answer,
        Call,
        Capabilities,
        Control,
        Model,
        ModelError,
        Thinking,
    )
    from thinkclock.worlds.protocol import World, check_world

__version__ = "0.1.0"
__all__ = [
    "Answer",
    "AsgiApp",
    "Call",
    "Capabilities",
    "Control",
    "CostResult",
    "DeadlineError",
    "End",
    "GovernedReply",
    "Governor",
    "InputError",
    "Model",
    "ModelError",
    "Observation",
    "PlanResult",
    "Policy",
    "Probe",
    "Request",
    "Result",
    "RunResult",
    "StopRule",
    "StoppingResult",
    "StudyResult",
    "Task",
    "Thinking",
    "ToolCall",
    "TraceResult",
    "TrafficResult",
    "Tuning",
    "Usage",
    "World",
    "check_model",
    "check_world",
    "demo",
    "grade",
    "measure",
    "measure_async",
    "plan",
    "play",
    "proxy_app",
    "reproduce",
    "serve",
    "show",
    "simulate",
    "traffic_report",
]

# Imported on first use, so that `thinkclock --help` loads no numerical library.
_HOMES = {
    "api.demo": ["demo"],
    "api.governor": ["Governor"],
    "api.measure": ["measure", "measure_async"],
    "api.plan": ["plan"],
    "api.play": ["play"],
    "api.reproduce": ["StudyResult", "reproduce"],
    "api.results.base": ["Result"],
    "api.results.plan": ["PlanResult", "StoppingResult"],
    "api.results.run": ["CostResult", "RunResult", "TraceResult"],
    "api.serve": ["AsgiApp", "proxy_app", "serve"],
    "api.runs": ["grade", "show"],
    "api.simulate": ["simulate"],
    "api.traffic": ["TrafficResult", "traffic_report"],
    "core.episodes": ["Observation"],
    "core.chat": ["Request", "ToolCall"],
    "core.policy": ["Policy"],
    "core.probes": ["Probe", "StopRule"],
    "core.records": ["Tuning"],
    "core.tasks": ["Task"],
    "core.reply": ["End", "Usage"],
    "govern.outcome": ["DeadlineError", "GovernedReply"],
    "models.own": ["check_model"],
    "models.protocol": [
        "Answer",
        "Call",
        "Capabilities",
        "Control",
        "Model",
        "ModelError",
        "Thinking",
    ],
    "worlds.protocol": ["World", "check_world"],
}


# Type checkers must not see this, or they would take any misspelt name for one of ours.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"thinkclock.{home}"), name)
        raise AttributeError(f"module 'thinkclock' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


def _word_notice(record: logging.LogRecord) -> bool:
    """Word a notice that is logged, and keep its code and figures as the record's `notice`.

    This is done here, since the layers that log lie below the catalogue.
    """
    if isinstance(record.msg, Notice):
        catalogue = import_module("thinkclock.report.catalogue")
        record.notice = record.msg.record()
        record.msg = spelt(catalogue.worded(record.msg))
    return True


logging.getLogger("thinkclock").addFilter(_word_notice)
