"""One admitted request: taken through the thinking loop, and then read for what it has shown."""

import asyncio
import math
from contextlib import aclosing
from dataclasses import dataclass, field, replace

from thinkclock.core.budgets import Budget, most_tokens
from thinkclock.core.policy import BUDGET_SPENT, Step, StopReason
from thinkclock.core.reply import Reply
from thinkclock.core.time import format_duration
from thinkclock.govern import latency
from thinkclock.govern.decide import DELIVERY_S, Admission, DeadlineCutoff
from thinkclock.govern.frontier import FrontierPosition
from thinkclock.govern.latency import Forecast, LatencySample
from thinkclock.govern.outcome import DeadlineError, GovernedReply, Outcome
from thinkclock.govern.promise import Residual
from thinkclock.models.protocol import Answer, Model, ModelError, Thinking, exceeds_context
from thinkclock.thinking.calls import SAME_MOMENT_S, Calls, Transcript
from thinkclock.thinking.loop import LoopSettings, ThinkingLoop
from thinkclock.thinking.probing import CurrentRule

_THINKING_BATCH_S = 0.1
"""Thinking goes to its caller in batches, ten a second, which still reads as a stream. A write for
each token would be a third of the CPU that a token costs."""

_UNFINISHED = 1.25
"""A call that was hung up on shows only a lower bound of its time. Dropping it would bias the
estimates downwards, so it counts as this many times that bound: three in a row double them."""
_LONG_THINKING = 100
"""The fewest tokens whose delay is put down wholly to their speed. In a shorter thought, one stall
would pass for a server that is several times slower."""


