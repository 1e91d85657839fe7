"""The commands that write and read runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

import thinkclock
from thinkclock.cli import options, output


def measure(
    model: options.Model,
    tasks: Annotated[str, Option(metavar="FILE|FAMILY", help=options.TASKS_HELP)],
    budgets: options.Budgets,
    out: options.Out,
    base_url: options.BaseUrl = None,
    attempts: options.Attempts = 3,
    count: Annotated[
        int | None,
        Option(metavar="N", help="Tasks to take. Default: all of a file, 20 of a family."),
    ] = None,
    concurrency: Annotated[
        int | None, Option(metavar="N", help="Calls at once. Default: 1; for local, the attempts.")
    ] = None,
    grader: options.Grader = None,
    control: options.Control = None,
    budget_field: options.BudgetField = None,
    precision: options.Precision = None,
    temperature: options.Temperature = None,
    answer_prefix: options.AnswerPrefix = None,
    answer_tokens: options.AnswerTokens = 1024,
    max_thinking: options.MaxThinking = 16_384,
    seed: options.Seed = 0,
    retry_errors: options.RetryErrors = False,
    check: options.Check = True,
    dry_run: Annotated[bool, Option("--dry-run", help="Only count the calls and tokens.")] = False,
    as_json: options.Json = False,
) -> None:
    """Measure a model's accuracy against its thinking budget."""
    flags = output.flags(locals())
    with _resumable(out):
        output.show(thinkclock.measure(**flags, progress=True), as_json)


def show(
    run: options.RunDir,
    task: Annotated[str | None, Option(metavar="ID", help="Only this task.")] = None,
    budget: Annotated[str | None, Option(metavar="B", help="Only this budget.")] = None,
    outcome: Annotated[
        str | None,
        Option(metavar="NAME", help="right, wrong, no-answer or error; pass, fail or timeout."),
    ] = None,
    limit: Annotated[int, Option(metavar="N", help="The most trials to print.")] = 20,
    as_json: options.Json = False,
) -> None:
    """Print a run's traces."""
    output.show(thinkclock.show(**output.flags(locals())), as_json)


def grade(
    run: options.RunDir, grader: options.Grader = None, as_json: options.Json = False
) -> None:
    """Grade a run again, with no model calls."""
    output.show(thinkclock.grade(run, grader), as_json)


@contextmanager
def _resumable(out: Path) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        output.tell(f"Stopped. Finished trials are in {out}; run the same command to go on.")
        raise Exit(130) from None
