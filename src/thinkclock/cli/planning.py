"""The commands that need no model: demo, plan, simulate and reproduce."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import thinkclock
from thinkclock.cli.output import show, tell
from thinkclock.core.errors import InputError, quoted
from thinkclock.report.terminal import render

if TYPE_CHECKING:
    from thinkclock.api.results import Result

Deadline = Annotated[
    list[str] | None,
    Option(
        metavar="D",
        help="5s, 2s..12s, exponential:5s, lognormal:5s,0.6, a file of observed deadlines, "
        "or SCENARIO=any of these.",
    ),
]
Clocks = Annotated[
    list[str] | None,
    Option(
        metavar="C,...", help="paused, wall, token or token:RATE. Default: wall, given a deadline."
    ),
]
Latency = Annotated[
    list[str] | None,
    Option(metavar="L,...", help="Model the wall clock at this time a token: 20ms."),
]
FirstToken = Annotated[str | None, Option(metavar="T", help="Modelled time to the first token.")]
Jitter = Annotated[float, Option(metavar="SIGMA", help="Lognormal spread of the modelled time.")]
SharedJitter = Annotated[
    bool, Option("--shared-jitter", help="The attempts at a task share one draw of the jitter.")
]
Redraw = Annotated[
    bool, Option("--redraw-deadlines", help="Draw a deadline for each attempt, not each task.")
]
Steps = Annotated[
    int | None, Option(metavar="N", help="Add the chance that a chain of N decisions all succeed.")
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Chart = Annotated[Path | None, Option(metavar="OUT.png", help="Save the chart as PNG or SVG.")]
K_HELP = "Attempts that must all pass."


def plan(
    files: Annotated[list[str], Argument(metavar="FILE...", help="Tables of trials.")],
    deadline: Deadline = None,
    clock: Clocks = None,
    latency: Latency = None,
    first_token: FirstToken = None,
    jitter: Jitter = 0.0,
    shared_jitter: SharedJitter = False,
    k: Annotated[int | None, Option("-k", help=f"{K_HELP} Default: 3, if there are 3.")] = None,
    redraw_deadlines: Redraw = False,
    steps: Steps = None,
    column: Annotated[
        list[str] | None, Option(metavar="OURS=THEIRS", help="Map a file's own column name.")
    ] = None,
    seed: Annotated[int, Option(help="Seeds the estimate for new tasks.")] = 0,
    as_json: Json = False,
    chart: Chart = None,
) -> None:
    """Find the best thinking budget from trials."""
    result = thinkclock.plan(
        files,
        deadline=deadline,
        clock=clock,
        latency=latency,
        first_token=first_token,
        jitter=jitter,
        shared_jitter=shared_jitter,
        k=k,
        redraw_deadlines=redraw_deadlines,
        steps=steps,
        columns=dict(map(_rename, column or [])),
        seed=seed,
    )
    _deliver(result, as_json, chart)


def simulate(
    curve: Annotated[
        str,
        Option(
            "--curve",
            metavar="CURVE",
            help="saturating:HALF, plateau:HALF,TOP, overthinking:HALF,PEAK, "
            "table:64=0.2,256=0.6, or a file of budget and accuracy.",
        ),
    ],
    deadline: Deadline = None,
    clock: Clocks = None,
    latency: Latency = None,
    first_token: FirstToken = None,
    jitter: Jitter = 0.0,
    shared_jitter: SharedJitter = False,
    budgets: Annotated[
        str | None, Option(metavar="B,...", help="Default: search every whole budget.")
    ] = None,
    difficulty: Annotated[
        float, Option(metavar="SIGMA", help="Lognormal spread of the tokens that tasks need.")
    ] = 0.0,
    k: Annotated[int, Option("-k", help=K_HELP)] = 3,
    redraw_deadlines: Redraw = False,
    steps: Steps = None,
    as_json: Json = False,
    chart: Chart = None,
) -> None:
    """Find the best thinking budget for a stated curve."""
    result = thinkclock.simulate(
        curve,
        deadline=deadline,
        clock=clock,
        latency=latency,
        first_token=first_token,
        jitter=jitter,
        shared_jitter=shared_jitter,
        budgets=budgets,
        difficulty=difficulty,
        k=k,
        redraw_deadlines=redraw_deadlines,
        steps=steps,
    )
    _deliver(result, as_json, chart)


def reproduce(
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Save the figure and the tables here.")
    ] = None,
    as_json: Json = False,
    chart: Chart = None,
) -> None:
    """Recompute the reference study, and test what holds."""
    from thinkclock.formats.files import write_file

    result = thinkclock.reproduce()
    _deliver(result, as_json, chart)
    if out:
        write_file(out / "study.json", json.dumps(result.to_dict(), indent=2))
        result.save_chart(out / "latency.png")
        result.save_chart(out / "latency.svg")
        tell(f"Saved the figure and the tables in {out}")
    elif not (chart or as_json):
        tell("Add --out DIR to save the figure and the tables.")


def demo(
    out: Annotated[Path, Option(metavar="DIR", help="Where to save.")] = Path("thinkclock-demo"),
) -> None:
    """Plan on a real measurement that ships with thinkclock."""
    from thinkclock.api.demo import METHOD

    result = thinkclock.demo()
    show(result, as_json=False)
    print(f"\n{render([METHOD])}\n")
    result.save_chart(out / "chart.png")
    print(f"Chart: {out / 'chart.png'}")


def _deliver(result: "Result", as_json: bool, chart: Path | None) -> None:
    show(result, as_json)
    if chart:
        result.save_chart(chart)
        tell(f"Saved {chart}")


def _rename(flag: str) -> tuple[str, str]:
    ours, _, theirs = flag.partition("=")
    if not theirs.strip():
        raise InputError(f"--column: {quoted(flag)} is not OURS=THEIRS; write correct=reward.")
    return ours.strip().lower(), theirs
