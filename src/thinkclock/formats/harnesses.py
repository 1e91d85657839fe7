"""Results of lm-evaluation-harness, tau-bench and tau2-bench, as records of trials."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from thinkclock.core.errors import InputError, counted, listed, quoted, suggestion
from thinkclock.formats.runs import Record


@dataclass
class Results:
    """`suite` names the evaluation; it becomes the scenario where there are several."""

    records: list[Record] = field(default_factory=list)
    suite: str | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    partial: int = 0

    def choose_score(self, names: Iterable[str], asked: str | None, path: Path) -> str | None:
        """A name is a scorer or a filter, or either with a metric after a comma."""
        known = list(dict.fromkeys(names))
        fitting = [name for name in known if asked in (None, name, *name.split(","))]
        if asked and not fitting:
            raise InputError(
                f"--score: {path} has no {quoted(asked)}; use one of {listed(map(quoted, known))}."
                + suggestion(asked, known)
            )
        if len(known) > 1:
            others = listed(quoted(name) for name in known if name != fitting[0])
            self.notes.append(f"The score is {quoted(fitting[0])}; --score can choose {others}.")
        return fitting[0] if fitting else None

    def add(self, score: Any, error: Any = None, **facts: Any) -> None:
        """Only full marks pass. A trial without a score is an error, not a wrong answer."""
        if isinstance(score, int | float) and 0 <= score <= 1 + 1e-6:
            self.partial += 0 < score < 1 - 1e-6
            score = score >= 1 - 1e-6
        error = error or ("not scored" if score is None else None)
        self.records.append({"correct": score, "error": error, **facts})

    def doubts(self, path: Path) -> list[str]:
        partial = (
            f"{path}: partial credit counts as a failure, in {counted(self.partial, 'trial')}."
        )
        return self.warnings + [partial] * bool(self.partial)


def read_harness(values: Sequence[Any], path: Path, score: str | None) -> Results | None:
    """None if these JSON records are not from one of the harnesses."""
    keys = values[0].keys() if values and isinstance(values[0], dict) else set()
    if {"doc_id", "filtered_resps"} <= keys:
        return _lm_eval(values, path, score)
    if {"task_id", "reward", "trial"} <= keys:
        return _tau(values)
    if {"simulations", "info"} <= keys:
        return _tau2(values[0])
    if {"results", "configs"} <= keys:
        raise InputError(
            f"{path} holds lm-evaluation-harness's totals; supply its samples_*.jsonl files, "
            "which --log_samples writes."
        )
    return None


def _lm_eval(samples: Sequence[Any], path: Path, asked: str | None) -> Results:
    """A document has a line for each filter. They score one reply, so only one is a trial."""
    named = re.fullmatch(r"samples_(.+)_\d{4}-\d\d-\d\dT.*", path.stem)
    results = Results(suite=named[1] if named else None)
    scores = [
        {
            f"{sample.get('filter', 'none')},{metric}": sample[metric]
            for metric in sample.get("metrics") or ("exact_match", "acc", "acc_norm")
            if metric in sample
        }
        for sample in samples
    ]
    name = results.choose_score((name for each in scores for name in each), asked, path)
    for sample, each in zip(samples, scores, strict=True):
        if name in each:
            results.add(each[name], task=sample["doc_id"])
    return results


def _tau(episodes: Sequence[Any]) -> Results:
    results = Results()
    for each in episodes:
        error = (each.get("info") or {}).get("error")
        own = {name: each[name] for name in ("budget", "model", "seconds") if name in each}
        results.add(each["reward"], error, task=each["task_id"], attempt=each["trial"], **own)
    return results


def _tau2(document: Any) -> Results:
    info = document["info"]
    agent, domain = info["agent_info"], (info.get("environment_info") or {}).get("domain_name")
    settings = agent.get("llm_args") or {}
    budget = (settings.get("thinking") or {}).get("budget_tokens", settings.get("reasoning_effort"))
    results = Results(suite=domain, notes=["Seconds cover a whole tau2-bench conversation."])
    for each in document["simulations"]:
        results.add(
            (each.get("reward_info") or {}).get("reward"),
            task=each["task_id"],
            attempt=each.get("trial"),
            seconds=each.get("duration"),
            model=agent.get("llm"),
            budget=budget,
        )
    return results
