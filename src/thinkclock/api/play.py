"""`play`: episodes in a world that goes on while the model thinks."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from thinkclock.api.arguments import FilePath, check_types, run_folder
from thinkclock.api.question import Words, split
from thinkclock.api.results.run import RunResult
from thinkclock.core import defaults
from thinkclock.core.budgets import Budget
from thinkclock.core.concurrency import run_to_end
from thinkclock.core.episodes import check_observe
from thinkclock.core.errors import InputError, listed, quoted
from thinkclock.core.notices import Notice
from thinkclock.core.policy import Policy
from thinkclock.core.records import RunConfig
from thinkclock.core.time import Clock, DeadlineFor, parse_clock, parse_duration
from thinkclock.formats.policies import PolicyLike, policy_document, policy_of
from thinkclock.formats.runs.folder import Run
from thinkclock.models.protocol import Model, parse_control
from thinkclock.models.providers import ModelSpec
from thinkclock.report.terminal import progress_bar
from thinkclock.run.executors import Placement
from thinkclock.run.play.agents import History
from thinkclock.run.play.episode import AGENTS, EpisodeSettings, parse_seeds
from thinkclock.run.play.series import Series
from thinkclock.run.runner import RunSettings, Sampling, complete
from thinkclock.run.task_sets import TaskSet, TaskSource, load_tasks
from thinkclock.tasks.graders import is_own_grader, load_grader
from thinkclock.tasks.graders.own import GraderFunction, OwnGrader
from thinkclock.worlds.catalogue import Maker, members_of, world_name
from thinkclock.worlds.desk import check_tickets

_DESK_FAMILY_COUNT = 200
"""How many tasks of a family a desk draws its tickets from."""
_BY_POLICY = Budget(label="policy")
"""The budget recorded for the governed agent's episodes, since their real budget varies."""


