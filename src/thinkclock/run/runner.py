"""The one runner: it opens or resumes a run, checks the server, and executes what is lacking."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, aclosing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol, TypeAlias

from thinkclock.core.budgets import LINE_PREFIX, MAX_BUDGET, Budget
from thinkclock.core.chat import Request
from thinkclock.core.errors import check_range
from thinkclock.core.records import (
    CheckRecord,
    EpisodeRecord,
    ProbeRecord,
    RunConfig,
    TrialRecord,
)
from thinkclock.core.tasks import Task, seed_of
from thinkclock.formats.runs.folder import Run
from thinkclock.models.protocol import Control, Prefill, usable_controls
from thinkclock.models.providers import ModelSpec
from thinkclock.run.check import Check, SameModelCheck
from thinkclock.run.executors import Executor, Job, JobOutput, Placement
from thinkclock.run.failures import FailureStreak
from thinkclock.run.log import Log, start_or_resume
from thinkclock.run.resuming import (
    earlier_run,
    kept_brief_prefix,
    kept_control,
    kept_identity,
    kept_prefill,
)
from thinkclock.thinking.loop import Limits

Progress: TypeAlias = Callable[[int], AbstractContextManager[Callable[[], None]]]
"""Given the number of trials to come, it gives a function to call after each."""


@dataclass(frozen=True)
class Sampling:
    """A run's temperature, if not the model's own, and the seed from which all others come."""

    temperature: float | None = None
    seed: int = 0

    def applied_to(self, request: Request, *identity: object) -> Request:
        """A request with the temperature, and with a seed that depends only on `identity`.

        So a trial samples alike whichever process makes its call, and whenever.
        """
        return replace(request, temperature=self.temperature, seed=seed_of(self.seed, *identity))


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """What `measure` and `play` both settle before any call.

    Attributes:
        out: The run's folder.
        spec: How to reach the model.
        config: What is stored with it, and has to stay the same when it is resumed.
        tasks: Its tasks; for `play`, the tickets of a desk.
        budgets: Every budget that the model will be given, smallest first.
        placement: Where the calls are made.
        control: The control that the user insists on, if any.
        check: Whether to try the server with a few calls first.
        retry_errors: Whether trials that ended in an error are run again.
        brief_prefix: The words with which a brief answer starts, unless the run has its own.
        probes: Whether each trace is probed at the ends of its steps.
    """

    out: Path
    spec: ModelSpec
    config: RunConfig
    tasks: Sequence[Task]
    budgets: tuple[Budget, ...]
    placement: Placement
    control: Control | None
    check: bool
    retry_errors: bool
    brief_prefix: str = LINE_PREFIX
    probes: bool = False

    def __post_init__(self) -> None:
        config = self.config
        check_range("`temperature`", config.temperature, 0, 2)
        check_range("`answer_tokens`", config.answer_tokens, 1, MAX_BUDGET)
        check_range("`max_thinking`", config.max_thinking, 1, MAX_BUDGET)

    @property
    def sampling(self) -> Sampling:
        """How to sample from the model."""
        return Sampling(self.config.temperature, self.config.seed)

    def earlier_run(self) -> Run | None:
        """The results that are already in the folder. Those of other settings are refused."""
        return earlier_run(self.out, self.config, self.tasks)

    def expected_limits(self, earlier: Run | None) -> Limits:
        """The run's limits, if the check finds that the model's best control works."""
        asked = kept_control(earlier, self.control)
        capabilities = self.spec.capabilities
        best = usable_controls(capabilities.controls, self.budgets, asked)[0]
        # A budget then counts the tokens of a summary, and the model writes many more.
        cuts_a_summary = best is Control.HANDOVER and capabilities.is_hosted
        config = self.config
        checked = None if earlier is None else earlier.check
        return Limits(
            control=best,
            answer_tokens=config.answer_tokens,
            max_thinking=config.max_thinking,
            answer_prefix=config.answer_prefix,
            prefill=kept_prefill(earlier) or Prefill.CONTENT,
            # Added tasks may suit another prefix, but all of a run's trials have to share one.
            brief_prefix=kept_brief_prefix(earlier) or self.brief_prefix,
            has_switch=checked is not None and checked.has_switch,
            budget_is_hint=capabilities.budget_is_hint or cuts_a_summary,
        )


class Runner:
    """A run that is open and checked: it executes jobs, and stores what they give.

    Attributes:
        log: The run's log, and through it all that the run holds.
        limits: How replies are held to their budgets, with the control that works.
        workers: How many copies of the model the executor has.
    """

    def __init__(
        self, log: Log, executor: Executor, limits: Limits, on_trial: Callable[[], None]
    ) -> None:
        self.log = log
        self.limits = limits
        self.workers = executor.workers
        self._executor = executor
        self._on_trial = on_trial
        self._failures = FailureStreak()

    async def execute(self, jobs: Sequence[Job], concurrency: int) -> None:
        """Run jobs, `concurrency` at a time. Raises InputError if the server keeps failing."""
        await self._executor.run(jobs, self._store, concurrency)

    def _store(self, record: JobOutput) -> None:
        """Append a record to the log, advance the progress bar, and watch for a dead server."""
        if not isinstance(record, TrialRecord | EpisodeRecord):
            self.log.append(record)
            return
        has_failed_before = not self.log.run.lacks(record.key, retry_errors=False)
        self.log.append(record)
        if not isinstance(record, ProbeRecord):
            self._on_trial()
        # A repeated failure may be the task's fault, not the server's. If it counted, a few such
        # tasks would stop every retry of the run before it reached the others.
        if record.error is None or not has_failed_before:
            self._failures.see(record)


class Workload(Protocol):
    """What a command wants a run to hold."""

    @property
    def settings(self) -> RunSettings:
        """The settings that every run has."""
        ...

    async def prepare(self) -> None:
        """Refuse whatever can be known to fail, before any call is paid for."""
        ...

    def sample_request(self) -> Request:
        """A request like those that will be sent, for the check."""
        ...

    def count_lacking(self, run: Run) -> int:
        """How many trials or episodes the run does not have yet."""
        ...

    async def carry_out(self, runner: Runner) -> None:
        """Execute them."""
        ...


async def complete(workload: Workload, earlier: Run | None, progress: Progress) -> Run:
    """Make the run in a workload's folder hold all that the workload wants, and return it.

    Args:
        workload: What to run.
        earlier: What its settings found in the folder. It is read again once that is locked.
        progress: What shows how far the run has got.
    """
    settings = workload.settings
    # Whatever can be refused is refused before the folder is touched.
    await workload.prepare()
    check = _check_for(workload, earlier)
    with start_or_resume(settings.out, settings.config, settings.tasks) as log:
        # An embedded model runs the check as it loads, so that no trial pays for a cold cache.
        warm_up = replace(check, makes_calls=True) if settings.spec.embedded else None
        async with aclosing(settings.placement.open(settings.spec, warm_up)) as executor:
            lacking = workload.count_lacking(log.run)
            if lacking and check.makes_calls and any(check.earlier_identity):
                same_model = SameModelCheck(check.earlier_identity, settings.out)
                await executor.run([same_model], log.append, 1)
            found = await _checked(log, executor, check)
            limits = replace(
                check.limits,
                control=Control(found.control),
                prefill=Prefill(found.prefill or Prefill.CONTENT),
                has_switch=found.has_switch,
            )
            with progress(lacking) as on_trial:
                await workload.carry_out(Runner(log, executor, limits, on_trial))
        return log.run


def _check_for(workload: Workload, earlier: Run | None) -> Check:
    settings = workload.settings
    return Check(
        request=workload.sample_request(),
        budgets=settings.budgets,
        limits=settings.expected_limits(earlier),
        asked=kept_control(earlier, settings.control),
        earlier_prefill=kept_prefill(earlier),
        had_endings=kept_brief_prefix(earlier) is not None,
        makes_calls=settings.check,
        wants_probes=settings.probes,
        earlier_identity=kept_identity(earlier),
    )


async def _checked(log: Log, executor: Executor, check: Check) -> CheckRecord:
    """The run's server check. It is repeated only for new budgets, endings or probes."""
    run = log.run
    wanted = {*(budget.value for budget in check.budgets), *check.endings}
    # A run with no results may have been started with other settings, so its check is void.
    stored = run.check if run.has_results else None
    is_covered = stored is not None and wanted <= {*stored.budgets, *stored.endings}
    lacks_probes = check.wants_probes and not (stored and stored.can_probe)
    if not is_covered or lacks_probes:
        await executor.run([check], log.append, 1)
    assert run.check is not None  # the check either stores its record or raises
    return run.check
