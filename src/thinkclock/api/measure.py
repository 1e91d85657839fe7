"""`measure`: accuracy against budget, on a real model."""

from collections.abc import Iterable
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path

from thinkclock.api.results import FilePath
from thinkclock.api.running import control_of, finish, load_tasks
from thinkclock.api.runs import CostResult, RunResult
from thinkclock.core.budgets import MAX_BUDGET, parse_budgets
from thinkclock.core.errors import InputError, check_range
from thinkclock.formats.runs import Run
from thinkclock.models.protocol import Control
from thinkclock.models.providers import ModelSpec
from thinkclock.models.replies import Limits
from thinkclock.report.progress import progress_bar
from thinkclock.run.attempts import Sampling
from thinkclock.run.check import candidates
from thinkclock.run.executors import InProcess
from thinkclock.run.grading import Grading
from thinkclock.run.log import open_log, resumed
from thinkclock.run.measurement import Design, Measurement


def measure(
    model: str,
    *,
    tasks: FilePath,
    budgets: str | Iterable[int | str],
    out: FilePath,
    base_url: str | None = None,
    attempts: int = 3,
    count: int | None = None,
    concurrency: int | None = None,
    grader: str | None = None,
    control: str | None = None,
    budget_field: str | None = None,
    precision: str | None = None,
    temperature: float | None = None,
    answer_prefix: str | None = None,
    answer_tokens: int = Limits.answer_tokens,
    max_thinking: int = Limits.unlimited_tokens,
    seed: int = 0,
    retry_errors: bool = False,
    check: bool = True,
    dry_run: bool = False,
    progress: bool = False,
) -> RunResult | CostResult:
    """Run every task under every budget, and store the trials in the folder `out`.

    The same call resumes a run, or extends it with more budgets or attempts. The arguments are
    the flags of `thinkclock measure`. Raises InputError on bad input or a failed check.
    """
    check_range("--attempts", attempts, 1, 10_000)
    check_range("--concurrency", concurrency, 1, 1000)
    check_range("--temperature", temperature, 0, 2)
    check_range("--answer-tokens", answer_tokens, 1, MAX_BUDGET)
    check_range("--max-thinking", max_thinking, 1, MAX_BUDGET)
    spec, task_set = (
        ModelSpec(model, base_url, budget_field, precision),
        load_tasks(tasks, count, seed),
    )
    sampling = Sampling(temperature, seed, task_set.prefix(answer_prefix))
    config = {
        **vars(spec),
        "tasks": task_set.digest,
        "task_source": str(tasks),
        **vars(sampling),
        "answer_tokens": answer_tokens,
        "max_thinking": max_thinking,
    }
    earlier = resumed(Path(out), config)
    grading = Grading(_grader(earlier, grader) or task_set.grader, task_set.tasks)
    asked = _control(earlier, control_of(control))
    levels = tuple(parse_budgets(budgets))
    limits = Limits(candidates(spec.controls, levels, asked)[0], answer_tokens, max_thinking)
    design = Design(task_set.tasks, levels, attempts, limits, sampling, retry_errors)
    if dry_run:
        return CostResult(list(design.pending(earlier)), task_set.warnings)

    async def run() -> Run:
        probe = design.check(asked, probe=check)
        warm_up = replace(probe, probe=True) if spec.embedded else None
        lanes = concurrency or (attempts if spec.embedded else 1)
        with open_log(Path(out), config | {"grader": grading.name}, task_set.tasks) as log:
            total = sum(len(job.budgets) for job in design.pending(log.run))
            with progress_bar(total, "trials", shown=progress) as advance:
                async with aclosing(InProcess(spec, warm_up)) as executor:
                    measurement = Measurement(log, executor, grading, lanes, advance)
                    await measurement.fill(await measurement.checked(design, probe))
            return log.run

    return RunResult(finish(run()), task_set.warnings)


def _grader(earlier: Run | None, asked: str | None) -> str | None:
    if earlier and asked not in (None, earlier.grader):
        raise InputError(
            f"{earlier.path} is graded with {earlier.grader}; change that first, with no model "
            f"calls: thinkclock grade {earlier.path} --grader {asked}"
        )
    return earlier.grader if earlier else asked


def _control(earlier: Run | None, asked: Control | None) -> Control | None:
    """A run keeps the way in which it enforces numbers."""
    if not earlier or (used := Control(earlier.latest["check"]["control"])) is Control.EFFORT:
        return asked
    if asked not in (None, used):
        raise InputError(f"{earlier.path} was made with --control {used}; choose another --out.")
    return used