def play(
    world: str | Maker | Sequence[str | Maker],
    model: str | Model,
    *,
    out: FilePath | None = None,
    clock: Words = "paused,token,wall",
    budgets: str | Iterable[int | str] | None = None,
    episodes: int = 10,
    attempts: int = 1,
    agent: str | None = None,
    policy: PolicyLike | None = None,
    quick_budget: int | str = 0,
    tasks: TaskSource | None = None,
    grader: str | GraderFunction | None = None,
    options: Mapping[str, Any] | None = None,
    observe: str | None = None,
    history: int = 0,
    history_pictures: int = 3,
    world_seeds: int | str | Iterable[int] | None = None,
    base_url: str | None = None,
    concurrency: int | None = None,
    control: str | None = None,
    budget_field: str | None = None,
    precision: str | None = None,
    temperature: float | None = None,
    answer_prefix: str | None = None,
    answer_tokens: int = defaults.ANSWER_TOKENS,
    max_thinking: int = defaults.MAX_THINKING,
    watchdog: str = "10m",
    seed: int = defaults.SEED,
    retry_errors: bool = False,
    check: bool = defaults.CHECK,
    executor: str = defaults.EXECUTOR,
    ray_address: str | None = None,
    workers: int | None = None,
    gpus: float = defaults.GPUS,
    progress: bool = False,
) -> RunResult:
    """Play episodes of some worlds under every clock and budget, and store them in a folder.

    The same call resumes a run that was stopped, or extends it with more worlds, episodes,
    clocks or budgets.

    Args:
        world: `desk`, `auction`, `crossing`, `board`, `booking`, `gym:ID`, `web:PAGE`,
            `miniwob:TASK`, `realtimegym:GAME`, `realtime-bench:TASK` or `module:Class`; or several,
            with commas. `miniwob:all` and the like name all the worlds of a benchmark. In Python,
            also a subclass of `World`, or a list.
        model: The model that plays, as `PROVIDER:NAME`. The providers are those of `measure`.
            In Python, also a `Model`.
        out: The folder of the run to start, resume or extend. In Python, it may be left out for a
            temporary one, which is deleted when Python exits.
        clock: The clocks to play under: `paused`, `wall`, `token` or `token:RATE`.
        budgets: Caps on thinking tokens, `unlimited`, or effort labels. Not with a policy.
        episodes: How many seeds of each world are played. A benchmark's world may have fewer.
        attempts: How many times each seed is played.
        agent: `reactive`, `governed`, `planning` or `dual`. By default `reactive`, or with a
            policy, `governed`.
        policy: The policy that the governed agent follows, as `plan` saved it. In Python, also
            the result of `plan`, a `Policy`, or a dict as in that file.
        quick_budget: The budget of the dual agent's quick calls.
        tasks: The tickets of `desk`: a file, a family or the like, as for `measure`.
        grader: What judges the tickets of `desk`, as for `measure`.
        options: An argument for each world, as in `tickets=10`; several may be given. In Python, a
            dict such as `{"tickets": 10}`.
        observe: How a page or a Gymnasium environment is shown: `text`, `screenshot` or `both`.
            By default as text, or as its benchmark shows it.
        history: How many earlier turns the model is shown, each with its action and the result.
        history_pictures: The most pictures of those turns that it is shown again.
        world_seeds: The exact seeds to play, such as `42` or `0-7`, in place of `episodes`.
            In Python, also a list.
        base_url: The server's address, such as `http://HOST/v1`, if not the provider's usual one.
        concurrency: How many episodes run at once. By default one for each worker.
        control: How a number of tokens is enforced: `cut`, `budget`, `effort` or `handover`. By
            default, the first that works on the server.
        budget_field: Where a Chat Completions server takes a number of thinking tokens.
        precision: For `local`, the type of the weights: `float16` (the default), `float32` or
            `int8`.
        temperature: The sampling temperature. By default the model's own, and 0 for an answer
            that is forced.
        answer_prefix: The words with which a forced answer starts. By default those of the
            tasks' family, or else of the policy.
        answer_tokens: The answer's own cap.
        max_thinking: The cap on thinking under `unlimited` and effort labels.
        watchdog: The real time after which a decision that hangs ends its episode as an error.
        seed: Seeds the worlds, and the sampling.
        retry_errors: Play again the episodes that ended in an error.
        check: First try the server with a few calls, and a world of your own with `check_world`.
        executor: Where the episodes run: `local` for this process, or `ray`.
        ray_address: A Ray cluster to join. By default one is started on this machine.
        workers: How many Ray workers to start. By default one for each node, or claim of GPUs.
        gpus: The GPUs that each Ray worker claims.
        progress: In Python, whether to show a progress bar on stderr. The command always does.

    Returns:
        The run, which `plan` takes as it is.

    Raises:
        InputError: A setting is bad, a world breaks the rules of World, the folder holds a run
            with other settings, the check failed, or the server stopped answering.

    Example:
        run = thinkclock.play("auction", "vllm:qwen3", budgets=[0, 64], out="run")
        thinkclock.plan(run)
    """
    check_types(play, locals())
    spec = ModelSpec.of(model, base_url, budget_field, precision)
    folder = run_folder(out)
    world_options = dict(options or {})
    if observe is not None:
        check_observe(observe)
        world_options["observe"] = observe
    named = _worlds(world)
    members = (each for source in named for each in members_of(source, world_options))
    worlds = list(dict.fromkeys(members))
    followed = None if policy is None else policy_of(policy)
    agent = _agent(agent, has_policy=followed is not None, has_budgets=bool(budgets))
    if followed is not None and followed.deadline_for is DeadlineFor.FIRST_ANSWER:
        raise InputError(
            "`policy` times only the start of an answer, but a world acts on all of it; save one "
            "without `deadline_for`."
        )
    filed_under = Budget.parse_list(budgets, "`budgets`") if budgets else (_BY_POLICY,)
    tickets = _tickets(worlds, tasks, seed, folder)
    ticket_grader = _ticket_grader(grader or tickets.grader)
    episode_settings = EpisodeSettings(
        options=world_options,
        tickets=tickets.tasks,
        grader=ticket_grader,
        agent=agent,
        policy=followed,
        quick_budget=Budget.parse(quick_budget, "`quick_budget`"),
        answer_prefix=_answer_prefix(answer_prefix, tickets, followed),
        sampling=Sampling(temperature, seed),
        watchdog_s=parse_duration(watchdog, "`watchdog`"),
        history=History(history, history_pictures),
    )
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
            # The policy is stored whole, with its own prefix.
            answer_prefix=_answer_prefix(answer_prefix, tickets, policy=None),
            answer_tokens=answer_tokens,
            max_thinking=max_thinking,
            world=",".join(world_name(each) for each in named),
            options=dict(episode_settings.options),
            agent=agent,
            policy=None if followed is None else policy_document(followed),
            quick_budget=episode_settings.quick_budget.value,
            ticket_grader=ticket_grader if isinstance(ticket_grader, str) else ticket_grader.name,
            ticket_grader_fingerprint=getattr(ticket_grader, "fingerprint", None),
            history=history,
            history_pictures=history_pictures if history else None,
        ),
        tasks=tickets.tasks,
        budgets=_budgets_sent(episode_settings, filed_under),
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
    )
    series = Series(
        settings=settings,
        episode_settings=episode_settings,
        worlds=worlds,
        clocks=_clocks(clock),
        budgets=filed_under,
        episodes=episodes,
        world_seeds=_seeds(world_seeds),
        attempts=attempts,
    )
    bar = partial(progress_bar, noun="episodes", shown=progress)
    earlier = settings.earlier_run()
    warnings = [*tickets.warnings, *_changed_grader_warnings(earlier, settings.config)]
    return RunResult(run_to_end(complete(series, earlier, bar)), warnings)


