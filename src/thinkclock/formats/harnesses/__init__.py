"""The results of evaluation harnesses, as trials. Each harness has a module here."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from thinkclock.core.errors import InputError
from thinkclock.formats.files import laid_out_as
from thinkclock.formats.harnesses.inspect import read_eval, read_json_log
from thinkclock.formats.harnesses.lm_eval import read_samples
from thinkclock.formats.harnesses.results import Results
from thinkclock.formats.harnesses.tau_bench import read_tau, read_tau2

__all__ = ["read_eval", "read_harness"]


def read_harness(records: Sequence[Any], path: Path, score: str | None) -> Results | None:
    """The results in a JSON file, or None if no known harness wrote it.

    Args:
        records: The file's records. The keys of the first tell the harnesses apart.
        path: The file.
        score: The scorer, filter or metric that the user asked for, if any.
    """
    if not records or not isinstance(records[0], dict):
        return None
    first = records[0]
    keys = first.keys()
    with laid_out_as("its harness's results", path):
        if {"eval", "version"} <= keys:
            return read_json_log(first, path, score)
        if {"doc_id", "filtered_resps"} <= keys:
            return read_samples(records, path, score)
        if {"task_id", "reward", "trial"} <= keys:
            return read_tau(records, path)
        if {"simulations", "info"} <= keys:
            return read_tau2(first, path)
    if {"results", "configs"} <= keys:
        raise InputError(
            f"{path} holds lm-evaluation-harness's totals; supply its samples_*.jsonl files, "
            "which --log_samples writes."
        )
    return None
