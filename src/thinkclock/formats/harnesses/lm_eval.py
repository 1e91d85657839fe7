"""The samples files of lm-evaluation-harness, as trials."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from thinkclock.core.notices import Notice
from thinkclock.formats.harnesses.results import Results, is_mark

_FILE_STEM = re.compile(r"samples_(?P<suite>.+)_\d{4}-\d\d-\d\dT.*")
_USUAL_METRICS = ("exact_match", "acc", "acc_norm")
"""Looked for where a sample does not list its metrics."""


def read_samples(samples: Sequence[Any], path: Path, asked: str | None) -> Results:
    """A trial for each document, under the filter and metric that were asked for, or the first.

    A document has a line for each filter. They all score one reply, so only one is a trial.
    """
    results = Results(path)
    named = _FILE_STEM.fullmatch(path.stem)
    if named:
        results.suite = named["suite"]

    scores_by_sample = list(map(_scores, samples, _filter_names(samples)))
    chosen = results.choose_score(_score_names(scores_by_sample), asked)
    unscored = {sample["doc_id"] for sample in samples}
    for sample, scores in zip(samples, scores_by_sample, strict=True):
        if chosen in scores:
            results.add(scores[chosen], task=sample["doc_id"])
            unscored.discard(sample["doc_id"])
            for warning in _reply_warnings(sample):
                results.warn_of_trial(warning)
    if unscored:
        results.warnings.append(Notice("documents_unscored", file=path, documents=len(unscored)))
    return results


def _filter_names(samples: Sequence[Any]) -> Iterator[str]:
    """The filter of each line.

    Older versions name none. There, each further line with the same replies is a further filter.
    """
    seen: Counter[str] = Counter()
    for sample in samples:
        if "filter" in sample or not sample.get("resps"):
            yield sample.get("filter", "none")
            continue
        replies = repr((sample["doc_id"], sample["resps"]))
        seen[replies] += 1
        yield "none" if seen[replies] == 1 else f"filter-{seen[replies]}"


def _scores(sample: Mapping[str, Any], filter_name: str) -> dict[str, Any]:
    """A line's scores, each under the name "filter,metric"."""
    metrics = sample.get("metrics")
    if not metrics:
        metrics = _USUAL_METRICS
    return {f"{filter_name},{metric}": sample[metric] for metric in metrics if metric in sample}


def _score_names(scores_by_sample: Sequence[Mapping[str, Any]]) -> list[str]:
    """The names of the scores. Those that cannot say pass or fail, like perplexity, come last."""
    is_usable: dict[str, bool] = {}
    for scores in scores_by_sample:
        for name, score in scores.items():
            is_usable[name] = is_usable.get(name, True) and is_mark(score)
    return sorted(is_usable, key=lambda name: not is_usable[name])


def _reply_warnings(sample: Mapping[str, Any]) -> Iterator[Notice]:
    """The ways in which a line's score is not that of one reply which the model wrote."""
    if not sample.get("resps"):
        return
    replies = sample["resps"][0]  # There is a list for each request, with an item for each repeat.
    if not replies or not isinstance(replies, list):
        return
    if isinstance(replies[0], list):  # A log-likelihood, and whether it was the greedy choice.
        yield Notice("ranked_by_likelihood")
    elif len(replies) > 1:
        yield Notice("several_replies")
