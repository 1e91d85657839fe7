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
    if trial.get("seconds") is not None:
        thinking = trial["thinking_tokens"]
        facts = [
            "thinking uncounted" if thinking is None else counted(thinking, "thinking token"),
            "estimated" * trial.get("thinking_estimated", False),
            "cut short" * trial.get("forced", False),
            format_duration(trial["seconds"]),
            "composed" * trial.get("composed", False),
        ]
        yield ", ".join(filter(None, facts))
    for name in ("prompt", "thinking", "answer", "expected", "error", "grader_error"):
        if trial.get(name):
            text = trial[name].strip().replace("\n", "\n" + " " * 10)
            yield f"{name.removeprefix('grader_'):<10}{text}"
