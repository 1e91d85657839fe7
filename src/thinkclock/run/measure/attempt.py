"""One attempt at one task: a trial for every budget that it still lacks, and its probes."""

import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from msgspec import structs

from thinkclock.core.budgets import Budget, Ending
from thinkclock.core.chat import Request
from thinkclock.core.probes import most_probe_places, most_probe_tokens, probe_places
from thinkclock.core.records import (
    ProbeRecord,
    ToolCallRecord,
    TraceRecord,
    TrialRecord,
)
from thinkclock.core.reply import End, Reply, Trace
from thinkclock.core.tasks import Task
from thinkclock.formats.runs.packing import pack_chunks, prefix_record, sequel_record, trace_of
from thinkclock.models.protocol import Model, ModelError, exceeds_context, is_bad_request
from thinkclock.run.failures import DOES_NOT_FIT, Retries, error_text
from thinkclock.run.runner import Sampling
from thinkclock.thinking.calls import Calls
from thinkclock.thinking.forcing import Forcing
from thinkclock.thinking.loop import Limits
from thinkclock.thinking.probing import probe_trace


class MostWork(NamedTuple):
    """The most that an attempt can take, apart from retries.

    Attributes:
        calls: The calls that it makes, each of which reads the prompt.
        output_tokens: The tokens that they write.
        resent_tokens: The thinking that they read again, to force an answer from it.
    """

    calls: int
    output_tokens: int
    resent_tokens: int


