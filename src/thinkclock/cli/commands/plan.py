"""`thinkclock plan`: the best budget, from trials."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option

import thinkclock
from thinkclock.cli import planning_flags as shared
from thinkclock.cli.flags import Column, Json, renames
from thinkclock.cli.output import print_result
from thinkclock.cli.saving import save_files
from thinkclock.core import defaults
from thinkclock.core.errors import InputError

Trials = Annotated[
    list[str],
    Argument(metavar="FILE...", help="Tables, runs, other tools' logs or folders; FILE=BUDGET."),
]
K = Annotated[
    int | None,
    Option("-k", help=f"{shared.K_HELP} Default: {defaults.K}, if there are {defaults.K}."),
]
Score = Annotated[
    str | None, Option(metavar="NAME", help="Which scorer, filter or metric of a log to use.")
]
AsRecorded = Annotated[
    bool, Option("--as-recorded", help="Keep the times of a batch, not a single stream's.")
]
MaxCost = Annotated[
    float | None,
    Option(metavar="DOLLARS", help="Choose only what costs at most this a request, on average."),
]
MeanTokens = Annotated[
    float | None,
    Option(
        metavar="N", help="From probes, fit the best stop rule within this many tokens a request."
    ),
]
Capacity = Annotated[
    float | None,
    Option(metavar="RATE", help="Add the requests a second that a server carries at this success."),
]
PerStream = Annotated[
    str | None, Option(metavar="T", help="For --capacity: what each stream adds to --latency.")
]
Seed = Annotated[int, Option(metavar="N", help="Seeds the estimates for new tasks.")]
Save = Annotated[
    Path | None, Option(metavar="POLICY.json", help="Save a policy for serve and play.")
]


def plan(
    context: Context,
    trials: Trials,
    deadline: shared.Deadline = None,
    deadline_for: shared.DeadlineFor = defaults.DEADLINE_FOR,
    on_time: shared.OnTime = None,
    price: shared.Price = None,
    max_cost: MaxCost = None,
    mean_tokens: MeanTokens = None,
    capacity: Capacity = None,
    per_stream: PerStream = None,
    clock: shared.Clocks = None,
    latency: shared.Latency = None,
    first_token: shared.FirstToken = None,
    jitter: shared.Jitter = defaults.JITTER,
    shared_jitter: shared.SharedJitter = False,
    speed: shared.Speed = None,
    k: K = None,
    redraw_deadlines: shared.RedrawDeadlines = False,
    steps: shared.Steps = None,
    column: Column = None,
    score: Score = None,
    as_recorded: AsRecorded = False,
    require: shared.Require = None,
    seed: Seed = defaults.SEED,
    as_json: Json = False,
    report: shared.Report = None,
    chart: shared.Chart = None,
    csv: shared.Csv = None,
    save: Save = None,
) -> None:
    """Find the best thinking budget from trials, or a stop rule from probes."""
    _refuse_to_overwrite(trials, outputs=[report, chart, csv, save])
    result = thinkclock.plan(
        trials,
        deadline=deadline,
        deadline_for=deadline_for,
        on_time=on_time,
        price=price,
        max_cost=max_cost,
        mean_tokens=mean_tokens,
        capacity=capacity,
        per_stream=per_stream,
        clock=clock,
        latency=latency,
        first_token=first_token,
        jitter=jitter,
        shared_jitter=shared_jitter,
        speed=speed,
        k=k,
        redraw_deadlines=redraw_deadlines,
        steps=steps,
        columns=renames(column, "correct=reward"),
        score=score,
        as_recorded=as_recorded,
        require=require,
        seed=seed,
    )
    messages = []
    # The policy comes first, because the report shows it.
    if save and result.qualifies:
        result = result.with_policy(save)
        result.save_policy(save)
        messages.append(f"Saved {save}")
    elif save:
        messages.append(f"No policy was saved in {save}, since no budget meets the limits.")
    messages += save_files(result, chart=chart, csv=csv, report=report, command=context.obj)
    print_result(result, as_json, messages)
    if not result.met:
        raise Exit(1)


def _refuse_to_overwrite(inputs: list[str], outputs: list[Path | None]) -> None:
    """Refuse an output that would replace one of the files of trials."""
    for output in filter(None, outputs):
        if any(output.resolve() == Path(name).resolve() for name in inputs):
            raise InputError(f"{output} is one of the inputs; choose another name for the output.")
