"""`measure`: accuracy against budget, on a real model."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

from thinkclock.api.arguments import FilePath, check_types, run_folder
from thinkclock.api.question import DeadlineOption, Words, clocks_of, deadlines_of, modelled_walls
from thinkclock.api.results.run import CostResult, RunResult
from thinkclock.core import defaults
from thinkclock.core.budgets import Budget, Ending
from thinkclock.core.concurrency import blocking
from thinkclock.core.errors import InputError
from thinkclock.core.notices import Notice
from thinkclock.core.prices import PriceOption, prices_of
from thinkclock.core.records import RunConfig
from thinkclock.formats.files import text_or_file
from thinkclock.formats.runs.folder import Run
from thinkclock.models.protocol import Model, parse_control
from thinkclock.models.providers import ModelSpec
from thinkclock.planning.results import Question
from thinkclock.report.notices import Notices
from thinkclock.report.terminal import progress_bar
from thinkclock.run.executors import Placement
from thinkclock.run.measure.dry_run import bounds_of
from thinkclock.run.measure.grading import Grading
from thinkclock.run.measure.measurement import Measurement
from thinkclock.run.measure.rounds import Rounds
from thinkclock.run.measure.task_graders import TaskGraders, given_grader, settings_to_measure
from thinkclock.run.runner import RunSettings, Workload, complete
from thinkclock.run.task_sets import TaskSource, load_tasks
from thinkclock.tasks.graders.own import GraderFunction


async def measure_async(
    model: str | Model,
    *,
    tasks: TaskSource,
    budgets: str | Iterable[int | str],
    out: FilePath | None = None,
    endings: str | Iterable[str] | None = None,
    probes: bool = False,
    base_url: str | None = None,
    attempts: int = 3,
    count: int | None = None,
    concurrency: int | None = None,
    columns: Mapping[str, str] | None = None,
    system: FilePath | None = None,
    grader: str | GraderFunction | None = None,
    judge_base_url: str | None = None,
    rubric: FilePath | None = None,
    control: str | None = None,
    budget_field: str | None = None,
    precision: str | None = None,
    temperature: float | None = None,
    answer_prefix: str | None = None,
    answer_tokens: int = defaults.ANSWER_TOKENS,
    max_thinking: int = defaults.MAX_THINKING,
    seed: int = defaults.SEED,
    retry_errors: bool = False,
    check: bool = defaults.CHECK,
    until_clear: bool = False,
    deadline: DeadlineOption = None,
    clock: Words = None,
    latency: Words = None,
    tolerance: float = defaults.TOLERANCE,
    token_cap: float | None = None,
    executor: str = defaults.EXECUTOR,
    ray_address: str | None = None,
    workers: int | None = None,
    gpus: float = defaults.GPUS,
    dry_run: bool = False,
    price: PriceOption = None,
    progress: bool = False,
) -> RunResult | CostResult:
    """Run every task under every budget, and store the trials in a folder.

    The same call resumes a run that was stopped, or extends it with more tasks, budgets or
    attempts. It makes only the calls that the run lacks.

    A dry run has no tokenizer, so it allows a token for each byte of a prompt, and 512 for the
    template. Pictures, retries, a judge and the check cost extra.

    In Python, `measure` blocks until the run has ended. `measure_async` takes the same arguments,
    and runs on the caller's event loop.

    Args:
        model: The model to measure, as `PROVIDER:NAME`. The providers are local, ollama, llamacpp,
            vllm, openai, responses, azure, anthropic, gemini, bedrock and vertex. In Python, also
            an object that follows the `Model` protocol.
        tasks: A file of prompts or of whole requests, such as a public set or a log; or a
            built-in family: `chains`, `chains-plain` or `reasoning-gym:NAME`. In Python, also a
            list of dicts or of `Task`, a pandas or Polars data frame, or any iterable of rows,
            such as a Hugging Face data set.
        budgets: Caps on thinking tokens, `unlimited`, or effort labels, such as `0,256,1024`.
            In Python, also a list.
        out: The folder of the run to start, resume or extend. In Python, it may be left out for a
            temporary one, which is deleted when Python exits.
        endings: How replies go on after their thinking: `brief`, `full` or both. Each budget is
            measured with each, from one trace. By default, an answer is forced only where the
            thinking is cut, and is read to its end.
        probes: Also force a brief answer at the ends of steps along each trace, and store how sure
            the model was. `plan` can then fit a rule that stops thinking when it is sure. A stored
            run gets them without thinking again.
        base_url: The server's address, such as `http://HOST/v1`, if not the provider's usual one.
        attempts: How many times each task is tried.
        count: How many tasks to take. By default, all of a file, 20 of a family, and a seeded
            sample of 100 from the log of `serve`.
        concurrency: How many attempts run at once. By default one; for `local`, `attempts`.
        columns: The file's own name for one of our columns, as in `answer=label`; several may be
            given. With an empty name, the file's column is not read. In Python, a dict such as
            `{"answer": "label"}`.
        system: A system text for every task, or the file that holds it.
        grader: What judges the answers, where a task names no grader of its own: `auto`,
            `number`, `math`, `choice`, `text`, `exact`, `json`, `tool-call`, `regex`,
            `regex:PATTERN`, `agree`, `judge:PROVIDER:NAME` or `module:function`. By default
            `auto`; for conversations with no gold at all, `agree`. In Python, also any plain or
            async `function(answer, expected)` that returns a bool. A third parameter `task` is
            given the `Task`, whose `row` has every column.
        judge_base_url: The judge's server, if not its provider's usual one.
        rubric: What the judge is to ask of a reply, as a text or a file.
        control: How a number of tokens is enforced: `cut`, `budget`, `effort` or `handover`. By
            default, the first that works on the server.
        budget_field: Where a Chat Completions server takes a number of thinking tokens, such as
            `reasoning.max_tokens`.
        precision: For `local`, the type of the weights: `float16` (the default), `float32` or
            `int8`.
        temperature: The sampling temperature. By default the model's own, and 0 for an answer
            that is forced.
        answer_prefix: The words with which a forced answer starts, such as "The answer is".
            Under `endings`, only a brief one has them, and by default they suit the grader.
        answer_tokens: The answer's own cap.
        max_thinking: The cap on thinking under `unlimited` and effort labels.
        seed: Seeds a family's tasks, and the sampling.
        retry_errors: Run again the trials that ended in an error.
        check: Try the server with a few calls first.
        until_clear: Add tasks in rounds, drop the budgets that are beaten, and stop once the choice
            is clear.
        deadline: For `until_clear`, the deadline to decide for, as in `plan`.
        clock: For `until_clear`, the clock to decide under. By default `wall`.
        latency: For `until_clear`, a time per token with which to model that clock, such as `20ms`.
        tolerance: For `until_clear`, a gap in pass^k that does not matter.
        token_cap: For `until_clear`, the output tokens to stay under.
        executor: Where the calls are made: `local` for this process, or `ray`.
        ray_address: A Ray cluster to join. By default one is started on this machine.
        workers: How many Ray workers to start. By default one for each node, or claim of GPUs.
        gpus: The GPUs that each Ray worker claims.
        dry_run: Only show one request and count the calls, and store nothing.
        price: For `dry_run`, the dollars for a million tokens of input and of output, such as
            `1.25,10`. It then gives the most that the run can cost.
        progress: In Python, whether to show on stderr how the tasks were read, a progress bar, and
            early warning of a broken grading. The command always does.

    Returns:
        The run, which `plan` takes as it is; from a dry run, its cost.

    Raises:
        InputError: A setting or a task is bad, the folder holds a run with other settings, the
            check failed, or the server stopped answering.

    Example:
        run = thinkclock.measure("vllm:qwen3", tasks="tasks.csv", budgets=[0, 256], out="run")
        thinkclock.plan(run, deadline="5s")
    """
    check_types(measure_async, locals())
    spec = ModelSpec.of(model, base_url, budget_field, precision)
    grader_name, own_grader = given_grader(grader)
    folder = run_folder(out)
    model_price = prices_of(price).of_models([spec.model])[spec.model]
    if model_price is not None and not dry_run:
        raise InputError("`price` is for `dry_run=True`; add that, or give the price to plan.")
    task_set = load_tasks(tasks, count, seed, columns, folder)
    task_set = task_set.with_system(text_or_file(system, "`system`"))
    rubric_text = text_or_file(rubric, "`rubric`")
    settings = RunSettings(
        out=folder,
        spec=spec,
        config=RunConfig(
            model=spec.model,
            base_url=base_url,
            budget_field=budget_field,
            precision=precision,
            temperature=temperature,
            seed=seed,
            answer_prefix=task_set.answer_prefix if answer_prefix is None else answer_prefix,
            answer_tokens=answer_tokens,
            max_thinking=max_thinking,
            task_source=str(tasks) if isinstance(tasks, str | os.PathLike) else None,
            grader=grader_name or task_set.grader,
            judge_base_url=judge_base_url,
            rubric=rubric_text,
        ),
        tasks=task_set.tasks,
        budgets=_budgets(budgets, endings),
        placement=Placement(
            executor=executor,
            ray_address=ray_address,
            workers=workers,
            gpus=gpus,
            concurrency=concurrency,
        ),
        control=parse_control(control),
        check=check,
        retry_errors=retry_errors,
        probes=probes,
    )
    earlier = settings.earlier_run()
    grader_settings = settings_to_measure(
        earlier, task_set.tasks, task_set.grader, grader_name, judge_base_url, rubric_text
    )
    graders = TaskGraders(grader_settings, task_set.tasks, own_grader)
    settings = replace(settings, brief_prefix=settings.config.answer_prefix or graders.brief_prefix)
    read_as = [*task_set.notes, graders.note]
    warnings = [*task_set.warnings, *graders.warnings]
    notices = Notices(shown=progress)
    measurement = Measurement(settings, attempts, Grading(graders), notices.between_waves)

    workload: Workload = measurement
    if until_clear:
        question = _question(deadline, clock, latency, attempts)
        workload = Rounds(measurement, question, tolerance, token_cap)
    elif deadline or clock or latency or token_cap:
        raise InputError(
            "`deadline`, `clock`, `latency` and `token_cap` are for `until_clear=True`; add it."
        )

    if dry_run:
        await workload.prepare()
        request = await measurement.example_request(earlier)
        bounds = bounds_of(measurement.planned_attempts(earlier))
        return CostResult(bounds, model_price, request, read_as, warnings)
    notices.before_run(read_as, warnings)
    bar = partial(progress_bar, noun="trials", shown=progress)
    run = await complete(workload, earlier, bar)
    warnings += measurement.grading.warnings
    if earlier is not None and _offsets(run) == _offsets(earlier):
        started = max((each.facts.started_at or 0 for each in run.trials.values()), default=0)
        date = datetime.fromtimestamp(started, UTC).date().isoformat() if started else None
        warnings.append(Notice("nothing_measured", run=run.path, date=date))
    return RunResult(run, warnings, read_as=read_as, told=notices.told)


measure = blocking(measure_async)


def _offsets(run: Run) -> set[int]:
    """Where a run's trials and probes lie in its log, which changes with any new one."""
    return {entry.offset for entry in run.replies.values()}


def _budgets(
    budgets: str | Iterable[int | str], endings: str | Iterable[str] | None
) -> tuple[Budget, ...]:
    """Each budget with each ending, smallest first."""
    amounts = Budget.parse_list(budgets, "`budgets`")
    if endings is None:
        return amounts
    chosen = Ending.parse_list(endings, "`endings`")
    return tuple(amount.with_ending(ending) for amount in amounts for ending in chosen)


def _question(deadline: DeadlineOption, clock: Words, latency: Words, attempts: int) -> Question:
    """What measuring in rounds has to decide."""
    deadlines = deadlines_of(deadline)
    clocks = clocks_of(clock, modelled_walls(latency, None, 0, ()), True, [])
    return Question(clocks, deadlines, min(defaults.K, attempts))
