"""What one request's calls have shown: the server's latency, and how wrong its forecast was."""

from dataclasses import dataclass

from thinkclock.core.budgets import most_tokens
from thinkclock.govern import latency
from thinkclock.govern.decide import Admission, DeadlineCutoff
from thinkclock.govern.latency import Forecast, LatencySample
from thinkclock.govern.promise import ForecastError
from thinkclock.thinking.calls import Calls, Transcript

_UNFINISHED = 1.25
"""A call that was hung up on shows only a lower bound of its time. Dropping it would bias the
estimates downwards, so it counts as this many times that bound: three in a row double them."""
_LONG_THINKING = 100
"""The fewest tokens whose delay is put down wholly to their speed. In a shorter thought, one stall
would pass for a server that is several times slower."""


@dataclass(frozen=True, kw_only=True)
class Observation:
    """One request that has ended, with or without an answer.

    Attributes:
        admission: The request, with its budget and its forecast.
        cutoff: What watched its thinking.
        main: Its calls, apart from any hedge.
        answer: The call that gave its answer, if one did.
        elapsed_s: The time from its first call to the moment that is held against its deadline.
    """

    admission: Admission
    cutoff: DeadlineCutoff
    main: Calls
    answer: Transcript | None
    elapsed_s: float

    def sample(self, streams: float) -> LatencySample:
        """The latency that it measured, while so many requests ran at once on average."""
        if not self.main.transcripts:
            return LatencySample(streams=streams)
        first = self.main.transcripts[0]
        decision = self.admission.decision
        has_speed = self.admission.situation.policy.speed is not None
        by_tokens = decision.is_cut or (has_speed and self._token_s is not None)
        token_s = self._token_s
        if token_s is None and not decision.is_cut and not self._has_answered:
            token_s = self._forecast.token_s * _UNFINISHED
        return LatencySample(
            streams=streams,
            first_token_s=latency.first_token_s(first),
            token_s=token_s,
            slowdown=None if by_tokens else self._whole_slowdown(),
            forcing_s=self._forcing_s(),
            avoided_forcing=decision.avoids_second_call,
            ending=decision.budget.ending,
            answer_tokens=None if self.answer is None else latency.answer_tokens(self.answer),
        )

    def error(self) -> ForecastError[float] | None:
        """How far it strayed from its forecast; None if a probe answered, which takes no time.

        A part that was forecast before it had ever been measured shows no error. That was a fault
        of the policy's figures, which will not be made again.
        """
        if not self.main.transcripts or self.main.is_answered_by_probe:
            return None
        if self.admission.decision.is_cut:
            return self._error_after_cut()
        return self._error_of_whole_call()

    @property
    def _forecast(self) -> Forecast:
        return self.admission.situation.forecast

    @property
    def _has_answered(self) -> bool:
        """Whether the answer came from its main calls."""
        return self.answer is self.main.transcripts[-1]

    @property
    def _token_s(self) -> float | None:
        """The time per token that its first call measured."""
        return latency.token_s(self.main.transcripts[0], is_cut=self.admission.decision.is_cut)

    @property
    def _answer_began_s(self) -> float:
        """When its answer began, counted from its first call."""
        last = self.main.transcripts[-1]
        if not self._has_answered or last.first_answer_s is None:
            return self.elapsed_s
        return last.started_s + last.first_answer_s

    def _error_after_cut(self) -> ForecastError[float]:
        """The error in the time from the end of the thinking to the end of the answer."""
        forecast = self._forecast
        ended_s = self.cutoff.stopped_s
        if ended_s is None:  # the model ended its thinking itself
            ended_s = self.main.transcripts[0].last_token_s if self._was_forced else None
        at_s = self._answer_began_s if ended_s is None else ended_s
        forcing_s, token_s = self.cutoff.forecast_answer(self.main.thinking, at_s)
        is_measured = forecast.forcing_s is not None
        if not self.main.thinking.chunks:  # the forced call is the first to read the prompt
            forcing_s, is_measured = forecast.first_token_s, forecast.is_wait_measured
            token_s = self._usual_token_s

        extra_wait_s = 0.0
        if ended_s is not None and is_measured:
            waited_s = self._answer_began_s - ended_s
            extra_wait_s = waited_s * (1 if self._has_answered else _UNFINISHED) - forcing_s
        return ForecastError(extra_wait_s, 1.0, self._answer_tokens(token_s))

    def _error_of_whole_call(self) -> ForecastError[float]:
        """The error in the time of a call whose budget was sent."""
        forecast = self._forecast
        call = self.main.transcripts[0]
        token_s = self._usual_token_s
        waited_s = latency.first_token_s(call)
        if waited_s is None:
            waited_s = min(forecast.first_token_s, self.elapsed_s)
        extra_wait_s = waited_s - forecast.first_token_s if forecast.is_wait_measured else 0.0

        # Both in tokens at the forecast speed.
        taken = (self._answer_began_s - waited_s) / token_s
        expected = most_tokens(call.call.budget)
        if call.call.budget.tokens is None:
            expected = forecast.thinking_tokens_of(self.admission.decision.step)
        is_counted = self._has_answered or self._token_s is not None
        if call.call.budget.label is None and is_counted:
            expected = min(most_tokens(call.call.budget), call.thinking_tokens or 0)
        elif not self._has_answered:
            taken *= _UNFINISHED

        # Thinking that was quicker than forecast is no reason to give the next request more.
        ratio = 1 + max(0.0, taken - expected) / max(expected, _LONG_THINKING)
        unexplained = taken - ratio * expected
        return ForecastError(extra_wait_s, ratio, unexplained + self._answer_tokens(token_s))

    @property
    def _was_forced(self) -> bool:
        return not self.main.transcripts[-1].call.may_think

    @property
    def _usual_token_s(self) -> float:
        """The forecast time per token; or its own, if the forecast was not yet measured."""
        if self._forecast.is_speed_measured:
            return self._forecast.token_s
        return self._token_s or self._forecast.token_s

    def _answer_tokens(self, token_s: float) -> float:
        """The time of the part of its answer that had to come by the deadline, in tokens."""
        if not self.admission.situation.times_whole_answer:
            return 0.0
        if not self._has_answered:
            return self._forecast.answers[self.admission.decision.budget.ending].typical
        last = self.main.transcripts[-1]
        return (last.started_s + last.latest_s - self._answer_began_s) / token_s

    def _forcing_s(self) -> float | None:
        """The time to first token of its forced call, or else of its slowest probe."""
        last = self.main.transcripts[-1]
        if self.main.is_answered_by_probe or not last.call.thought:
            waits_s = [probe.transcript.first_token_s for probe in self.main.probes]
            return max(filter(None, waits_s), default=None)
        if last.first_token_s is None:
            return (self.elapsed_s - last.started_s) * _UNFINISHED
        return last.first_token_s

    def _whole_slowdown(self) -> float | None:
        """Its latency divided by the median latency of its step's trials.

        None if the trials have no times, or if the caller's ceiling may have changed the budget.
        """
        situation, decision = self.admission.situation, self.admission.decision
        is_held_down = situation.ceiling is not None and decision.budget != decision.step.budget
        if decision.step.typical_s <= 0 or is_held_down:
            return None
        slowdown = self.elapsed_s / decision.step.typical_s
        if self._has_answered:
            return slowdown
        return max(slowdown, self._forecast.slowdown * _UNFINISHED)
