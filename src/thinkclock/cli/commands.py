"""What each command does around its public function: saving files, printing, and the exit code.

A command's `**settings` stands for the arguments of the public function of the same name. It
spells out only the flags that it adds, each with its help, and any argument that the command line
takes differently: one before the `*` is positional, and one with no default is required. The first
line of its docstring is its entry in `thinkclock --help`.

Results go to stdout; progress and warnings to stderr. Files are saved before anything is printed,
since a reader such as `head` may cut the printing short at any moment.

The library is imported inside functions, so that `thinkclock --help` loads no numerical library.
"""

import json
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Exit

import thinkclock
from thinkclock.core.errors import InputError

if TYPE_CHECKING:
    from thinkclock.api.results.base import ChartedResult, Result

Json = Annotated[bool, "Print JSON."]
Report = Annotated[Path | None, "Save a page that works offline."]
Chart = Annotated[Path | None, "Save the chart as PNG or SVG."]
Csv = Annotated[Path | None, "Save the table."]
Save = Annotated[Path | None, "Save a policy for serve and play."]
DemoFolder = Annotated[Path, "Save the report, the chart and the trials here."]
StudyFolder = Annotated[Path | None, "Save the figure and the tables here."]

_INTERRUPTED = 130
"""The exit code by which shells know that Ctrl-C ended a program."""


# Commands


def serve(**settings: Any) -> None:
    """Hold requests to their deadlines, as a proxy for a model.

    Each flag can also come from a variable: THINKCLOCK_BASE_URL for `base_url`.
    """
    logging.basicConfig(format="%(message)s")
    logging.getLogger("thinkclock").setLevel(logging.INFO)
    thinkclock.serve(**settings)


def report(
    logs: list[str],
    *,
    context: Context,
    as_json: Json = False,
    report: Report = None,
    csv: Csv = None,
    **settings: Any,
) -> None:
    """Report what the proxy did on live traffic, from its logs."""
    _refuse_to_overwrite(logs, outputs=[report, csv])
    result = thinkclock.traffic_report(logs, **settings)
    if csv:
        result.save_table(csv)
    if report:
        result.save_report(report, context.obj)
    _print_result(result, as_json, [f"Saved {path}" for path in (csv, report) if path])


def measure(*, out: Path, as_json: Json = False, **settings: Any) -> None:
    """Measure a model's accuracy against its thinking budget."""
    settings["progress"] = True
    with _resumable(out):
        result = thinkclock.measure(out=out, **settings)
    _print_result(result, as_json)


def plan(
    trials: list[str],
    *,
    context: Context,
    as_json: Json = False,
    report: Report = None,
    chart: Chart = None,
    csv: Csv = None,
    save: Save = None,
    **settings: Any,
) -> None:
    """Find the best budget from trials, or a stop rule from probes."""
    _refuse_to_overwrite(trials, outputs=[report, chart, csv, save])
    result = thinkclock.plan(trials, **settings)
    messages = []
    # The policy comes first, because the report shows it.
    has_evidence = not result.nothing_passed
    if save and has_evidence and result.qualifies:
        result = result.with_policy(save)
        result.save_policy(save)
        messages.append(f"Saved {save}")
    elif save:
        target = "" if settings.get("capacity") is None else " and the target of --capacity"
        reason = "nothing passed" if result.qualifies else f"no budget meets the limits{target}"
        messages.append(f"No policy was saved in {save}, since {reason}.")
    messages += _save_files(result, chart=chart, csv=csv, report=report, command=context.obj)
    _print_result(result, as_json, messages)
    if not result.met or (save and not has_evidence):
        raise Exit(1)


def demo(*, context: Context, out: DemoFolder = Path("thinkclock-demo")) -> None:
    """See the governor at work on recorded traces, with no model or key."""
    from thinkclock.api.demo import TRIALS, Demo
    from thinkclock.formats.files import write_file

    report = out / "report.html"
    race = out / "race.png"
    result = thinkclock.demo()
    assert isinstance(result, Demo)
    result.save_race_chart(race)
    result.save_chart(out / "chart.png")
    result.save_report(report, command=context.obj)
    write_file(out / "trials.csv", TRIALS.read_bytes())
    with _until_reader_leaves():
        _print_result(result, as_json=False)
        print(f"\nPicture: {race}\nReport:  {report}", flush=True)


def show(run: Path, *, as_json: Json = False, **settings: Any) -> None:
    """Print a run's traces."""
    _print_result(thinkclock.show(run, **settings), as_json)