class Chunks:
    """The chunks of a reply on their way to a caller that streams.

    The first is handed over at once, and so is each of the answer, with any thinking that waits.
    """

    def __init__(self) -> None:
        self._waiting: list[Thinking | Answer] = []
        self._is_ready = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._is_first = True
        self._has_ended = False

    def put(self, chunk: Thinking | Answer) -> None:
        """Add a chunk."""
        self._waiting.append(chunk)
        if self._is_first or isinstance(chunk, Answer):
            self._is_first = False
            self._flush()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_THINKING_BATCH_S, self._flush)

    def end(self) -> None:
        """Say that no more will come."""
        self._has_ended = True
        self._flush()

    async def take(self) -> list[Thinking | Answer]:
        """All that is waiting, once some is due; nothing after the last."""
        while not self._has_ended:
            await self._is_ready.wait()
            self._is_ready.clear()
            if self._waiting:
                break
        batch, self._waiting = self._waiting, []
        return batch

    def _flush(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        self._is_ready.set()


@dataclass(eq=False)
class _Try:
    """One run of the thinking loop: the request's main one, or its hedge.

    Attributes:
        started_s: How long after the main one it started.
        calls: Its calls so far.
        task: What runs it, if it races the other.
    """

    started_s: float = 0.0
    calls: Calls = field(default_factory=Calls)
    task: asyncio.Task[Reply] | None = None


class GovernedAttempt:
    """Runs one request against its deadline, and keeps the calls that it made.

    Args:
        model: The model to call.
        admission: The request, with its budget and deadline.
        outcome: Gets its calls, and the moments of its first token and of its answer.
        position: The rule that the load calls for, if the policy has a frontier.
        stop_rule: Gives the rule for its probes, if it is probed.
        chunks: Gets each chunk of the reply, for a caller that streams.
    """

    def __init__(
        self,
        model: Model,
        admission: Admission,
        outcome: Outcome,
        *,
        position: FrontierPosition | None,
        stop_rule: CurrentRule | None,
        chunks: Chunks | None,
    ) -> None:
        self._model = model
        self._admission = admission
        self._outcome = outcome
        self._stop_rule = stop_rule
        self._chunks = chunks
        self._now = asyncio.get_running_loop().time
        self._started_s = self._now()
        self._cutoff = DeadlineCutoff(admission, position, self._started_s)
        self._slo = admission.slo
        self._has_deadline = self._slo.due_s < math.inf
        self._timeout = asyncio.timeout_at(self._slo.due_s if self._has_deadline else None)
        self._main = _Try(calls=outcome.calls)
        self._hedge: _Try | None = None
        self._winner: _Try | None = None
        """The try, main or hedge, whose answer began first."""
        self._is_finished = False

    async def run(self) -> GovernedReply:
        """The reply. Raises DeadlineError if no answer has begun by the deadline."""
        admission = self._admission
        settings = LoopSettings(end_by_s=self._slo.due_s if self._slo.is_timeout else math.inf)
        decision = admission.decision
        if not decision.is_cut:
            settings = replace(settings, server_budget=decision.budget)
        else:
            forecast = admission.situation.forecast
            settings = replace(
                settings,
                cutoff=self._cutoff,
                server_budget=decision.budget if decision.is_also_sent else Budget(),
                first_call_cap=admission.situation.first_call_cap(decision),
                token_s=None if forecast.is_guess else forecast.token_s,
                forcing=admission.forcing,
                stop_rule=self._stop_rule,
                latest_prefill=admission.latest_prefill,
            )
        try:
            async with self._timeout:
                if admission.hedge_step is None:
                    reply = await self._follow_main(settings)
                else:
                    reply = await self._race(settings, admission.hedge_step)
        except TimeoutError:
            if not self._timeout.expired():
                raise  # a user's own model or stop rule timed out, not our deadline
            within = format_duration(self._slo.deadline_s)
            raise DeadlineError(
                f"The model gave no answer within {within}. If that is usual, allow more time."
            ) from None
        self._is_finished = not self._is_cut_off(reply)
        return self._governed(reply)

    @property
    def is_overdue(self) -> bool:
        """Whether it is too late by now for its caller to get the reply in time."""
        return self._timed_until_s() > self._slo.due_s - DELIVERY_S

    @property
    def skipped_thinking(self) -> bool | None:
        """Whether the model left its thinking empty; None if there was no thinking to watch."""
        calls = self._main.calls.transcripts
        if not self._admission.decision.is_cut or not calls or calls[0].is_forced:
            return None
        return calls[0].skipped_thinking

    async def _follow_main(self, settings: LoopSettings) -> Reply:
        """Run the main try; and again with no cap of ours, if that is too high for the model."""
        try:
            return await self._follow(self._main, settings)
        except ModelError as error:
            has_begun = self._outcome.first_token_s is not None
            if settings.first_call_cap is None or has_begun or not exceeds_context(error):
                raise
        self._main.calls.transcripts.clear()
        if (original := self._admission.request.original) is not None:
            original.streams.clear()
        return await self._follow(self._main, replace(settings, first_call_cap=None))

    async def _follow(self, this: _Try, settings: LoopSettings) -> Reply:
        """Run one try's thinking loop, forwarding its chunks and recording its calls."""
        loop = ThinkingLoop(self._model, self._admission.request, settings)
        async with aclosing(loop.events()) as events:
            async for event in events:
                if isinstance(event, (Thinking, Answer)):
                    self._pass_on(event, this)
                else:
                    this.calls.add(event)
        assert isinstance(event, Reply)
        return event

    async def _race(self, settings: LoopSettings, cheaper: Step) -> Reply:
        """Run a hedged request, and return the reply whose answer begins first.

        If the main call is still thinking when the `cheaper` step has only just time to finish, a
        second call is started under that step.
        """
        head_start_s = self._slo.aim_s - self._now() - self._admission.situation.time_for(cheaper)
        self._main.task = asyncio.create_task(self._follow(self._main, settings))
        tasks = [self._main.task]
        try:
            finished, _ = await asyncio.wait(tasks, timeout=head_start_s)
            if not finished and self._winner is None:
                self._hedge = _Try(started_s=self._now() - self._started_s)
                hedging = self._follow(self._hedge, replace(settings, server_budget=cheaper.budget))
                self._hedge.task = asyncio.create_task(hedging)
                tasks.append(self._hedge.task)
            await asyncio.wait(tasks)
            return tasks[-1 if self._hedge_won else 0].result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _pass_on(self, chunk: Thinking | Answer, source: _Try) -> None:
        """Forward a chunk if it is the main call's thinking, or the winning call's answer."""
        is_answer = isinstance(chunk, Answer)
        if is_answer and self._winner is None:
            self._answer_began(source)
        if source is not (self._winner if is_answer else self._main):
            return
        if self._outcome.first_token_s is None:
            self._outcome.first_token_s = self._outcome.first_answer_s or self._now()
        if self._chunks is not None:
            self._chunks.put(chunk)

    def _answer_began(self, winner: _Try) -> None:
        """Record the winner, cancel the other call, and lift the deadline's timeout."""
        self._winner = winner
        self._outcome.first_answer_s = self._now()
        loser = self._hedge if winner is self._main else self._main
        if loser is not None and loser.task is not None:
            loser.task.cancel()
        if not self._timeout.expired():
            # A late answer is better than a truncated one, so let it finish.
            self._timeout.reschedule(None)

    @property
    def _hedge_won(self) -> bool:
        return self._winner is not None and self._winner is self._hedge

    def _is_cut_off(self, reply: Reply) -> bool:
        """Whether an answer was ended by its client's timeout."""
        is_due = self._now() >= self._slo.due_s - SAME_MOMENT_S
        return self._slo.is_timeout and is_due and reply.finish == "length"

    def _timed_until_s(self) -> float:
        """The moment that is held against the deadline: the answer's start, or else now."""
        first_answer_s = self._outcome.first_answer_s
        if self._slo.is_for_start and first_answer_s is not None:
            return first_answer_s
        return self._now()

    def observation(self) -> "Observation":
        """What the request's calls have shown, whether or not they gave an answer."""
        return Observation(
            admission=self._admission,
            cutoff=self._cutoff,
            main=self._main.calls,
            answer=None if self._winner is None else self._winner.calls.transcripts[-1],
            elapsed_s=self._timed_until_s() - self._started_s,
            is_finished=self._is_finished,
        )

    def _stop_reason(self, thinking_tokens: int) -> StopReason:
        """Why the thinking ended. Under a server-enforced budget, it is inferred from the count."""
        admission = self._admission
        if self._hedge_won:
            return StopReason.DEADLINE
        if self._main.calls.stop is not None:
            return StopReason.SURE
        if admission.decision.is_cut:
            return self._cutoff.reason or StopReason.MODEL
        budget = admission.decision.budget
        is_spent = budget.tokens is not None and thinking_tokens >= BUDGET_SPENT * budget.tokens
        return admission.limited_by if is_spent or budget.is_off else StopReason.MODEL

    def _all_calls(self) -> Calls:
        """The calls of the main try and the hedge, with the one that gave the answer last."""
        main = self._main.calls
        if self._hedge is None:
            return main
        started_s = self._hedge.started_s
        hedge = [replace(each, started_s=started_s) for each in self._hedge.calls.transcripts]
        return Calls(main.transcripts + hedge if self._hedge_won else hedge + main.transcripts)

    def _governed(self, reply: Reply) -> GovernedReply:
        """The loop's reply, with an account of its budget and its time."""
        admission = self._admission
        calls = self._all_calls()
        usage = reply.usage if self._hedge is None else calls.usage()
        time_left_s = self._slo.due_s - self._timed_until_s()
        budget = admission.decision.budget
        ceiling = admission.situation.ceiling
        thinking = reply.thinking
        if self._hedge_won:
            budget = calls.transcripts[-1].call.budget
            thinking = calls.thinking.text  # what a caller that streams has been shown
        return GovernedReply(
            answer=reply.answer,
            thinking=thinking,
            budget=budget.value,
            forced=reply.forced,
            fallback=self._hedge_won,
            late=time_left_s < 0 or not self._is_finished,
            seconds=self._now() - self._slo.arrived_s,
            time_left_s=time_left_s if self._has_deadline else None,
            calls=len(calls.every_call),
            prompt_tokens=usage.prompt_tokens,
            output_tokens=sum(each.output_tokens for each in calls.every_call),
            thinking_tokens=usage.thinking_tokens or 0,
            usage_estimated=not all(each.counted for each in calls.every_call),
            finish=reply.finish,
            tool_calls=reply.tool_calls,
            usage=usage,
            fields=reply.fields,
            ending=budget.ending_name,
            stopped_by=self._stop_reason(usage.thinking_tokens or 0).value,
            probes=len(calls.probes),
            probe_tokens=calls.probe_tokens,
            confidence=None if calls.stop is None else calls.stop.probe.confidence,
            ceiling=None if ceiling is None else ceiling.value,
        )


@dataclass(frozen=True, kw_only=True)
class Observation:
    """One request that has ended, with or without an answer.

    Attributes:
        admission: The request, with its budget and its forecast.
        cutoff: What watched its thinking.
        main: Its calls, apart from any hedge.
        answer: The call that gave its answer, if one did.
        elapsed_s: The time from its first call to the moment that is held against its deadline.
        is_finished: Whether its answer came to an end.
    """

    admission: Admission
    cutoff: DeadlineCutoff
    main: Calls
    answer: Transcript | None
    elapsed_s: float
    is_finished: bool

    def sample(self, streams: float) -> LatencySample:
        """The latency that it measured, while so many requests ran at once on average."""
        if not self.main.transcripts:
            return LatencySample(streams=streams)
        decision = self.admission.decision
        has_speed = self.admission.situation.policy.speed is not None
        by_tokens = decision.is_cut or (has_speed and self._token_s is not None)
        token_s = self._token_s
        if token_s is None and not decision.is_cut and not self._has_answered:
            token_s = self._forecast.token_s * _UNFINISHED
        return LatencySample(
            streams=streams,
            first_token_s=self._first_token_s(),
            token_s=token_s,
            slowdown=None if by_tokens else self._whole_slowdown(),
            forcing_s=self._forcing_s(),
            avoided_forcing=decision.avoids_second_call,
            ending=decision.budget.ending,
            answer_tokens=None if self.answer is None else latency.answer_tokens(self.answer),
        )

    def error(self) -> Residual[float] | None:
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
    def _hands_over(self) -> bool:
        return self.admission.forcing.hands_over

    def _first_token_s(self) -> float | None:
        """Its time to first token. A summary of the thinking comes too late to show that."""
        if self._hands_over:
            last = self.main.transcripts[-1]
            return latency.first_token_s(last) if last.is_forced else None
        return latency.first_token_s(self.main.transcripts[0])

    @property
    def _has_answered(self) -> bool:
        """Whether the answer came from its main calls."""
        return self.answer is self.main.transcripts[-1]

    @property
    def _token_s(self) -> float | None:
        """The time per token that its first call measured; or in a handover, its last."""
        if self._hands_over:
            return self.main.transcripts[-1].steady_token_s
        return latency.token_s(self.main.transcripts[0], is_cut=self.admission.decision.is_cut)

    @property
    def _answer_began_s(self) -> float:
        """When its answer began, counted from its first call."""
        last = self.main.transcripts[-1]
        if not self._has_answered or last.first_answer_s is None:
            return self.elapsed_s
        return last.started_s + last.first_answer_s

    def _error_after_cut(self) -> Residual[float]:
        """The error in the time from the end of the thinking to the end of the answer."""
        forecast = self._forecast
        ended_s = self.cutoff.stopped_s
        if ended_s is None:  # the model ended its thinking itself
            ended_s = self.main.transcripts[0].last_token_s if self._was_forced else None
        at_s = self._answer_began_s if ended_s is None else ended_s
        forcing_s, token_s = self.cutoff.forecast_answer(self.main.thinking, at_s)
        is_measured = forecast.forcing_s is not None
        if self._hands_over:
            token_s = self._usual_token_s
        elif not self.main.thinking.chunks:  # the forced call is the first to read the prompt
            forcing_s, is_measured = forecast.first_token_s, forecast.is_wait_measured
            token_s = self._usual_token_s

        extra_wait_s = 0.0
        if ended_s is not None and is_measured:
            waited_s = self._answer_began_s - ended_s
            extra_wait_s = waited_s * (1 if self._has_answered else _UNFINISHED) - forcing_s
        return Residual(extra_wait_s, 1.0, self._answer_tokens(token_s))

    def _error_of_whole_call(self) -> Residual[float]:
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
        return Residual(extra_wait_s, ratio, unexplained + self._answer_tokens(token_s))

    @property
    def _was_forced(self) -> bool:
        return self.main.transcripts[-1].is_forced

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
        tokens = (last.started_s + last.latest_s - self._answer_began_s) / token_s
        return tokens if self.is_finished else tokens * _UNFINISHED

    def _forcing_s(self) -> float | None:
        """The time to first token of its forced call, or else of its slowest probe."""
        last = self.main.transcripts[-1]
        if self._hands_over and last.is_forced and last.answering:
            return last.first_answer_s  # it may have thought a little first
        is_second_call = last.is_forced if self._hands_over else bool(last.call.thought)
        if self.main.is_answered_by_probe or not is_second_call:
            waits_s = [probe.transcript.first_token_s for probe in self.main.probes]
            return max(filter(None, waits_s), default=None)
        if last.first_token_s is None or self._hands_over:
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
