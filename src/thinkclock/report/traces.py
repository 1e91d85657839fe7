"""Stored trials, as text to read."""

from collections.abc import Iterator, Mapping
from typing import Any

from thinkclock.core.errors import counted
from thinkclock.core.units import format_duration

Trial = Mapping[str, Any]
OUTCOMES = ("right", "wrong", "no-answer", "error")
EPISODE_OUTCOMES = ("pass", "fail", "timeout", "error")


def outcome_of(trial: Trial) -> str:
    if trial["error"] or trial.get("grader_error"):
        return "error"
    if "outcome" in trial:
        return str(trial["outcome"])
    return "right" if trial["correct"] else "wrong" if trial["answered"] else "no-answer"


def trial_lines(trial: Trial) -> Iterator[str]:
    where = [f"{name} {trial[name]}" for name in ("task", "attempt", "budget")]
    yield f"== {', '.join(filter(None, [trial['scenario'], *where]))}: {outcome_of(trial)}"
    for turn in trial.get("turns", ()):
        times = f"{turn['at_s']:.2f} s to {turn['landed_s']:.2f} s"
        yield f"-- {trial['played_clock']}, {times}, {turn['tokens']} tokens: {turn['result']}"
        yield from _texts(turn, "seen", "thinking", "found", "action")
    if trial.get("seconds") is not None and "turns" not in trial:
        thinking = trial["thinking_tokens"]
        facts = [
            "thinking uncounted" if thinking is None else counted(thinking, "thinking token"),
            "estimated" * trial.get("thinking_estimated", False),
            "cut short" * trial.get("forced", False),
            format_duration(trial["seconds"]),
            "composed" * trial.get("composed", False),
        ]
        yield ", ".join(filter(None, facts))
    yield from _texts(trial, "prompt", "thinking", "answer", "expected", "error", "grader_error")


def _texts(trial: Trial, *names: str) -> Iterator[str]:
    for name in names:
        if trial.get(name):
            text = trial[name].strip().replace("\n", "\n" + " " * 10)
            yield f"{name.removeprefix('grader_'):<10}{text}"