def grade(run: Path, *, as_json: Json = False, **settings: Any) -> None:
    """Grade a run's answers again, without calling their model."""
    with _on_interrupt("The run keeps the verdicts that it had."):
        result = thinkclock.grade(run, **settings)
    _print_result(result, as_json)


def play(world: str, *, out: Path, as_json: Json = False, **settings: Any) -> None:
    """Play episodes in a world that goes on while the model thinks."""
    settings["progress"] = True
    with _resumable(out):
        result = thinkclock.play(world, out=out, **settings)
    _print_result(result, as_json)


def simulate(
    *,
    context: Context,
    as_json: Json = False,
    report: Report = None,
    chart: Chart = None,
    csv: Csv = None,
    **settings: Any,
) -> None:
    """Find the best thinking budget for a stated curve."""
    result = thinkclock.simulate(**settings)
    messages = _save_files(result, chart=chart, csv=csv, report=report, command=context.obj)
    _print_result(result, as_json, messages)
    if not result.met:
        raise Exit(1)


def reproduce(
    *,
    context: Context,
    out: StudyFolder = None,
    as_json: Json = False,
    report: Report = None,
    chart: Chart = None,
    csv: Csv = None,
) -> None:
    """Recompute the reference study, and test what holds."""
    result = thinkclock.reproduce()
    messages = _save_files(result, chart=chart, csv=csv, report=report, command=context.obj)
    if out:
        _save_study(result, out)
        messages.append(f"Saved the figure and the tables in {out}")
    elif not (report or chart or as_json):
        messages.append("Add --out DIR to save the figure and the tables.")
    _print_result(result, as_json, messages)


# Saving


def _refuse_to_overwrite(inputs: list[str], outputs: list[Path | None]) -> None:
    """Refuse an output that would replace one of the inputs."""
    for output in filter(None, outputs):
        if any(output.resolve() == Path(name).resolve() for name in inputs):
            raise InputError(f"{output} is one of the inputs; choose another name for the output.")


def _save_files(
    result: "ChartedResult",
    *,
    chart: Path | None,
    csv: Path | None,
    report: Path | None,
    command: str,
) -> list[str]:
    """Save each file that was asked for, and return a message for each. Nothing is printed.

    `command` is the command line, for the report to name.
    """
    if chart:
        result.save_chart(chart)
    if csv:
        result.save_table(csv)
    if report:
        result.save_report(report, command)
    return [f"Saved {path}" for path in (chart, csv, report) if path]


def _save_study(result: "thinkclock.StudyResult", folder: Path) -> None:
    """Save the study's figures as JSON and CSV, and its chart as PNG and SVG."""
    from thinkclock.formats.files import write_file

    write_file(folder / "study.json", json.dumps(result.to_dict(), indent=2))
    result.save_table(folder / "study.csv")
    result.save_chart(folder / "latency.png")
    result.save_chart(folder / "latency.svg")


# Printing


def tell(message: str) -> None:
    """Print a line to stderr, with any control characters in it spelt out."""
    from thinkclock.report.terminal import plain

    print(plain(message).plain, file=sys.stderr, flush=True)


def _print_result(result: "Result", as_json: bool, messages: Sequence[str] = ()) -> None:
    """Print a result to stdout, then its warnings and the `messages` to stderr."""
    from thinkclock.report.terminal import render

    if as_json:
        text = json.dumps(result.to_dict(), indent=2, allow_nan=False)
    else:
        text = render(result._parts(), colour=sys.stdout.isatty())
    with _until_reader_leaves():
        print(text, flush=True)
        for warning in result.warnings:
            if warning not in result._told:
                tell(f"warning: {warning}")
        for message in messages:
            tell(message)


@contextmanager
def _until_reader_leaves() -> Iterator[None]:
    """Swallow a broken pipe, as from `head`, so that it does not change the exit code."""
    try:
        yield
    except BrokenPipeError:
        # Python flushes both streams as it exits, and would report the closed pipe then. See
        # "Note on SIGPIPE" in the documentation of the signal module.
        nowhere = os.open(os.devnull, os.O_WRONLY)
        os.dup2(nowhere, sys.stdout.fileno())
        os.dup2(nowhere, sys.stderr.fileno())


@contextmanager
def _on_interrupt(state: str) -> Iterator[None]:
    """Turn Ctrl-C in the block into a line that says what state things are left in."""
    try:
        yield
    except KeyboardInterrupt:
        tell(f"Stopped. {state}")
        raise Exit(_INTERRUPTED) from None


def _resumable(out: Path) -> AbstractContextManager[None]:
    """Turn Ctrl-C in the block into a line that says how to resume the run in `out`."""
    return _on_interrupt(f"Finished trials are in {out}; run the same command to go on.")
