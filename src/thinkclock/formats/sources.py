"""Whatever a user hands to `plan`, as one set of trials and one of probes."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import polars as pl

from thinkclock.core.budgets import Budget
from thinkclock.core.errors import InputError, quoted
from thinkclock.core.trials import Probes, Trials
from thinkclock.formats.cells import Table
from thinkclock.formats.files import form_of, json_records, read_text
from thinkclock.formats.harnesses import read_eval, read_harness
from thinkclock.formats.probes import holds_probes, probe_columns, to_probes
from thinkclock.formats.runs.folder import LOG, TASKS, is_run, read_run
from thinkclock.formats.runs.tables import probe_table, run_table
from thinkclock.formats.tables import JSON_SUFFIXES, SUFFIXES, from_frame, from_records, read_table
from thinkclock.formats.trials import budget_column, to_trials, trial_columns

_COMPANIONS = (".*", "~$*", "results_*T*.json", "logs.json", "listing.json", "eval-set.json")
"""Files that lie beside results and hold no trials: hidden ones, Excel's locks, tools' indexes."""


class Measured(NamedTuple):
    """What some sources hold. They have trials, or each model's probes, or both."""

    trials: Trials | None
    probes: list[Probes]


@dataclass
class _Tables:
    """The tables that have been read so far, by their kind."""

    trials: list[Table] = field(default_factory=list)
    probes: list[Table] = field(default_factory=list)


@dataclass(frozen=True)
class Reader:
    """Reads trials and probes from data frames, tables, runs and other tools' logs.

    Attributes:
        renames: For any of our columns, a table's own name of it.
        score: Which of a harness's scorers, filters or metrics to use. By default, the first.
    """

    renames: Mapping[str, str]
    score: str | None = None

    def read(self, sources: Sequence[object]) -> Measured:
        """The trials of all the sources together, and their probes.

        Args:
            sources: Each is a data frame, or the path of a file or a folder. PATH=BUDGET gives
                its budget to a path whose trials do not name one.
        """
        if not sources:
            raise InputError("No trials were given; name at least one file.")
        tables = _Tables()
        for source in sources:
            if isinstance(source, str | os.PathLike):
                self._add_paths(str(os.fspath(source)), tables)
            else:
                self._add_frame(source, tables)
        _name_scenarios_after_suites(tables.trials)
        return Measured(
            trials=to_trials(tables.trials) if tables.trials else None,
            probes=to_probes(tables.probes) if tables.probes else [],
        )

    def _add_frame(self, frame: object, tables: _Tables) -> None:
        """Read a data frame into `tables`, as probes or as trials according to its header."""
        table = from_frame(frame, trial_columns(self.renames))
        if holds_probes(table, self.renames):
            tables.probes.append(from_frame(frame, probe_columns(self.renames)))
        else:
            tables.trials.append(table)

    def _add_paths(self, source: str, tables: _Tables) -> None:
        """Read a file, a run, or the many that a folder may hold."""
        name, label = _split_label(source)
        paths = list(_results_in(Path(name)))
        if not paths:
            raise InputError(f"{name} holds no results; name a folder of tables, logs or runs.")
        for path in paths:
            if path.is_dir():
                run = read_run(path)
                table = run_table(run, trial_columns(self.renames))
                probes = probe_table(run, probe_columns({}))
                if probes is not None:
                    tables.probes.append(probes)
            else:
                table = self._table(path)
            if label:
                _set_budget(table, label)
            if holds_probes(table, self.renames):
                # Read again, since trials must not be refused for a column that only probes use.
                tables.probes.append(read_table(path, probe_columns(self.renames)))
            else:
                tables.trials.append(table)

    def _table(self, path: Path) -> Table:
        """The table of one file, read as trials."""
        if path.suffix.lower() == ".eval":
            return read_eval(path, self.score).table()
        if form_of(path) in JSON_SUFFIXES:
            return self._json_table(path)
        return read_table(path, trial_columns(self.renames))

    def _json_table(self, path: Path) -> Table:
        """The table of a JSON file, which holds either plain trials or a harness's results."""
        columns = trial_columns(self.renames)
        records = json_records(read_text(path), path)
        first = list(islice(records, 1))
        if any(self._is_plain_trial(record) for _, record in first):
            # Plain trials pass through one at a time, so their transcripts never pile up.
            return from_records(chain(first, records), columns, str(path))

        numbered = [*first, *records]
        results = read_harness([record for _, record in numbered], path, self.score)
        if results is not None:
            return results.table()
        return from_records(numbered, columns, str(path))

    def _is_plain_trial(self, record: object) -> bool:
        """Whether a record has a column of our own, by its keys or by the user's renaming."""
        names = set(self.renames)
        if isinstance(record, dict):
            names.update(record)
        return "task" in names or "correct" in names


def _split_label(source: str) -> tuple[str, str]:
    """The path and the budget of PATH=BUDGET. The budget is empty if the whole is a path."""
    if "=" not in source or os.path.exists(source):
        return source, ""
    name, _, label = source.rpartition("=")
    return name, label


def _results_in(path: Path) -> Iterator[Path]:
    """The path itself if it is a file or a run; else the results in it, at any depth."""
    is_damaged_run = (path / LOG).is_file() and (path / TASKS).is_file()
    if not path.is_dir() or is_run(path) or is_damaged_run:
        yield path
        return
    for entry in sorted(path.iterdir()):
        if any(entry.match(pattern) for pattern in _COMPANIONS):
            continue
        is_folder = entry.is_dir() and not entry.is_symlink()  # A link could lead in a circle.
        if is_folder or entry.suffix.lower() in (*SUFFIXES, ".eval"):
            yield from _results_in(entry)


def _set_budget(table: Table, label: str) -> None:
    """Give every trial of a table the budget of its label, unless it names another itself."""
    budget = str(Budget.parse(label, f"{table.name}={label}"))
    remedy = f"the file names its own budget, so remove the label {quoted('=' + label)}"
    table.refuse("budget", budget_column(table) != budget, remedy)
    table.cells = table.cells.with_columns(budget=pl.lit(budget))


def _name_scenarios_after_suites(tables: Sequence[Table]) -> None:
    """Where there are several evaluations, make each a scenario, as their task ids overlap."""
    if len({table.suite for table in tables}) < 2:
        return
    for table in tables:
        if table.suite:
            table.cells = table.cells.with_columns(scenario=pl.lit(table.suite))
