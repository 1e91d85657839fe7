"""Serving speed from the proxy's own request log."""

from statistics import mean

from thinkclock.core.clocks import Speed
from thinkclock.core.errors import InputError, counted
from thinkclock.formats.request_log import RequestLog
from thinkclock.formats.speeds.figures import spread_of

_FEW_REQUESTS = 20


def speeds(log: RequestLog) -> list[Speed]:
    """Each model's speed, under the load that it really had."""
    found: list[Speed] = []
    for model, requests in log.grouped(lambda request: str(request.model)).items():
        timed = [request.speed for request in requests if request.speed is not None]
        if not timed:
            continue
        caveat = f"The speed of {model} is that of {counted(len(timed), 'logged request')}"
        caveat += ", which is few." if len(timed) < _FEW_REQUESTS else "."
        found.append(
            Speed(
                load="logged" if len(log.models) == 1 else f"{model}, logged",
                first_token=spread_of([each.first_token_s for each in timed]),
                per_token=spread_of([each.token_s for each in timed]),
                caveat=caveat,
                streams=mean(each.streams for each in timed),
                model=model,
                notes=(*log.warnings, *log.models_note),
            )
        )
    if not found:
        raise InputError(
            f"`speed`: no request in {log.name} had enough tokens to time; serve more, or state "
            'it as `latency="20ms"`.'
        )
    return found
