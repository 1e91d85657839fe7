"""Checked trials from tables of text."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath

import numpy as np
import polars as pl

from thinkclock.core.budgets import Budget, Ending, overshoots
from thinkclock.core.episodes import CAUSE_PHRASES
from thinkclock.core.errors import InputError, listed, quoted
from thinkclock.core.notices import Note, Notice
from thinkclock.core.reply import Identity
from thinkclock.core.time import parse_clock
from thinkclock.core.trials import (
    BLOCK_ROWS,
    CODED_COLUMNS,
    COLUMNS,
    IDENTITY,
    MISSING_COUNT,
    PROBE_COLUMNS,
    TOO_LONG_FOR_NO_TOKENS_S,
    Trials,
)
from thinkclock.formats.cells import CELL, ROW, Table, place_of
from thinkclock.formats.deadlines import deadline_column
from thinkclock.formats.tables import Columns

_REQUIRED = ("task", "correct")
_ROUNDING_S = 0.5
"""The tolerance when comparing two times, since a table may round one to whole seconds."""

_WROTE_TOKENS = pl.col("output_tokens") > 0
_THOUGHT_AND_ANSWERED = (
    ~pl.col("budget").is_in(["0", "none"])
    & pl.col("answered").fill_null(True)
    & pl.col("error").is_null()
    & pl.col("played_clock").is_null()
)
_IMPOSSIBLE = {
    '"thinking_tokens" is over "output_tokens", which should include it': (
        pl.col("thinking_tokens") > pl.col("output_tokens")
    ),
    '"first_token_seconds" is over "seconds"': (
        pl.col("first_token_seconds") > pl.col("seconds") + _ROUNDING_S
    ),
    '"seconds" is 0, though tokens were written': (pl.col("seconds") == 0) & _WROTE_TOKENS,
    '"cost" is 0, though tokens were written': (pl.col("cost") == 0) & _WROTE_TOKENS,
    # The slowest of these have a warning of their own.
    '"output_tokens" is 0 for an answer under a budget that allows thinking': (
        (pl.col("output_tokens") == 0) & _THOUGHT_AND_ANSWERED & ~MISSING_COUNT.fill_null(False)
    ),
}

_NO_ERROR_WORDS = (
    *("false", "0", "00", "no", "noerror", "noerrors", "ok", "success"),
    *("none", "null", "nil", "undefined", "na", "nan", "nat", "n"),
)
"""What people and programs write for "no error", in lower case and without punctuation.