def _worlds(world: str | Maker | Sequence[str | Maker]) -> Sequence[str | Maker]:
    """The `world` argument as a list of names or classes, validated."""
    if isinstance(world, str):
        worlds: Sequence[str | Maker] = split(world)
    elif isinstance(world, Sequence):
        worlds = world
    else:
        worlds = [world]
    if not worlds:
        raise InputError("No world was named; give one, such as auction.")
    for each in worlds:
        if not isinstance(each, str) and not callable(each):
            raise InputError(
                f"A world is of the type {type(each).__name__}; give its name, or its class."
            )
    return worlds


def _seeds(world_seeds: int | str | Iterable[int] | None) -> list[int]:
    """The `world_seeds` argument as a list of integers; empty if it is not given."""
    if world_seeds is None:
        return []
    if isinstance(world_seeds, str) or not isinstance(world_seeds, Iterable):
        return parse_seeds(split(str(world_seeds)))
    return parse_seeds([str(seed) for seed in world_seeds])


def _clocks(clock: Words) -> list[Clock]:
    """The distinct clocks. `wall` goes first, while the check's prompt is still cached."""
    clocks = {parse_clock(word) for word in split(clock)}
    if not clocks:
        raise InputError("`clock` is empty; use paused, wall, token or token:RATE.")
    return sorted(clocks, key=lambda each: each.name, reverse=True)


def _agent(asked: str | None, *, has_policy: bool, has_budgets: bool) -> str:
    """The kind of agent. The governed one needs a policy, and every other needs budgets."""
    usual = "governed" if has_policy else "reactive"
    agent = asked or usual
    if agent not in AGENTS:
        raise InputError(f"`agent` is {quoted(agent)}; use {listed(AGENTS)}.")
    is_governed = agent == "governed"
    if has_policy != is_governed or has_budgets == is_governed:
        raise InputError(
            "Give `budgets`, such as 0,64,256; or for the governed agent, `policy` alone."
        )
    return agent


def _tickets(
    worlds: Sequence[str | Maker], tasks: TaskSource | None, seed: int, out: Path
) -> TaskSet:
    """The tasks of a desk; none if no desk is played."""
    if ("desk" in worlds) != (tasks is not None):
        raise InputError(
            "desk needs `tasks`, a file or a family such as chains; no other world does."
        )
    if tasks is None:
        return TaskSet([])
    is_family = isinstance(tasks, str | os.PathLike) and not os.path.isfile(tasks)
    tickets = load_tasks(tasks, _DESK_FAMILY_COUNT if is_family else None, seed, out=out)
    check_tickets(tickets.tasks)
    return tickets


def _ticket_grader(given: str | GraderFunction) -> str | OwnGrader:
    """The user's own grader, loaded once for all episodes; or else a built-in one's name."""
    if not isinstance(given, str):
        return OwnGrader(given)
    loaded = load_grader(given) if is_own_grader(given) else None
    return loaded if isinstance(loaded, OwnGrader) else given


def _changed_grader_warnings(earlier: Run | None, config: RunConfig) -> list[Notice]:
    """Warn if the ticket grader has changed. Played episodes cannot be graded again."""
    stored = None if earlier is None else earlier.config.ticket_grader_fingerprint
    if stored in (None, config.ticket_grader_fingerprint):
        return []
    return [Notice("episode_grader_changed")]


def _answer_prefix(asked: str | None, tickets: TaskSet, policy: Policy | None) -> str:
    """The user's prefix; or else that of the tasks' family; or else the policy's."""
    if asked is not None:
        return asked
    if tickets.answer_prefix or policy is None:
        return tickets.answer_prefix
    return policy.answer_prefix


def _budgets_sent(settings: EpisodeSettings, budgets: Sequence[Budget]) -> tuple[Budget, ...]:
    """Every budget that the model will be given, which is what the check has to cover."""
    if settings.policy is not None:
        return settings.policy.budgets
    if settings.agent == "dual":
        return tuple(sorted({*budgets, settings.quick_budget}))
    return tuple(budgets)
