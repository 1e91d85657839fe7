"""What every command returns: a table, JSON, and a view for the terminal and the notebook."""

import os
from abc import ABC, abstractmethod
from base64 import b64encode
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import polars as pl

from thinkclock.api.arguments import FilePath, output_path
from thinkclock.core.notices import Notice
from thinkclock.formats.files import write_file
from thinkclock.formats.tables.sheets import csv_text
from thinkclock.report import charts, page, terminal
from thinkclock.report.notices import sentences
from thinkclock.report.text import Grid

_NESTED_KEYS = ("tied_pairs", "nearest", "turns")
"""Keys of the JSON that hold records, which do not fit in a table's cell."""

_LITERALS = (str, int, float, list, tuple, dict, os.PathLike, type(None))
"""The types that can be written out. Anything else is taken to be a data frame."""


class Result(ABC):
    """What a public function returns.

    It prints as the output of the command of the same name, and shows as HTML in a notebook.

    Attributes:
        table: Its rows, as a Polars data frame.
        warnings: What to know before relying on it.
        notices: The same warnings as data: each has a `code` and its `figures`.
    """

    _warnings: Sequence[Notice] = ()
    _told: Collection[str] = ()
    """What was printed while it was being made, and need not be printed again."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """The whole result as plain dicts, lists and numbers: what `--json` prints."""

    @abstractmethod
    def _parts(self) -> Iterator[str | Grid]:
        """The paragraphs and tables to show, with the answer first. Empty ones are skipped."""

    @property
    def table(self) -> pl.DataFrame:
        """The `rows` of `to_dict`, as a Polars data frame."""
        return _frame(self.to_dict()["rows"])

    @property
    def warnings(self) -> list[str]:
        """What to know before relying on the result, in a sentence or two each."""
        return sentences(self._warnings)

    @property
    def notices(self) -> list[dict[str, Any]]:
        """For each of `warnings`, its `code` and its `figures`, for a program to act on."""
        return [warning.record() for warning in self._warnings]

    def _warning_keys(self) -> dict[str, Any]:
        """The keys that every result's JSON ends with."""
        return {"warnings": self.warnings, "notices": self.notices}

    def save_table(self, path: FilePath) -> None:
        """Write `table` as CSV, without any column that holds lists.

        Args:
            path: The file to write. Its folder is made if it is missing.

        Raises:
            InputError: If the file cannot be written.
        """
        table = self.table
        flat_columns = [name for name, kind in table.schema.items() if not kind.is_nested()]
        write_file(output_path(path), csv_text(table.select(flat_columns)))

    def __repr__(self) -> str:
        return terminal.render([*self._parts(), "\n".join(self.warnings)])

    def _repr_html_(self) -> str:
        """What a notebook shows."""
        return page.fragment([*self._parts(), *self.warnings])


class ChartedResult(Result):
    """A result that compares budgets, with a row for each clock, scenario, model and budget.

    Attributes:
        best: The best budget for each clock and scenario, as a Polars data frame.
        chart: pass^k against budget, as a Vega-Lite specification.
    """

    @property
    @abstractmethod
    def chart(self) -> dict[str, Any]:
        """pass^k against budget, as a Vega-Lite specification."""

    def _picture(self) -> dict[str, Any]:
        """What `save_chart` and a notebook draw."""
        return self.chart

    @abstractmethod
    def _page(self, command: str) -> str:
        """The HTML report, which names `command` as what made it."""

    @abstractmethod
    def _call_text(self) -> str:
        """The Python call that made this result."""

    @property
    def best(self) -> pl.DataFrame:
        """The `best` of `to_dict`, as a Polars data frame: a row for each clock and scenario.

        `budget` is the choice and `pass_k` its score, with `low` and `high` as its 95% interval.
        `ties` lists the budgets that cannot be told from it, and `expected` is the score to
        expect on new tasks. A row whose `scenario` is null is for all tasks together.
        """
        return _frame(self.to_dict()["best"])

    def save_chart(self, path: FilePath) -> None:
        """Draw `chart`, with any frontier below it, and write that as a picture.

        Args:
            path: The file to write. Its ending, .png or .svg, decides the format.

        Raises:
            InputError: If the name has another ending, or the file cannot be written.
        """
        write_file(output_path(path), charts.picture(self._picture(), Path(path).suffix))

    def save_report(self, path: FilePath, command: str = "") -> None:
        """Write one HTML file that works offline, with controls for the deadline and latency.

        The controls do not change the policy, the stop rule or the capacity. A table shows at most
        200 rows. Of episodes, it holds up to 1,000, each with its last 20 turns, and 1 MB of
        pictures in all.

        Args:
            path: The file to write. Its folder is made if it is missing.
            command: What the report names as having made it. By default, the Python call.

        Raises:
            InputError: If the file cannot be written.
        """
        if not command:
            command = self._call_text()
        write_file(output_path(path), self._page(command))

    def _repr_html_(self) -> str:
        """What a notebook shows: the text and tables, and the chart below them."""
        picture = b64encode(charts.picture(self._picture(), ".svg")).decode()
        image = f'<img alt="pass^k against budget" src="data:image/svg+xml;base64,{picture}">'
        return super()._repr_html_() + image


def _frame(records: list[dict[str, Any]]) -> pl.DataFrame:
    """JSON records as a data frame. If any budget is a label, the whole column becomes text."""
    budgets_are_text = any(isinstance(record.get("budget"), str) for record in records)
    rows = []
    for record in records:
        row = {key: value for key, value in record.items() if key not in _NESTED_KEYS}
        if budgets_are_text:
            if row["budget"] is not None:
                row["budget"] = str(row["budget"])
            if "ties" in row:
                row["ties"] = [str(tie) for tie in row["ties"]]
        rows.append(row)
    return pl.DataFrame(rows, infer_schema_length=None)


def call_text(function: str, arguments: Mapping[str, object]) -> str:
    """The call as Python, without the arguments that are unset, off or empty.

    >>> call_text("plan", {"trials": "runs.csv", "deadline": "5s", "steps": None})
    "thinkclock.plan(trials='runs.csv', deadline='5s')"
    """
    given = []
    for name, value in arguments.items():
        # The type comes first, because asking whether a data frame is empty raises an error.
        is_unset = isinstance(value, _LITERALS) and not value
        if not is_unset:
            given.append(f"{name}={_value_text(value)}")
    return f"thinkclock.{function}({', '.join(given)})"


def _value_text(value: object) -> str:
    """An argument as Python, with a path as its text and a data frame as a placeholder."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_value_text, value))}]"
    if isinstance(value, dict):
        items = (f"{key!r}: {_value_text(item)}" for key, item in value.items())
        return f"{{{', '.join(items)}}}"
    if isinstance(value, os.PathLike):
        return repr(os.fspath(value))
    if isinstance(value, _LITERALS):
        return repr(value)
    if callable(value):
        return getattr(value, "__name__", type(value).__name__)
    return "<data frame>"
