"""A few calls before a run: does the server answer, obey the budget, and report usage?"""

import re
from collections.abc import AsyncIterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from thinkclock.core.budgets import Budget, Ending, no_effect, overshoots
from thinkclock.core.chat import Request
from thinkclock.core.errors import InputError, quoted
from thinkclock.core.notices import Notice
from thinkclock.core.records import CheckRecord, NoticeRecord
from thinkclock.core.reply import Identity, Reply, Trace
from thinkclock.models.protocol import (
    Control,
    Model,
    ModelError,
    Prefill,
    exceeds_context,
    usable_controls,
)
from thinkclock.run.failures import Retries, Retrying
from thinkclock.thinking.calls import Calls, Transcript
from thinkclock.thinking.check import QUESTION, check_forcing
from thinkclock.thinking.loop import Limits, LoopSettings, ThinkingLoop
from thinkclock.thinking.probing import why_probes_fail

SHORT_TOKENS = 16
"""The length of the calls that only have to show that something works."""
_RAN_OUT = re.compile(r"limit was reached")
"""How OpenAI words the 400 for a reply that spent so short a cap on thinking."""
_TRIES_AT_THINKING = 3
"""A model that usually thinks may skip it once, so each try has another seed."""
_MISCOUNT = 1.5
"""From this many tokens per chunk, counting chunks undercounts enough to warn of."""


@dataclass(frozen=True)
class Check:
    """The job that finds the control to use, and what the user should be warned of.

    Attributes:
        request: One like those of the run.
        budgets: The run's budgets, smallest first.
        limits: The run's caps. Its control is what the check decides.
        asked: The control that the user insists on, if any.
        earlier_prefill: How the run has forced its answers so far, if it has.
        had_endings: Whether it has had endings or probes, whose settings it then has to keep.
        makes_calls: Whether to try the server at all. If not, the best control is trusted.
        wants_probes: Whether the run's traces are to be probed.
        earlier_identity: What the server called its model in the run's earlier checks.
    """

    request: Request
    budgets: tuple[Budget, ...]
    limits: Limits
    asked: Control | None = None
    earlier_prefill: Prefill | None = None
    had_endings: bool = False
    makes_calls: bool = True
    wants_probes: bool = False
    earlier_identity: Identity = field(default_factory=Identity)

    @property
    def has_brief_answers(self) -> bool:
        """Whether the run may force brief answers: under its endings, or as probes."""
        return bool(self.endings) or self.wants_probes

    @property
    def endings(self) -> tuple[Ending, ...]:
        """The endings that the budgets have."""
        return tuple(sorted({budget.ending for budget in self.budgets if budget.ending}))

    async def run(self, model: Model) -> AsyncIterator[CheckRecord]:
        controls = usable_controls(model.capabilities.controls, self.budgets, self.asked)
        checker = _Checker(self, model)
        control = controls[0]
        can_probe = control is Control.CUT
        if self.makes_calls:
            try:
                control = await checker.working_control(controls)
                can_probe = self.wants_probes and await checker.can_probe(control)
            except ModelError as error:
                cause = f"answered HTTP {error.status}" if error.status else "did not answer"
                advice = "check `model`, `base_url`, `control` and `budgets`"
                if exceeds_context(error):
                    advice = "it tries the first task, so shorten that one or leave it out"
                raise InputError(
                    f"The check before the run failed: the server {cause} ({error}); {advice}."
                ) from None
        identity = checker.identity
        keeps_prefix = self.has_brief_answers or self.had_endings
        yield CheckRecord(
            control=control.value,
            budgets=list(dict.fromkeys(budget.value for budget in self.budgets)),
            warnings=[],
            notices=tuple(NoticeRecord(each.code, each.figures) for each in checker.warnings),
            prefill=checker.prefill,
            endings=self.endings,
            brief_prefix=self.limits.brief_prefix if keeps_prefix else None,
            has_switch=checker.has_switch,
            can_probe=can_probe if self.wants_probes else None,
            upstream_model=identity.model or self.earlier_identity.model,
            fingerprint=identity.fingerprint or self.earlier_identity.fingerprint,
        )


@dataclass(frozen=True)
class SameModelCheck:
    """The job that refuses to extend a run if the server's model has changed since it began.

    Attributes:
        measured_on: What the server called its model then.
        out: The run's folder, for the error.
    """

    measured_on: Identity
    out: Path

    async def run(self, model: Model) -> AsyncIterator[CheckRecord]:
        request = replace(Request.of_prompt(QUESTION), max_tokens=SHORT_TOKENS)
        try:
            reply = await ThinkingLoop(model, request, LoopSettings(default_thinking=True)).run()
        except ModelError:
            return  # the trials meet the same error, and have their own retries and advice
        if reply.identity.differs_from(self.measured_on, is_hosted=model.capabilities.is_hosted):
            raise InputError(
                f"{self.out} was measured on {quoted(str(self.measured_on), 200)}, and the server "
                f"now has {quoted(str(reply.identity), 200)}. Trials of both would mislead; give "
                "a new `out`, and plan on both folders to compare them. If the model is the same, "
                "`check=False` goes on."
            )
        return
        yield  # a job is a generator, and this one has no record to give