@dataclass(frozen=True)
class Attempt:
    """The job that gives a trial for each of some budgets.

    Budgets that are cut share one trace: the model thinks once, under the largest, and that
    thinking is replayed through the thinking loop under each. Any other budget takes a call.

    Attributes:
        task: The task.
        number: Which attempt at it this is, from 0.
        budgets: The budgets, smallest first.
        limits: How replies are held to them.
        sampling: The run's temperature and seed.
        stored_trace: The trace that an earlier command made for this attempt, if any.
        probes_new_trace: Whether a trace that it makes is probed.
        probes_stored_trace: Whether the stored one is, if it makes none.
        measured_caps: The budgets of its stored trials that a stop rule is compared with, each
            with the start of its trace. They are cut again if another trace is probed.
    """

    task: Task
    number: int
    budgets: tuple[Budget, ...]
    limits: Limits
    sampling: Sampling
    stored_trace: TraceRecord | None = None
    probes_new_trace: bool = False
    probes_stored_trace: bool = False
    measured_caps: tuple[tuple[Budget, float], ...] = ()

    async def run(self, model: Model) -> AsyncIterator[TraceRecord | TrialRecord]:
        async for record in self._run_cut_budgets(model):
            yield record
        for budget in self.budgets:
            if not self.limits.cuts(budget):
                yield await self._live_trial(model, budget)

    def most_work(self) -> MostWork:
        """An upper bound on this attempt's calls and tokens, for a dry run."""
        limits = self.limits
        sent = [budget for budget in self.budgets if not limits.cuts(budget)]
        calls = len(self.budgets)
        output_tokens = sum(limits.output_cap(budget) for budget in sent)
        cut = self._cut_budgets
        output_tokens += len(cut) * limits.answer_tokens
        probed_tokens = 0
        if self.probes_stored_trace and self.stored_trace is not None:
            probed_tokens = self.stored_trace.tokens
        if cut and limits.thinking_cap(cut[0]) > 0 and not self._stored_trace_covers(cut[0]):
            calls += 1
            output_tokens += limits.output_cap(cut[0])
            if self.probes_new_trace:
                probed_tokens = limits.thinking_cap(cut[0])
        resent_tokens = sum(limits.thinking_cap(budget) for budget in cut)

        if probed_tokens:
            calls += len(self.measured_caps)
            output_tokens += len(self.measured_caps) * limits.answer_tokens
            resent_tokens += sum(limits.thinking_cap(budget) for budget, _ in self.measured_caps)

        probes = most_probe_places(probed_tokens)
        return MostWork(
            calls=calls + probes,
            output_tokens=output_tokens + probes * most_probe_tokens(self._request),
            resent_tokens=resent_tokens + probes * probed_tokens,
        )

    @property
    def _request(self) -> Request:
        task = self.task
        return self.sampling.applied_to(task.request, task.scenario, task.id, self.number)

    @property
    def _cut_budgets(self) -> list[Budget]:
        """The budgets that share the trace, largest first, so the prefix cache always hits."""
        cut = [budget for budget in self.budgets if self.limits.cuts(budget)]

        def rank(budget: Budget) -> tuple[int, bool]:
            # The first makes the trace, and a brief ending would leave the model's answer out.
            return self.limits.thinking_cap(budget), budget.ending is not Ending.BRIEF

        return sorted(cut, key=rank, reverse=True)

    def _stored_trace_covers(self, budget: Budget) -> bool:
        """Whether the stored trace is long enough to replay under a budget, with no new call."""
        stored = self.stored_trace
        if stored is None:
            return False
        cap = self.limits.thinking_cap(budget)
        # A trace that was made for a brief ending stops where the model's own answer would begin.
        sequel = stored.sequel
        stops_at_answer = stored.complete and sequel and sequel.first_answer_seconds is None
        if stops_at_answer and budget.ending is not Ending.BRIEF and cap > stored.tokens:
            return False
        return stored.complete or stored.cap >= cap

    async def _run_cut_budgets(self, model: Model) -> AsyncIterator[TraceRecord | TrialRecord]:
        """Find or make a trace that is long enough, and cut a trial from it for each budget."""
        budgets = self._cut_budgets
        shared = None if budgets else self.stored_trace  # it may lack only its probes
        while budgets and shared is None:
            if self._stored_trace_covers(budgets[0]):
                shared = self.stored_trace
                break
            retries = Retries()
            try:
                shared = await self._think(model, budgets[0], retries)
            except ModelError as error:
                # A smaller budget may still fit in the context. Any other error fails them all.
                failed = budgets[:1] if exceeds_context(error) else budgets
                for budget in failed:
                    yield self._failed_trial(budget, error, retries)
                budgets = budgets[len(failed) :]
            else:
                yield shared
        if shared is not None:
            async for trial in self._cut_trials(model, shared, budgets):
                yield trial

    async def _think(self, model: Model, budget: Budget, retries: Retries) -> TraceRecord:
        """Have the model think up to a budget, and keep the trace."""
        started_at = time.time()
        trace = await retries.run(lambda: self.limits.loop(model, self._request, budget).record())
        return TraceRecord(
            scenario=self.task.scenario,
            task=self.task.id,
            attempt=self.number,
            started_at=started_at + retries.waited_s,
            cap=self.limits.thinking_cap(budget),
            tokens=trace.tokens,
            complete=trace.is_complete,
            estimated=trace.estimated,
            text=trace.text,
            chunks=pack_chunks(trace.chunks),
            sequel=None if trace.sequel is None else sequel_record(trace.sequel),
            prompt_tokens=trace.prompt.tokens,
            cached_tokens=trace.prompt.cached_tokens,
            retries=retries.count,
            waited_s=retries.waited_s,
        )

    async def _cut_trials(
        self, model: Model, shared: TraceRecord, budgets: list[Budget]
    ) -> AsyncIterator[TrialRecord]:
        """A trial for each budget and any probes, from one trace.

        Both work backwards from the trace's end, so each prompt's thinking is already cached.
        """
        trace = trace_of(shared)
        is_stored = shared is self.stored_trace
        is_probed = self.probes_stored_trace if is_stored else self.probes_new_trace
        probes = TraceProbes(model, self.limits.forcing, self._request, shared, trace, is_probed)
        if is_stored and model.capabilities.hardware is not None:
            await self._refill_cache(model, trace, budgets)
        past_the_end: dict[Ending | None, TrialRecord] = {}
        for budget in budgets:
            await probes.make_down_to(self.limits.thinking_cap(budget))
            if self.limits.thinking_cap(budget) <= trace.tokens:
                yield await self._replayed_trial(model, budget, shared, trace)
                continue
            # Every budget that the trace never reached gives the same reply, for each ending.
            trial = past_the_end.get(budget.ending)
            if trial is None or trial.error is not None:
                trial = await self._replayed_trial(model, budget, shared, trace)
                past_the_end[budget.ending] = trial
            yield structs.replace(trial, budget=budget.value)
        await probes.make_down_to(0)
        for budget, started_at in self.measured_caps if is_probed else ():
            if started_at != shared.started_at:
                trial = await self._replayed_trial(model, budget, shared, trace)
                if trial.error is None:  # or else the earlier trial stands
                    yield trial
        for probe in probes.records():
            yield probe

    async def _refill_cache(self, model: Model, trace: Trace, budgets: list[Budget]) -> None:
        """Warm the embedded engine's prefix cache with a stored trace, in an untimed call."""
        forced = [
            budget
            for budget in budgets
            if self.limits.thinking_cap(budget) <= trace.tokens
            or not trace.has_own_answer
            or budget.ending is Ending.BRIEF
        ]
        if not forced or forced[0].is_off:
            return
        one_token = replace(self.limits, answer_tokens=1)
        # On an error, the trial itself meets the same one, and records it.
        with suppress(ModelError):
            await one_token.loop(model, self._request, forced[0]).run(trace)

    async def _live_trial(self, model: Model, budget: Budget) -> TrialRecord:
        """The trial under a budget that the server enforces."""
        return await self._trial(
            budget, lambda: self.limits.loop(model, self._request, budget).run()
        )

    async def _replayed_trial(
        self, model: Model, budget: Budget, shared: TraceRecord, trace: Trace
    ) -> TrialRecord:
        """The trial whose thinking is a replay of the shared trace, unpacked as `trace`."""
        tries: list[Calls] = []

        def replay() -> Awaitable[Reply]:
            tries.append(Calls())
            return self.limits.loop(model, self._request, budget).run(trace, tries[-1])

        trial = await self._trial(budget, replay)
        if trial.error is not None:
            return trial
        return _pointing_into(shared, tries[-1].thinking, trial)

    async def _trial(self, budget: Budget, reply: Callable[[], Awaitable[Reply]]) -> TrialRecord:
        """The record of a reply, or of the error that was left after the retries."""
        retries = Retries()
        started_at = time.time()
        try:
            replied = await retries.run(reply)
        except ModelError as error:
            return self._failed_trial(budget, error, retries)
        return self._replied_trial(budget, replied, retries, started_at + retries.waited_s)

    def _blank_trial(self, budget: Budget, retries: Retries) -> TrialRecord:
        return TrialRecord(
            scenario=self.task.scenario,
            task=self.task.id,
            attempt=self.number,
            budget=budget.value,
            ending=budget.ending_name,
            deadline=self.task.deadline_s,
            retries=retries.count,
            waited_s=retries.waited_s,
        )

    def _replied_trial(
        self, budget: Budget, reply: Reply, retries: Retries, started_at: float
    ) -> TrialRecord:
        usage = reply.usage
        return structs.replace(
            self._blank_trial(budget, retries),
            started_at=started_at,
            thinking=reply.thinking,
            answer=reply.answer,
            answer_probabilities=tuple(math.exp(each) for each in reply.logprobs),
            tool_calls=tuple(map(ToolCallRecord.of_call, reply.tool_calls)),
            finish=reply.finish,
            forced=reply.forced,
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=usage.cached_tokens,
            thinking_tokens=usage.thinking_tokens,
            output_tokens=usage.output_tokens,
            thinking_estimated=usage.thinking_estimated,
            first_token_seconds=usage.first_token_s,
            first_answer_seconds=usage.first_answer_s,
            seconds=usage.seconds,
        )

    def _failed_trial(self, budget: Budget, error: ModelError, retries: Retries) -> TrialRecord:
        trial = self._blank_trial(budget, retries)
        trial.error = error_text(error)
        trial.server_failed = not is_bad_request(error)
        if exceeds_context(error):
            trial.error = (
                f"the prompt with {self.limits.thinking_cap(budget):,} tokens of thinking and "
                f"{self.limits.answer_tokens:,} of answer {DOES_NOT_FIT}; {trial.error}"
            )
        return trial


