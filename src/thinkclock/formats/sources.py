"""Whatever a user hands to `plan`, as one set of trials."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import polars as pl

from thinkclock.core.budgets import parse_budget
from thinkclock.core.errors import InputError, quoted
from thinkclock.core.trials import Trials
from thinkclock.formats.cells import Table
from thinkclock.formats.files import laid_out_as, read_text
from thinkclock.formats.harnesses import Results, read_harness
from thinkclock.formats.inspect_logs import read_eval, read_log
from thinkclock.formats.run_trials import run_table
from thinkclock.formats.runs import is_run, read_run
from thinkclock.formats.tables import (
    JSON_SUFFIXES,
    SUFFIXES,
    from_frame,
    from_records,
    json_records,
    read_table,
)
from thinkclock.formats.trials import to_trials, trial_columns

# What the tools write beside their results.
_COMPANIONS = (".*", "~$*", "results_*T*.json", "logs.json", "listing.json", "eval-set.json")


@dataclass(frozen=True)
class Reader:
    """`renames` maps our columns to a table's own; `score` picks one of a harness's."""

    renames: Mapping[str, str]
    score: str | None = None
    as_recorded: bool = False

    def trials(self, sources: Sequence[object]) -> Trials:
        """Each source is a data frame, a file, a folder, or either of those as PATH=BUDGET."""
        if not sources:
            raise InputError("No trials were given; name at least one file.")
        tables = [table for source in sources for table in self._tables(source)]
        if len({table.suite for table in tables}) > 1:
            for table in (table for table in tables if table.suite):
                table.cells = table.cells.with_columns(scenario=pl.lit(table.suite))
        return to_trials(tables)

    def _tables(self, source: object) -> Iterator[Table]:
        if not isinstance(source, str | os.PathLike):
            yield from_frame(source, trial_columns(self.renames))
            return
        name, label = str(os.fspath(source)), ""
        if "=" in name and not os.path.exists(name):
            name, _, label = name.rpartition("=")
        if not (paths := list(_results_in(Path(name)))):
            raise InputError(f"{name} holds no results; name a folder of tables, logs or runs.")
        for path in paths:
            yield _labelled(self._table(path), label) if label else self._table(path)

    def _table(self, path: Path) -> Table:
        columns = trial_columns(self.renames)
        if is_run(path):
            return run_table(read_run(path), columns, as_recorded=self.as_recorded)
        if path.suffix.lower() == ".eval":
            with laid_out_as("an Inspect log", path):
                return _tabled(read_eval(path, self.score), path)
        if path.suffix.lower() not in JSON_SUFFIXES:
            return read_table(path, columns)
        records = json_records(read_text(path), path)
        top = [first] if (first := next(records, None)) else []
        keys = first[1].keys() if first and isinstance(first[1], dict) else set()
        if not ({"task", "correct"} & {*keys, *self.renames}):
            top += records
            values = [value for _, value in top]
            with laid_out_as("its harness's results", path):
                if {"eval", "version"} <= keys:
                    samples = values[0].get("samples") or ()
                    return _tabled(read_log(values[0], samples, path, self.score), path)
                if results := read_harness(values, path, self.score):
                    return _tabled(results, path)
        return from_records(chain(top, records), columns, str(path))


def _results_in(path: Path) -> Iterator[Path]:
    if not path.is_dir() or is_run(path):
        yield path
        return
    for entry in sorted(path.iterdir()):
        folder = entry.is_dir() and not entry.is_symlink()
        known = folder or entry.suffix.lower() in (*SUFFIXES, ".eval")
        if known and not any(map(entry.match, _COMPANIONS)):
            yield from _results_in(entry)


def _tabled(results: Results, path: Path) -> Table:
    table = from_records(enumerate(results.records, start=1), trial_columns({}), str(path))
    table.notes, table.warnings, table.suite = results.notes, results.doubts(path), results.suite
    return table


def _labelled(table: Table, label: str) -> Table:
    budget = str(parse_budget(label, f"{table.name}={label}"))
    own = table.parsed("budget", lambda text, where: str(parse_budget(text, where)))
    remedy = f"the file names its own budget, so remove the label {quoted('=' + label)}"
    table.refuse("budget", own != budget, remedy)
    table.cells = table.cells.with_columns(budget=pl.lit(budget))
    return table