class _Checker:
    """Makes the calls of one check, and gathers its warnings."""

    def __init__(self, check: Check, model: Model) -> None:
        self._check = check
        self._model = model
        self._replies: list[Reply] = []
        self.warnings: list[Notice] = []
        self.prefill = check.earlier_prefill
        self.has_switch = check.limits.has_switch

    @property
    def identity(self) -> Identity:
        """What the server has called its model."""
        identity = Identity()
        for reply in self._replies:
            identity = identity.updated(*reply.identity)
        return identity

    async def working_control(self, controls: list[Control]) -> Control:
        """The first of the controls that works on this server."""
        control = controls[0]
        if control is Control.CUT:
            control = await self._cut_or_next(controls)
        if control is Control.BUDGET:
            await self._try_numbers()
        if control is Control.HANDOVER:
            await self._try_handover()

        for budget in self._check.budgets:
            # Some models reject a budget of 0, and others reject `unlimited`.
            is_sent = budget.label is not None or not control.hangs_up
            if is_sent and not budget.tokens:
                await self._try_accepted(budget)
        if not self._replies:
            await self._try_accepted(Budget())

        if any(reply.usage.output_tokens is None for reply in self._replies):
            self.warnings.append(Notice("no_usage"))
        return control

    async def can_probe(self, control: Control) -> bool:
        """Whether a probe comes back with a confidence. If not, a warning says why."""
        failure: str | None = "no answer is forced here from a prefilled thought"
        if control is Control.CUT:
            forcing = replace(self._check.limits.forcing, prefill=self.prefill or Prefill.CONTENT)
            failure = await why_probes_fail(Retrying(self._model), forcing)
        if failure is not None:
            self.warnings.append(Notice("no_probes", cause=failure))
        return failure is None

    async def _try_accepted(self, budget: Budget) -> None:
        """Make a short call under a budget, and raise ModelError if the server rejects it."""
        try:
            await self._call(budget, SHORT_TOKENS)
        except ModelError as error:
            if not _RAN_OUT.search(str(error)):
                raise ModelError(f"at the budget {budget}: {error}", error.status) from None

    async def _cut_or_next(self, controls: list[Control]) -> Control:
        """CUT if an answer can be forced; or else the next control, with a warning."""
        failure = await self._why_forcing_fails()
        if failure is None:
            return Control.CUT
        problem = f"Forcing an answer is unsupported on this server: {failure}."
        if Ending.BRIEF in self._check.endings:
            raise InputError(f"{problem} A brief answer needs that; leave it out of `endings`.")
        if len(controls) == 1:
            raise InputError(
                f"{problem} Use effort labels, or name the field that takes a number with "
                '`budget_field`, or add `control="handover"`.'
            )
        self.warnings.append(Notice("forcing_unsupported", cause=failure))
        self.prefill = None
        self.has_switch = self._check.limits.has_switch
        return controls[1]

    async def _why_forcing_fails(self) -> str | None:
        """Cut a short thought and force its answer. Returns why that failed, if it did."""
        limits = replace(self._check.limits, control=Control.CUT, answer_tokens=SHORT_TOKENS)

        def short_loop() -> ThinkingLoop:
            chosen = replace(limits, prefill=self.prefill or Prefill.CONTENT)
            return chosen.loop(self._model, self._check.request, Budget(SHORT_TOKENS))

        first_call = await self._short_thought(limits)
        trace = first_call.trace
        if not trace.chunks and not first_call.skipped_thinking:
            return "it streams no thinking to cut"
        failure = await self._choose_prefill()
        if failure is not None:
            return failure
        if trace.estimated:
            await self._try_counting_chunks()

        async def thinks_again() -> bool:
            calls = Calls()
            # Without the answer that the model may have given by itself, so that one is forced.
            self._replies.append(await short_loop().run(Trace(trace.chunks), calls))
            return bool(calls.transcripts[-1].trace.chunks)

        try:
            if await Retries().run(thinks_again):
                return "it ignores a prefilled assistant message, and starts to think again"
        except ModelError as error:
            if error.status is None:
                raise
            return f"it refuses a prefilled assistant message (HTTP {error.status}: {error})"
        return None

    async def _try_handover(self) -> None:
        """Cut a short thought and hand it over. Refuses token budgets if no thinking is shown."""
        limits = replace(self._check.limits, control=Control.HANDOVER)
        first_call = await self._short_thought(limits)
        has_numbers = any(budget.tokens for budget in self._check.budgets)
        if has_numbers and not first_call.trace.chunks and not first_call.skipped_thinking:
            raise InputError(
                "`budgets`: this model shows no thinking to count or to hand over; measure "
                "effort labels, such as none,low,high."
            )
        calls = Calls()
        loop = limits.loop(Retrying(self._model), self._check.request, Budget(SHORT_TOKENS))
        self._replies.append(await loop.run(Trace(first_call.trace.chunks), calls))
        if calls.transcripts[-1].trace.tokens > SHORT_TOKENS:
            self.warnings.append(Notice("handover_thinks_again"))

    async def _short_thought(self, limits: Limits) -> Transcript:
        """A call that is cut after a few tokens. If the model will not think, a warning says so."""

        async def think(seed: int | None) -> Transcript:
            request = replace(self._check.request, seed=seed)
            calls = Calls()
            await limits.loop(self._model, request, Budget(SHORT_TOKENS)).record(calls)
            return calls.transcripts[0]

        for seed in (self._check.request.seed, *range(1, _TRIES_AT_THINKING)):
            call = await Retries().run(partial(think, seed))
            if not call.skipped_thinking:
                return call
        self._warn_of_no_thinking()
        return call

    def _warn_of_no_thinking(self) -> None:
        if not all(budget.is_off for budget in self._check.budgets):
            self.warnings.append(Notice("no_thinking"))

    async def _choose_prefill(self) -> str | None:
        """Try the prefills, and any switch. Returns why no prefill works, if so."""
        check = self._check
        earlier = check.earlier_prefill
        prefixes = [check.limits.answer_prefix]
        if check.has_brief_answers:
            prefixes.append(check.limits.brief_prefix)
        # A run that already has endings keeps its earlier result for the thinking switch.
        tries_switch = check.has_brief_answers and not check.had_endings
        finding = await check_forcing(
            Retrying(self._model),
            prefixes,
            first=earlier,
            switch_prefix=check.limits.brief_prefix if tries_switch else None,
        )
        if finding.failure is not None:
            return finding.failure
        self.prefill = next(iter(finding.capabilities.prefills), earlier)
        if tries_switch:
            self.has_switch = finding.capabilities.has_switch
        if not finding.is_verified:
            self.warnings.append(Notice("forcing_unverified"))
        if earlier not in (None, self.prefill):
            self.warnings.append(Notice("prefill_changed", earlier=earlier, now=self.prefill))
        return None

    async def _try_counting_chunks(self) -> None:
        """Warn if chunks hold several tokens each, since cuts on this server count chunks."""
        request = replace(self._check.request, max_tokens=2 * SHORT_TOKENS)
        calls = Calls()
        await ThinkingLoop(Retrying(self._model), request, LoopSettings()).run(calls=calls)
        [transcript] = calls.transcripts
        tokens_a_chunk = transcript.output_tokens / max(1, transcript.streamed_tokens)
        if tokens_a_chunk >= _MISCOUNT:
            self.warnings.append(Notice("chunks_miscounted", tokens_a_chunk=tokens_a_chunk))

    async def _try_numbers(self) -> None:
        """Check that the server obeys the smallest token budget.

        An overshoot is a warning. It is an InputError if budgets turn out to have no effect at all.
        """
        caps = [budget.tokens for budget in self._check.budgets if budget.tokens]
        if not caps:
            return
        smallest = caps[0]
        if smallest < self._model.capabilities.least_budget:
            least = self._model.capabilities.least_budget
            raise InputError(f"`budgets`: this model takes 0, or {least} and above.")

        largest, thought = await self._thinking_with_most_room(caps)
        if thought is None:
            self.warnings.append(Notice("budgets_unverified"))
            return
        if thought == 0 and Control.CUT in self._model.capabilities.controls:
            self._warn_of_no_thinking()
        if not overshoots(thought, smallest):
            return

        spent = {smallest: float(thought)}
        if largest != smallest:
            reply = await self._call(Budget(largest), largest + self._check.limits.answer_tokens)
            spent[largest] = reply.usage.thinking_tokens or 0
        elif any(budget.tokens == 0 for budget in self._check.budgets):
            reply = await self._call(Budget(0), smallest + self._check.limits.answer_tokens)
            spent[0] = reply.usage.thinking_tokens or 0
        verdict = no_effect(spent)
        if verdict:
            raise InputError(
                f'{verdict} Check the server\'s reasoning flags, or use `control="cut"`.'
            )
        self.warnings.append(Notice("overshoot_in_check", tokens=thought, budget=smallest))

    async def _thinking_with_most_room(self, caps: list[int]) -> tuple[int, int | None]:
        """Call with the smallest budget, but leave room for the largest, so an overshoot shows.

        Returns the largest budget that fits in the model's context, and the thinking tokens.
        """
        fitting = list(caps)
        while True:
            room = fitting[-1] + self._check.limits.answer_tokens
            try:
                reply = await self._call(Budget(fitting[0]), room)
            except ModelError as error:
                if len(fitting) == 1 or not exceeds_context(error):
                    raise
                fitting.pop()  # its own trials will fail, and say why
            else:
                return fitting[-1], reply.usage.thinking_tokens

    async def _call(self, budget: Budget, max_tokens: int) -> Reply:
        """One call, with a budget for the server to enforce."""
        request = replace(self._check.request, max_tokens=max_tokens)
        settings = LoopSettings(server_budget=budget)
        reply = await Retries().run(lambda: ThinkingLoop(self._model, request, settings).run())
        self._replies.append(reply)
        return reply
