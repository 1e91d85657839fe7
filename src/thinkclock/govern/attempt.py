"""One admitted request, taken through the thinking loop against its deadline."""

import asyncio
import math
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from thinkclock.core.policy import Step, StopReason
from thinkclock.core.reply import Reply
from thinkclock.core.time import DeadlineFor, format_duration
from thinkclock.govern.decide import Admission, DeadlineCutoff
from thinkclock.govern.frontier import FrontierPosition
from thinkclock.govern.observation import Observation
from thinkclock.govern.outcome import DeadlineError, GovernedReply, Outcome
from thinkclock.models.protocol import Answer, Model, Thinking
from thinkclock.thinking.calls import Calls, ProbeCall
from thinkclock.thinking.loop import LoopSettings, ThinkingLoop
from thinkclock.thinking.probing import CurrentRule

Chunks: TypeAlias = asyncio.Queue[Thinking | Answer | None]
"""The chunks of a reply on their way to a caller that streams. None follows the last."""

_BUDGET_SPENT = 0.95
"""A reply that used this share of a server's budget was stopped by it: servers count tags too."""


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
        outcome: Gets the moments of its first token and of its answer.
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
        self._main = _Try()
        self._hedge: _Try | None = None
        self._winner: _Try | None = None
        """The try, main or hedge, whose answer began first."""

    async def run(self) -> GovernedReply:
        """The reply. Raises DeadlineError if no answer has begun by the deadline."""
        admission = self._admission
        settings = LoopSettings(server_budget=admission.decision.budget)
        if admission.decision.is_cut:
            settings = LoopSettings(
                cutoff=self._cutoff,
                forcing=admission.forcing,
                stop_rule=self._stop_rule,
                latest_prefill=admission.latest_prefill,
            )
        try:
            async with self._timeout:
                if admission.hedge_step is None:
                    reply = await self._follow(self._main, settings)
                else:
                    reply = await self._race(settings, admission.hedge_step)
        except TimeoutError:
            if not self._timeout.expired():
                raise  # a user's own model or stop rule timed out, not our deadline
            within = format_duration(self._slo.deadline_s)
            raise DeadlineError(f"The model gave no answer within {within}.") from None
        return self._governed(reply)

    @property
    def probes(self) -> list[ProbeCall]:
        """The probes that the request has made."""
        return self._main.calls.probes

    @property
    def skipped_thinking(self) -> bool | None:
        """Whether the model left its thinking empty; None if there was no thinking to watch."""
        calls = self._main.calls.transcripts
        if not self._admission.decision.is_cut or not calls or not calls[0].call.may_think:
            return None
        return calls[0].skipped_thinking

    async def _follow(self, this: _Try, settings: LoopSettings) -> Reply:
        """Run one try's thinking loop, forwarding its chunks and recording its calls."""
        loop = ThinkingLoop(self._model, self._admission.request, settings)
        async with aclosing(loop.events()) as events:
            async for event in events:
                if isinstance(event, Thinking | Answer):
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
                hedging = self._follow(self._hedge, LoopSettings(server_budget=cheaper.budget))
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
            self._chunks.put_nowait(chunk)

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

    def _timed_until_s(self) -> float:
        """The moment that is held against the deadline: the answer's start, or else now."""
        first_answer_s = self._outcome.first_answer_s
        if (
            self._admission.situation.policy.deadline_for is DeadlineFor.FIRST_ANSWER
            and first_answer_s is not None
        ):
            return first_answer_s
        return self._now()

    def observation(self) -> Observation:
        """What the request's calls have shown, whether or not they gave an answer."""
        return Observation(
            admission=self._admission,
            cutoff=self._cutoff,
            main=self._main.calls,
            answer=None if self._winner is None else self._winner.calls.transcripts[-1],
            elapsed_s=self._timed_until_s() - self._started_s,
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
        is_spent = budget.tokens is not None and thinking_tokens >= _BUDGET_SPENT * budget.tokens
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
            late=time_left_s < 0,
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
            probe_tokens=sum(probe.transcript.output_tokens for probe in calls.probes),
            confidence=None if calls.stop is None else calls.stop.probe.confidence,
            ceiling=None if ceiling is None else ceiling.value,
        )