So these stand for N/A, #N/A, <NA>, (none), 0.0 and a database's \\N too.
"""
_NO_ERROR_MARKS = r"""^[\s\p{Pd}._/\[\]{}()"']*$"""
"""A dash, a dot, or empty brackets or quotes. Other signs, such as ! or a cross, mark an error."""

_SAME_TRIAL = [name for name in IDENTITY if name != "model"]
_LEAST_SHARE_REPEATED = 0.5
"""Files are different models if over this share of trials overlap. Less is a duplicate error."""
_LONGEST_WHOLE_NAME = 20
"""If a file's name is longer than this, the words that all the names begin with are dropped."""


def trial_columns(renames: Mapping[str, str]) -> Columns:
    """The columns of a table of trials. `renames` maps any of our names to the table's own."""
    optional = tuple(name for name in COLUMNS if name not in _REQUIRED)
    remedy = "supply one row for each trial, or map your name with `columns` {}=THEIRS"
    only_for_probes = set(PROBE_COLUMNS) - set(COLUMNS)
    renames = {ours: theirs for ours, theirs in renames.items() if ours not in only_for_probes}
    columns = Columns(_REQUIRED, optional, renames, remedy, pack=True)
    columns.check_renames("trials")
    return columns


def to_trials(tables: Sequence[Table]) -> Trials:
    """The trials of one or more tables, checked and joined into one sweep."""
    frames = []
    for table in tables:
        frames.append(_typed(table))
        table.cells = table.cells.select(ROW)  # their text takes several times the memory
        table.packed.clear()
    frames, notes = _with_models_named(frames, [table.name for table in tables])
    frames, repeats = _with_repeats_named(frames, tables)
    notes += [f"{listed(runs)} are runs of one model, shown side by side." for runs in repeats]
    upgrades = [upgrade for runs in repeats for upgrade in _upgrades(runs)]
    frame = pl.concat(frames)
    _refuse_duplicates(frame)
    _refuse_missing_budgets(frame)

    warnings = [*upgrades, *_pooling_warnings(frames)]
    dropped = []
    episodes = []
    for table in tables:
        notes.extend(table.notes)
        warnings.extend(table.warnings)
        dropped.extend(table.dropped)
        episodes.extend(table.episodes)
    return Trials(
        frame=frame.select(COLUMNS.names()),
        notes=tuple(dict.fromkeys(notes)),
        warnings=(*warnings, *_count_warnings(frame), *_failed_budget_warnings(frame)),
        settings_by_run={table.name: table.settings for table in tables if table.settings},
        dropped=frozenset(dropped),
        replaced=frozenset(upgrade.figures["earlier"] for upgrade in upgrades),
        episodes=tuple(episodes),
        batching=_batching(tables),
        by_agreement=any(table.by_agreement for table in tables),
        suspect_runs=tuple(table.name for table in tables if table.is_suspect),
    )


def budget_column(table: Table) -> pl.Series:
    """A table's budgets, each in its one spelling: 256.0 as 256, and High as high."""
    return table.parsed("budget", lambda text, where: str(Budget.parse(text, where)))


def _batching(tables: Sequence[Table]) -> pl.DataFrame | None:
    """Each trial's run, concurrency and waiting time; None if no source is a run of trials."""
    if not any(table.batching for table in tables):
        return None
    schema = pl.Schema(
        {
            "run": pl.String,
            "concurrency": pl.Int64,
            "waiting_s": pl.Float64,
            "short_of_cpu": pl.Boolean,
        }
    )
    frames = []
    for table in tables:
        if table.batching:
            rows = [(table.name, *each) for each in table.batching]
            frames.append(pl.DataFrame(rows, schema, orient="row"))
        else:
            frames.append(pl.DataFrame(schema=schema).clear(table.cells.height))
    return pl.concat(frames)


def _typed(table: Table) -> pl.DataFrame:
    """A table's cells as checked values, in all of COLUMNS, with the place of each row."""
    errors = _errors(table)
    correct = table.flags("correct")
    remedy = 'use true or false, or say in "error" why the trial has no result'
    table.refuse("correct", correct.is_null() & errors.is_null(), remedy)
    for column in ("scenario", "model", "attempt"):
        table.required_if_used(column)
    table.required("task")

    values = {
        "model": table.labels("model"),
        "scenario": table.labels("scenario"),
        "task": table.each("task", CELL.str.normalize("NFC").cast(pl.Categorical)),
        "budget": budget_column(table),
        "attempt": table.attempts(),
        "correct": correct,
        "answered": table.flags("answered"),
        "error": errors,
        "thinking_tokens": table.numbers("thinking_tokens", whole=True),
        "output_tokens": table.numbers("output_tokens", whole=True),
        "seconds": table.numbers("seconds"),
        "first_token_seconds": table.numbers("first_token_seconds"),
        "deadline": deadline_column(table),
        "played_clock": table.parsed("played_clock", lambda text, _: parse_clock(text).name),
        "ending": _endings(table),
        "first_answer_seconds": _numbers_or_warning(table, "first_answer_seconds"),
        "prompt_tokens": _numbers_or_warning(table, "prompt_tokens", whole=True),
        "cached_tokens": _numbers_or_warning(table, "cached_tokens", whole=True),
        "cost": _costs(table),
        "episode_score": table.numbers("episode_score", signed=True),
        "loss_cause": table.parsed("loss_cause", _checked_cause),
    }
    return table.with_places(pl.DataFrame(values).cast(CODED_COLUMNS))


def _numbers_or_warning(table: Table, column: str, *, whole: bool = False) -> pl.Series:
    """An optional column of numbers. If any cell is unreadable, it is all null, with a warning."""
    try:
        return table.numbers(column, whole=whole)
    except InputError as error:
        table.warnings.append(Notice("column_unreadable", column=column, error=str(error)))
        return pl.Series(dtype=pl.Float64).clear(table.cells.height)


def _checked_cause(text: str, where: str) -> str:
    """A `loss_cause` cell in lower case, checked to be a known cause."""
    if text.lower() not in CAUSE_PHRASES:
        raise InputError(f"{where} is {quoted(text)}; use {listed(CAUSE_PHRASES)}.")
    return text.lower()


def _costs(table: Table) -> pl.Series:
    """The cost column in dollars, without the "$" that a spreadsheet may save."""
    if "cost" not in table:
        return table.numbers("cost")
    unsigned = table.each("cost", CELL.str.strip_chars("$ \u00a0"))
    return _numbers_or_warning(
        replace(table, cells=table.cells.with_columns(cost=unsigned)), "cost"
    )


def _endings(table: Table) -> pl.Series:
    """The "ending" column. If no cell is brief or full, it is ignored with a warning."""
    is_ending = table.each("ending", CELL.str.to_lowercase().is_in([each.value for each in Ending]))
    if is_ending.any():
        return table.parsed("ending", lambda cell, where: Ending.parse(cell, where).value)
    if is_ending.is_not_null().any():
        table.warnings.append(Notice("ending_column_unused", file=table.name))
    return pl.Series(dtype=pl.Categorical).clear(table.cells.height)


def _errors(table: Table) -> pl.Series:
    """The column of errors, with null wherever a cell only says that there was none."""
    words = CELL.str.to_lowercase().str.replace_all(r"[\W_]", "")
    says_none = words.is_in(_NO_ERROR_WORDS) | CELL.str.contains(_NO_ERROR_MARKS)
    return table.each("error", pl.when(~says_none).then(CELL).cast(pl.Categorical))


def _refuse_duplicates(frame: pl.DataFrame) -> None:
    """Refuse a trial that is listed twice. Without attempt numbers, a repeat is an attempt."""
    if frame["attempt"].is_null().all():
        return
    # Comparing whole identities takes much memory, so only rows that share a hash get that far.
    identities = frame.select(IDENTITY)
    hashes = np.empty(frame.height, np.uint64)
    for start in range(0, frame.height, BLOCK_ROWS):
        hashes[start : start + BLOCK_ROWS] = identities.slice(start, BLOCK_ROWS).hash_rows()
    hashes.sort()
    shared = pl.Series(hashes[1:][hashes[1:] == hashes[:-1]])
    if shared.is_empty():
        return
    may_repeat = identities.hash_rows().is_in(shared.implode())
    numbered = frame.filter(may_repeat & frame["attempt"].is_not_null())
    repeats = numbered.filter(~pl.struct(IDENTITY).is_first_distinct())
    if repeats.is_empty():
        return
    repeat = repeats.row(0, named=True)
    alike = numbered.filter(pl.col(name).eq_missing(repeat[name]) for name in IDENTITY)
    original = alike.row(0, named=True)
    identity = ", ".join(
        f"{name} {quoted(repeat[name])}" for name in IDENTITY if repeat[name] is not None
    )
    remedy = 'remove one, number the attempts, or tell them apart in a column "model"'
    if repeat["budget"] is None:
        remedy = "remove one, number the attempts, or label each file as FILE=BUDGET"
    raise InputError(
        f"{place_of(repeat)} is a duplicate of {place_of(original)}: {identity}; {remedy}."
    )


def _refuse_missing_budgets(frame: pl.DataFrame) -> None:
    """Either every trial names its budget, or none does."""
    if 0 < frame["budget"].null_count() < frame.height:
        row = frame.filter(pl.col("budget").is_null()).row(0, named=True)
        raise InputError(
            f'{place_of(row)}: "budget" is empty, though other trials have one; fill it in, '
            "or label the file as FILE=BUDGET."
        )


def _failed_budget_warnings(frame: pl.DataFrame) -> list[Notice]:
    """A warning if some budgets have nothing but errors, whose score of 0 says nothing of them."""
    if frame["error"].is_null().all():
        return []
    by_budget = frame.group_by("budget", maintain_order=True)
    failed = by_budget.agg(pl.col("error").is_not_null().all()).filter("error")["budget"]
    if failed.drop_nulls().is_empty():
        return []
    return [Notice("all_errors", budgets=failed)]


def _count_warnings(frame: pl.DataFrame) -> Iterator[Notice]:
    """Warnings of counts and times that look wrong. They are kept as they were recorded."""

    def count(holds: pl.Expr) -> int:
        return int(frame.lazy().select(holds.sum()).collect(engine="streaming").item())

    cap = pl.col("budget").cast(pl.String).cast(pl.Float64, strict=False)
    is_one_reply = pl.col("played_clock").is_null()  # an episode's tokens are those of many replies
    if trials := count(is_one_reply & overshoots(pl.col("thinking_tokens"), cap)):
        yield Notice("overshoot", trials=trials)

    if trials := count(pl.col("first_answer_seconds") > pl.col("seconds") + _ROUNDING_S):
        yield Notice("first_answer_after_end", trials=trials)

    for figure, is_impossible in _IMPOSSIBLE.items():
        if trials := count(is_impossible):
            yield Notice("impossible_figure", trials=trials, figure=figure)

    if trials := count(MISSING_COUNT & pl.col("error").is_null()):
        yield Notice("zero_tokens", trials=trials, seconds=TOO_LONG_FOR_NO_TOKENS_S)


def _with_models_named(
    frames: Sequence[pl.DataFrame], files: Sequence[str]
) -> tuple[list[pl.DataFrame], list[Note]]:
    """Name a model after each file, if files without one hold the same trials.

    Files that hold other tasks, budgets or attempts are parts of one sweep, and stay so.

    Args:
        frames: The trials of each file.
        files: The name of each.

    Returns:
        The frames, and a note or none on what was done.
    """
    nameless = [index for index, frame in enumerate(frames) if frame["model"].is_null().all()]
    if len(nameless) < 2 or not _repeat_each_other([frames[index] for index in nameless]):
        return list(frames), []
    paths = [files[index] for index in nameless]
    names = _names_of(paths)
    if len(set(names)) < len(names):
        return list(frames), []

    named = list(frames)
    for index, name in zip(nameless, names, strict=True):
        named[index] = frames[index].with_columns(model=pl.lit(name, pl.Categorical))
    return named, [f"Each file is taken as a model, and named after it: {listed(names)}."]


def _with_repeats_named(
    frames: Sequence[pl.DataFrame], tables: Sequence[Table]
) -> tuple[list[pl.DataFrame], list[dict[str, Table]]]:
    """Set runs that measured one model again side by side, as in "vllm:m (old)" and "(new)".

    Returns:
        The frames; and for each such model, its runs by those new names.
    """
    runs_by_model = defaultdict(list)
    for index, (frame, table) in enumerate(zip(frames, tables, strict=True)):
        if table.settings and not frame.is_empty():
            runs_by_model[frame["model"][0]].append(index)
    named = list(frames)
    repeats = []
    for model, runs in runs_by_model.items():
        folders = [PurePath(os.path.abspath(tables[index].name)) for index in runs]
        names = [folder.name for folder in folders]
        if len(set(names)) < len(names):
            names = [f"{folder.parent.name}/{folder.name}" for folder in folders]
        is_distinct = len(set(names)) == len(names) > 1
        if is_distinct and _repeat_each_other([frames[index] for index in runs]):
            labels = {index: f"{model} ({name})" for index, name in zip(runs, names, strict=True)}
            for index, label in labels.items():
                named[index] = frames[index].with_columns(model=pl.lit(label, pl.Categorical))
            repeats.append({label: tables[index] for index, label in labels.items()})
    return named, repeats


def _upgrades(runs: Mapping[str, Table]) -> Iterator[Notice]:
    """A warning for each run whose server had another model than the latest run's."""
    identities = {
        name: Identity().updated(
            run.settings.get("upstream_model"), run.settings.get("fingerprint")
        )
        for name, run in runs.items()
    }
    latest = max(runs, key=lambda name: runs[name].measured_at)
    for name, identity in identities.items():
        if identity.differs_from(identities[latest], is_hosted=False):
            was, now = str(identity), str(identities[latest])
            yield Notice("model_replaced", earlier=name, was=was, latest=latest, now=now)


def _pooling_warnings(frames: Sequence[pl.DataFrame]) -> list[Notice]:
    """A warning if files with no model and no attempt numbers try the same tasks and budgets."""
    vague = [
        frame.select(_SAME_TRIAL).unique()
        for frame in frames
        if len(frames) > 1 and frame["model"].is_null().all() and frame["attempt"].is_null().all()
    ]
    if len(vague) < 2 or not pl.concat(vague).is_duplicated().any():
        return []
    return [Notice("files_pooled")]


def _repeat_each_other(frames: Sequence[pl.DataFrame]) -> bool:
    """Whether, at some budget, most numbered attempts of a file are in another file too."""
    # Files that name no budget are more likely to differ in that, and are to be labelled with it.
    numbered = [
        frame.select(_SAME_TRIAL).drop_nulls(["attempt", "budget"]).with_columns(file=index)
        for index, frame in enumerate(frames)
    ]
    is_in_another = pl.col("file").n_unique().over(_SAME_TRIAL) > 1
    shares = (
        pl.concat(numbered)
        .with_columns(repeated=is_in_another)
        .group_by("file", "budget")
        .agg(pl.col("repeated").mean())
    )
    return bool((shares["repeated"] > _LEAST_SHARE_REPEATED).any())


def _names_of(files: Sequence[str]) -> list[str]:
    """A short name for each file, from what tells it from the others.

    >>> _names_of(["results/effort_nonobench_gpt-5.2.csv", "results/effort_nonobench_o3.csv"])
    ['gpt-5.2', 'o3']
    >>> _names_of(["runs/qwen/trials.csv", "runs/llama/trials.csv"])
    ['qwen', 'llama']
    """
    paths = [PurePath(os.path.abspath(file)) for file in files]
    paths = [path.with_name(path.name.removesuffix(".gz")) for path in paths]
    names = [path.stem for path in paths]
    if len(set(names)) == 1:
        return [path.parent.name for path in paths]
    if len(set(names)) < len(names):
        return [f"{path.parent.name}/{path.stem}" for path in paths]
    if max(map(len, names)) <= _LONGEST_WHOLE_NAME:
        return names
    words = [name.split("_") for name in names]
    while all(len(each) > 1 and each[0] == words[0][0] for each in words):
        words = [each[1:] for each in words]
    return ["_".join(each) for each in words]
