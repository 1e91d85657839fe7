"""One admitted request, taken through the thinking loop against its deadline."""

import asyncio
import math
from dataclasses import replace
from functools import partial

from thinkclock.core.budgets import Budget
from thinkclock.core.policy import Step, StopReason
from thinkclock.core.reply import Reply
from thinkclock.core.time import DeadlineFor, format_duration
from thinkclock.govern import latency
from thinkclock.govern.decide import Admission, GovernedRule
from thinkclock.govern.frontier import FrontierPosition
from thinkclock.govern.latency import Lesson
from thinkclock.govern.outcome import DeadlineError, GovernedReply
from thinkclock.models.protocol import Answer, Model, Thinking
from thinkclock.thinking.calls import Transcript, usage_of
from thinkclock.thinking.loop import Listener, Restraint, ThinkingLoop
from thinkclock.thinking.probing import Probe, Threshold

_MAIN = "main"
_FALLBACK = "fallback"

_FALLBACK_MARGIN = 1.1
"""The cheaper call starts a tenth earlier than its slow trials would need."""
_BUDGET_SPENT = 0.95
"""A server that has thought for this share of its budget is taken to have been stopped by it."""


class GovernedAttempt:
    """Runs one request, and tells what its calls showed.

    Args:
        model: The model to call.
        admission: The request, with its budget and deadline.
        position: The rule that the load calls for, if the policy has a frontier.
        listener: Is told each chunk of the reply, for a caller that streams.
    """

    def __init__(
        self,
        model: Model,
        admission: Admission,
        position: FrontierPosition | None,
        listener: Listener | None,
    ) -> None:
        self._model = model
        self._position = position
        self._admission = admission
        self._forcing = admission.forcing
        self._listener = listener
        self._now = asyncio.get_running_loop().time
        self._started_s = self._now()
        self._rule = GovernedRule(admission, position, self._started_s)
        self._terms = admission.terms
        self._has_deadline = self._terms.due_s < math.inf
        self._timeout = asyncio.timeout_at(self._terms.due_s if self._has_deadline else None)
        self._loops: dict[str, ThinkingLoop] = {}
        """The request's loop under _MAIN, and under _FALLBACK a cheaper one if that is started."""
        self._racers: dict[str, asyncio.Task[Reply]] = {}
        """The tasks that run those loops, under the same names, when a fallback is allowed."""
        self._fallback_started_s = 0.0
        """How long after the main loop the cheaper one started."""
        self._winner: str | None = None
        """The loop whose answer began first."""
        self._met_at_s: float | None = None
        """When the answer began, if that is all that the deadline asks."""

    async def run(self) -> GovernedReply:
        """The reply. Raises DeadlineError if no answer has begun by the deadline."""
        try:
            async with self._timeout:
                reply = await self._reply()
        except TimeoutError:
            within = format_duration(self._terms.deadline_s)
            raise DeadlineError(f"The model gave no answer within {within}.") from None
        return self._account(reply)

    @property
    def probes(self) -> list[Probe]:
        """Those that it has made."""
        return self._loops[_MAIN].probes

    @property
    def skipped_thinking(self) -> bool | None:
        """Whether the model left its thinking empty; None if no thinking was to be watched."""
        calls = self._loops[_MAIN].transcripts
        if not self._admission.cut or not calls or not calls[0].call.may_think:
            return None
        return calls[0].skipped_thinking

    async def _reply(self) -> Reply:
        admission = self._admission
        if admission.cut:
            restraint = Restraint(
                rule=self._rule,
                forcing=self._forcing,
                sure=self._threshold(),
                latest_prefill=admission.latest_prefill,
            )
        else:
            restraint = Restraint(server_budget=admission.budget)
        main = self._add_loop(_MAIN, restraint)
        if admission.fallback_step is None:
            return await main.run()
        return await self._race(main, admission.fallback_step)

    def _threshold(self) -> Threshold | None:
        """What gives the confidence at which to stop, if this request is probed."""
        position = self._position
        if position is None or not position.can_probe(self._now()):
            return None
        return lambda: position.rule().threshold

    async def _race(self, main: ThinkingLoop, cheaper: Step) -> Reply:
        """Run the main loop; if it still thinks at the last moment for a cheaper one, both."""
        needed_s = cheaper.slow_s * self._admission.forecast.slowdown * _FALLBACK_MARGIN
        head_start_s = self._terms.aim_s - self._now() - needed_s
        self._racers[_MAIN] = asyncio.create_task(main.run())
        try:
            finished, _ = await asyncio.wait(self._racers.values(), timeout=head_start_s)
            if not finished and self._winner is None:
                fallback = self._add_loop(_FALLBACK, Restraint(server_budget=cheaper.budget))
                self._fallback_started_s = self._now() - self._started_s
                self._racers[_FALLBACK] = asyncio.create_task(fallback.run())
            await asyncio.wait(self._racers.values())
            return self._racers[self._winner or _MAIN].result()
        finally:
            for racer in self._racers.values():
                racer.cancel()
            await asyncio.gather(*self._racers.values(), return_exceptions=True)

    def _add_loop(self, name: str, restraint: Restraint) -> ThinkingLoop:
        listener = partial(self._on_chunk, name)
        self._loops[name] = ThinkingLoop(self._model, self._admission.request, restraint, listener)
        return self._loops[name]

    def _on_chunk(self, name: str, chunk: Thinking | Answer) -> None:
        """Pass on the main loop's thinking, and the answer of the loop that gave one first."""
        if isinstance(chunk, Answer) and self._winner is None:
            self._answer_began(name)
        source = self._winner if isinstance(chunk, Answer) else _MAIN
        if self._listener is not None and name == source:
            self._listener(chunk)

    def _answer_began(self, name: str) -> None:
        self._winner = name
        for other, racer in self._racers.items():
            if other != name:
                racer.cancel()
        if self._timeout.expired():
            return
        # A late answer is worth more than half of one, so one that has begun may finish.
        self._timeout.reschedule(None)
        if self._admission.deadline_for is DeadlineFor.FIRST_ANSWER:
            self._met_at_s = self._now()

    def _timed_until_s(self) -> float:
        """The moment that is held against the deadline: the answer's start, or else now."""
        if self._met_at_s is not None:
            return self._met_at_s
        return self._now()

    def lesson(self, streams: float, *, compares_tokens: bool) -> Lesson:
        """What its calls have shown, whether or not they gave an answer.

        Args:
            streams: How many requests ran at once meanwhile, on average.
            compares_tokens: Whether the policy has a speed per token to compare with.
        """
        main = self._loops[_MAIN]
        calls = main.transcripts[:1] if main.answering_probe else main.transcripts
        if not calls:
            return Lesson(streams=streams)
        is_cut = self._admission.cut
        by_tokens = is_cut or (calls[0].counted and compares_tokens)
        answer_tokens = None
        if self._winner is not None:
            answer_tokens = latency.answer_tokens(self._loops[self._winner].transcripts[-1])
        return Lesson(
            streams=streams,
            first_token_s=latency.first_token_s(calls[0]),
            token_s=latency.token_s(calls[0], is_cut=is_cut),
            slowdown=None if by_tokens else self._whole_slowdown(),
            forcing_s=latency.forcing_s(calls, main.probes, self._now() - self._started_s),
            avoided_forcing=self._admission.avoids_second_call,
            ending=self._forcing.ending,
            answer_tokens=answer_tokens,
        )

    def _whole_slowdown(self) -> float | None:
        """Its time over that of its step's trials, if those had one."""
        admission = self._admission
        typical_s = admission.step.typical_s
        is_held_down = admission.ceiling is not None and admission.budget != admission.step.budget
        if typical_s <= 0 or is_held_down:
            return None
        slowdown = (self._timed_until_s() - self._started_s) / typical_s
        if self._winner != _MAIN:
            return max(slowdown, self._admission.forecast.slowdown * latency.UNFINISHED_SLOWDOWN)
        return slowdown

    def _stop_reason(self, thinking_tokens: int) -> StopReason:
        admission = self._admission
        if self._winner == _FALLBACK:
            return StopReason.DEADLINE
        if self._loops[_MAIN].sure_probe is not None:
            return StopReason.SURE
        if admission.cut:
            return self._rule.reason or StopReason.MODEL
        budget = admission.budget
        is_spent = budget.tokens is not None and thinking_tokens >= _BUDGET_SPENT * budget.tokens
        return admission.limited_by if is_spent or budget.is_off else StopReason.MODEL

    def _all_transcripts(self) -> list[Transcript]:
        """Those of every call that was made, with that of the answer last."""
        main = self._loops[_MAIN].transcripts
        if _FALLBACK not in self._loops:
            return main
        fallback = [
            replace(each, started_s=self._fallback_started_s)
            for each in self._loops[_FALLBACK].transcripts
        ]
        return main + fallback if self._winner == _FALLBACK else fallback + main

    def _account(self, reply: Reply) -> GovernedReply:
        admission = self._admission
        transcripts = self._all_transcripts()
        main = self._loops[_MAIN]
        usage = usage_of(transcripts, main.asides, main.given_tokens)
        every_call = [*transcripts, *(probe.transcript for probe in main.asides)]
        time_left_s = self._terms.due_s - self._timed_until_s()
        budget: Budget = admission.budget
        thinking = reply.thinking
        if self._winner == _FALLBACK:
            budget = transcripts[-1].call.budget
            thinking = transcripts[0].trace.text  # what a caller that streams has been shown
        return GovernedReply(
            answer=reply.answer,
            thinking=thinking,
            budget=budget.value,
            forced=reply.forced,
            fallback=self._winner == _FALLBACK,
            late=time_left_s < 0,
            seconds=self._now() - self._terms.arrived_s,
            time_left_s=time_left_s if self._has_deadline else None,
            calls=len(every_call),
            prompt_tokens=usage.prompt_tokens,
            output_tokens=sum(each.output_tokens for each in every_call),
            thinking_tokens=usage.thinking_tokens or 0,
            usage_estimated=not all(each.counted for each in every_call),
            finish=reply.finish,
            tool_calls=reply.tool_calls,
            usage=usage,
            fields=reply.fields,
            ending=budget.ending_name,
            stopped_by=self._stop_reason(usage.thinking_tokens or 0).value,
            probes=len(main.probes),
            probe_tokens=sum(probe.transcript.output_tokens for probe in main.probes),
            confidence=None if main.sure_probe is None else main.sure_probe.confidence,
            ceiling=None if admission.ceiling is None else admission.ceiling.value,
        )