def _pointing_into(shared: TraceRecord, replayed: Trace, trial: TrialRecord) -> TrialRecord:
    """A trial that refers to its prefix of the shared trace, instead of copying the text."""
    prefix = prefix_record(shared, replayed)
    return structs.replace(
        trial,
        from_trace=prefix,
        thinking=trial.thinking[prefix.characters :],
        composed=True,
        concurrency=shared.concurrency,
        # The model's own answer came in the trace's call, and took none of its own.
        started_at=trial.started_at if trial.forced else shared.started_at,
    )


class TraceProbes:
    """Probes a trace at its end and at the ends of its steps, from the last to the first.

    Args:
        model: The model that thought it.
        forcing: How the run's answers are forced.
        request: What it thought about.
        shared: The trace's record.
        trace: The same, unpacked.
        is_wanted: With False, there are no probes to make.
    """

    def __init__(
        self,
        model: Model,
        forcing: Forcing,
        request: Request,
        shared: TraceRecord,
        trace: Trace,
        is_wanted: bool,
    ) -> None:
        self._model = model
        self._forcing = forcing
        self._request = request
        self._shared = shared
        self._trace = trace
        self._places: list[int] = []
        if is_wanted and trace.tokens:
            self._places = sorted({*probe_places(trace.chunks), trace.tokens})
        self._made: list[ProbeRecord] = []

    async def make_down_to(self, tokens: int) -> None:
        """Make the remaining probes whose places are at or past `tokens`."""
        while self._places and self._places[-1] >= tokens:
            probe = await self._probe(self._places.pop())
            self._made.append(probe)
            if probe.error is not None:
                # Only the failure is stored, so that the same command probes this trace again.
                self._made = [probe]
                self._places = []

    def records(self) -> list[ProbeRecord]:
        """The probes in order. The last, at the trace's end, marks the set as complete."""
        return self._made[::-1]

    async def _probe(self, tokens: int) -> ProbeRecord:
        """Probe the trace after this many tokens. A failed call gives a record with its error."""
        so_far = Trace([chunk for chunk in self._trace.chunks if chunk.tokens <= tokens])
        blank = ProbeRecord(
            scenario=self._shared.scenario,
            task=self._shared.task,
            attempt=self._shared.attempt,
            budget=tokens,
            from_trace=prefix_record(self._shared, so_far),
            form=self._request.form.value,
        )
        try:
            probe = await Retries().run(
                lambda: probe_trace(self._model, self._forcing, self._request, so_far)
            )
        except ModelError as error:
            is_servers_fault = not is_bad_request(error)
            return structs.replace(blank, error=error_text(error), server_failed=is_servers_fault)
        end = probe.transcript.end or End()
        return structs.replace(
            blank,
            answer=probe.answer,
            tool_calls=tuple(map(ToolCallRecord.of_call, probe.tool_calls)),
            confidence=probe.confidence,
            finish=end.finish,
            forced=True,
            prompt_tokens=end.prompt_tokens,
            cached_tokens=end.cached_tokens,
            thinking_tokens=tokens,
            output_tokens=tokens + probe.transcript.output_tokens,
        )
