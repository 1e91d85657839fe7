"""What is kept of each request once it has ended: its metrics, its model's health, a log line."""

import os
from collections.abc import Sequence

import msgspec

from thinkclock.core.records import INVALID
from thinkclock.govern.governor import Outcome
from thinkclock.proxy.backends import Backend, without_quotes
from thinkclock.proxy.exchange import Exchange
from thinkclock.proxy.log import LogFile
from thinkclock.proxy.metrics import Metrics
from thinkclock.proxy.settings import ProxySettings

_KEY_VARIABLES = ("_API_KEY", "_AUTH_TOKEN")
_CALLERS_TEXT = ("id", "scenario", "upstream_error", "request", "reply")
"""The fields of a line that a caller's words can reach."""
_SHORTEST_KEY = 8
"""A shorter one is a placeholder such as "none", and to blot that out would spoil other text."""


class Recorder:
    """Is told of every request that has ended.

    Attributes:
        metrics: What Prometheus scrapes.
        log: The request log, if one is kept.
    """

    def __init__(self, backends: Sequence[Backend], settings: ProxySettings) -> None:
        self.log = None if settings.log is None else LogFile(settings.log)
        self.metrics = Metrics(backends, self.log)
        self._with_bodies = settings.log_bodies
        keys = [settings.api_key, *(backend.key for backend in backends)]
        keys += [value for name, value in os.environ.items() if name.endswith(_KEY_VARIABLES)]
        self._keys = [key.strip() for key in keys if key and len(key.strip()) >= _SHORTEST_KEY]

    def record(self, exchange: Exchange) -> None:
        """Count a request, and have its line written."""
        self.metrics.count(exchange)
        _note_health(exchange)
        if self.log is None:
            return
        line = exchange.logged(with_bodies=self._with_bodies)
        for field in _CALLERS_TEXT:
            setattr(line, field, self._without_keys(getattr(line, field)))
        self.log.add(msgspec.json.encode(line))

    def _without_keys(self, value: object) -> object:
        """JSON with any known key blotted out of its texts. One may be pasted into a prompt."""
        if isinstance(value, dict):
            return {name: self._without_keys(each) for name, each in value.items()}
        if isinstance(value, list):
            return [self._without_keys(each) for each in value]
        if isinstance(value, str):
            for key in self._keys:
                value = value.replace(key, "[key]")
        return value

    def close(self) -> None:
        """Write the lines that are waiting."""
        if self.log is not None:
            self.log.close()


def _note_health(exchange: Exchange) -> None:
    if exchange.backend is None or exchange.admission is None or exchange.outcome == INVALID:
        return
    health = exchange.backend.health
    if exchange.reply is not None:
        health.answered()
    elif exchange.upstream_error is not None:
        health.failed(without_quotes(exchange.upstream_error))
    elif exchange.outcome == Outcome.MISSED and exchange.first_token_s is None:
        health.failed("The server sent nothing before the deadline.")
