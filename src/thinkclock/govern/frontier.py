"""Which stop rule of a policy's frontier suits the present load.

A token that one request writes slows all the others, and so takes tokens from those that their
deadlines will cut. That loss is its price. A more expensive rule is worth using while the
success that its extra tokens add is above their price. On an idle server, or with time to spare,
the price is 0.
"""

import logging
from collections import deque
from collections.abc import Sequence

import numpy as np

from thinkclock.core.notices import Notice
from thinkclock.core.policy import FittedRule
from thinkclock.core.probes import Above, StopRule
from thinkclock.core.reply import Floats
from thinkclock.core.time import BatchSlowdown
from thinkclock.govern.latency import RECENT, TAIL, LatencyModel, Window
from thinkclock.govern.load import DeadlineQueue
from thinkclock.thinking.calls import ProbeCall

_SLOWER = 1.1
"""The price is a finite difference, against a server that is this many times slower."""

_log = logging.getLogger("thinkclock")


def rule_for_load(
    frontier: Sequence[FittedRule], batch_slowdown: BatchSlowdown, streams: int, deadlines_s: Floats
) -> FittedRule:
    """The most expensive rule that is worth its tokens.

    Args:
        frontier: The rules, cheapest first.
        batch_slowdown: The server's time per token as a function of concurrency.
        streams: How many requests are running.
        deadlines_s: The deadlines of the latest requests.
    """
    if streams <= 1 or batch_slowdown.per_stream_s == 0:
        return frontier[-1]
    for count in range(len(frontier), 1, -1):
        cheaper, rule = frontier[count - 2 : count]
        price = _token_price(frontier[:count], batch_slowdown, streams, deadlines_s)
        if rule.success - cheaper.success >= price * (rule.mean_tokens - cheaper.mean_tokens):
            return rule
    return frontier[0]


def _token_price(
    rules: Sequence[FittedRule], batch_slowdown: BatchSlowdown, streams: int, deadlines_s: Floats
) -> float:
    """The success rate lost per extra token, if every request follows the last of `rules`."""
    token_s = batch_slowdown.token_s(streams)
    success, tokens = _under_deadlines(rules, deadlines_s / token_s)
    slower_success, slower_tokens = _under_deadlines(rules, deadlines_s / (token_s * _SLOWER))

    # Little's law: the streams are the arrival rate, times a request's tokens, times token_s.
    slower_streams = streams + token_s * (_SLOWER - 1) / batch_slowdown.per_stream_s
    tokens_carried = tokens * (slower_streams / streams) / _SLOWER
    room = tokens_carried - slower_tokens
    if room <= 0:
        return 0.0  # no deadline cuts anything
    return (success - slower_success) / room


def _under_deadlines(rules: Sequence[FittedRule], allowances: Floats) -> tuple[float, float]:
    """The last rule's mean success and tokens, if deadlines cap thinking at `allowances` tokens.

    A request that is cut early fares much as it would under a cheaper rule with that cap.
    """
    caps = np.maximum.accumulate([rule.cap for rule in rules])
    success = np.interp(allowances, caps, [rule.success for rule in rules])
    tokens = np.interp(allowances, caps, [rule.mean_tokens for rule in rules])
    return float(success.mean()), float(tokens.mean())


class FrontierPosition:
    """Tracks the stop rule for the present load. Running requests follow it as it changes.

    Args:
        frontier: The policy's rules, cheapest first. There is at least one.
        queue: The governor's requests.
        latency: The server's speed.
    """

    def __init__(
        self, frontier: Sequence[FittedRule], queue: DeadlineQueue, latency: LatencyModel
    ) -> None:
        self._frontier = frontier
        self._queue = queue
        self._latency = latency
        self._deadlines_s: deque[float] = deque(maxlen=TAIL)
        self._rule = frontier[-1]
        self._chosen_for_streams: int | None = 0

    def saw_deadline(self, deadline_s: float) -> None:
        """Take in the deadline of a request that is about to run."""
        self._deadlines_s.append(deadline_s)
        self._chosen_for_streams = None

    def rule(self) -> FittedRule:
        """The rule for the present load. It is cached, since it is asked for at every chunk."""
        streams = self._queue.running
        if streams != self._chosen_for_streams:
            batch_slowdown = self._latency.batch_slowdown
            deadlines_s = np.array(self._deadlines_s)
            self._rule = rule_for_load(self._frontier, batch_slowdown, streams, deadlines_s)
            self._chosen_for_streams = streams
        return self._rule

    @property
    def is_lowered(self) -> bool:
        """Whether the load has moved it off the policy's most expensive rule."""
        return self.rule() is not self._frontier[-1]

    def stop_rule(self) -> StopRule | None:
        """The stop rule for the present load; None if that rule makes no probes."""
        threshold = self.rule().threshold
        return None if threshold is None else Above(threshold)


class ProbeHealth:
    """Tracks whether probes return a confidence, and suspends probing while they do not."""

    def __init__(self) -> None:
        self._probes_worked: Window[bool] = Window()

    @property
    def can_probe(self) -> bool:
        """False while the latest probes all failed or had no confidence, and are remembered."""
        worked = self._probes_worked.values
        return len(worked) < RECENT or any(worked)

    def saw_request(self, probes: Sequence[ProbeCall]) -> None:
        """Learn from a request's probes, if it made any, whether the server gives a confidence."""
        if not self.can_probe:
            self._probes_worked.add(None)
            return
        errors = [probe.error for probe in probes if probe.error is not None]
        for probe in probes:
            if probe.has_ended:
                self._probes_worked.add(probe.confidence is not None)
        if self.can_probe:
            return
        if errors:
            _log.warning(Notice("probes_failing", error=str(errors[-1])))
        else:
            _log.warning(Notice("probes_without_logprobs"))
