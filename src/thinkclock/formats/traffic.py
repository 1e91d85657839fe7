"""Request logs of any length, as sums: by day and scenario, and by cluster for the intervals.

A log is read in blocks, and only sums are kept, with 30 bytes a request to join feedback to.
"""

import codecs
import gzip
import zlib
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np
import polars as pl

from thinkclock.core.errors import InputError
from thinkclock.core.notices import Notice
from thinkclock.core.records import (
    ABANDONED,
    FEEDBACK_FORMAT,
    FORMAT,
    GAVE_UP_S,
    INVALID,
    VERSION,
    Arm,
    LoggedFeedback,
    LoggedRequest,
)
from thinkclock.formats.request_log import decode_line

Item = TypeVar("Item")

CLUSTERS = 1024
"""Sessions are hashed into this many clusters. Requests of one session are not independent, but
those of different clusters are, and so few take little memory however many sessions there are."""
CELL = ("day", "model", "scenario", "policy", "arm", "share")
CLUSTER = ("model", "share", "arm", "cluster")
OTHER_SCENARIOS = "(others)"

_MOST_SCENARIOS = 200
"""Callers name the scenarios, so any past this many are put together."""
_BLOCK_BYTES = 16 * 1024**2
_LONGEST_LINE = 64 * 1024**2
_MOST_NAMED = 20
"""How many torn lines, and how many unknown ids, are named."""
_MARK_OF_BODY = b'"messages":'
_GZIP_MAGIC = b"\x1f\x8b"

_CACHE_WRITES = ("cache_write_tokens", "long_cache_write_tokens")
_SCHEMA = pl.Schema(
    {
        **dict.fromkeys(["format", "id", "reply_id", "time", "session", "outcome"], pl.String()),
        **dict.fromkeys(["model", "scenario", "form", "policy", "arm", "stopped_by"], pl.String()),
        **dict.fromkeys(["upstream_model", "fingerprint"], pl.String()),
        **dict.fromkeys(["version", "prompt_tokens", "cached_tokens", "output_tokens"], pl.Int64()),
        **dict.fromkeys(_CACHE_WRITES, pl.Int64()),
        **dict.fromkeys(["share", "deadline_s", "seconds", "score"], pl.Float64()),
        **dict.fromkeys(["usage_estimated", "correct"], pl.Boolean()),
        "rehearsed": pl.Struct(
            dict.fromkeys(["prompt_tokens", "cached_tokens", "output_tokens"], pl.Int64())
        ),
        "shadow": pl.Struct(
            {
                **dict.fromkeys(["would_cut", "would_rescue"], pl.Boolean()),
                **dict.fromkeys(["output_tokens_saved", "extra_prompt_tokens"], pl.Int64()),
            }
        ),
        "tuning": pl.Struct(
            {
                **dict.fromkeys(["threshold", "changed", "changed_bound"], pl.Float64()),
                "audits": pl.Int64(),
            }
        ),
    }
)
_TIME = pl.col("time").str.to_datetime("%Y-%m-%dT%H:%M:%S%.f%:z", time_unit="us", strict=False)


def _with_rehearsals(kind: str) -> pl.Expr:
    return pl.col(kind).fill_null(0) + pl.col("rehearsed").struct[kind].fill_null(0)


_IS_ON_TIME = pl.col("outcome") == "on_time"
_LEFT_EARLY = (pl.col("outcome") == ABANDONED) & (
    pl.col("seconds") < pl.col("deadline_s") - GAVE_UP_S
).fill_null(True)
_HAS_OUTPUT = pl.col("output_tokens").is_not_null()
_HAS_BOTH = _HAS_OUTPUT & pl.col("prompt_tokens").is_not_null()
_COUNTS = {
    "requests": pl.lit(1),
    "timed": ~_LEFT_EARLY,
    "with_deadline": pl.col("deadline_s").is_not_null(),
    "on_time": _IS_ON_TIME,
    "rescued": _IS_ON_TIME & (pl.col("stopped_by") == "deadline"),
    "errors": pl.col("outcome") == "error",
    "ran": ~pl.col("outcome").is_in(["error", "refused"]),
    "estimated": pl.col("usage_estimated"),
    "with_output": _HAS_OUTPUT,
    "output_tokens": _with_rehearsals("output_tokens"),
    "with_prompt": _HAS_BOTH,
    "prompt_tokens": _with_rehearsals("prompt_tokens") * _HAS_BOTH,
    "cached_tokens": _with_rehearsals("cached_tokens") * _HAS_BOTH,
    **{name: pl.col(name) * _HAS_BOTH for name in _CACHE_WRITES},
    "priced_output_tokens": _with_rehearsals("output_tokens") * _HAS_BOTH,
    "missed_with_forecast": pl.col("shadow").is_not_null() & ~_IS_ON_TIME & ~_LEFT_EARLY,
    **{name: pl.col("shadow").struct[name] for name in ("would_cut", "would_rescue")},
    "would_save_tokens": pl.col("shadow").struct["output_tokens_saved"],
    "would_read_tokens": pl.col("shadow").struct["extra_prompt_tokens"],
}
"""What is summed. `timed` leaves out requests whose callers left before their deadlines, and the
two counts that start with `with_` are of the requests whose tokens are known."""
SUMS = (*_COUNTS, "feedback", "correct")


@dataclass(frozen=True)
class Traffic:
    """What some logs hold.

    Attributes:
        cells: The SUMS for each value of CELL.
        clusters: The SUMS for each value of CLUSTER.
        tuning: The latest status of self-tuning, for each model, scenario and form.
        invalid: How many requests were refused as badly made, and are left out.
        torn_lines: How many lines could not be read.
        unknown_feedback: How many lines of feedback are for no request in these logs.
        warnings: What is amiss with the logs.
    """

    cells: pl.DataFrame
    clusters: pl.DataFrame
    tuning: pl.DataFrame
    invalid: int
    torn_lines: int
    unknown_feedback: int
    warnings: list[Notice]


@dataclass
class TrafficReader:
    """Reads logs one after another. `traffic` then joins their feedback to their requests.

    Attributes:
        answers: The right answer that feedback has given with no verdict, by its id and time.
    """

    answers: dict[tuple[str, str], str] = field(default_factory=dict)
    _cells: pl.DataFrame | None = None
    _clusters: pl.DataFrame | None = None
    _tuning: pl.DataFrame | None = None
    _builds: dict[tuple[str, str], set[str]] = field(default_factory=dict)
    """The values of `upstream_model` and of `fingerprint`, by model and by that key."""
    _scenarios: set[str] = field(default_factory=set)
    _keys: list[pl.DataFrame] = field(default_factory=list)
    """For each block: its requests' hashed ids, with their times, clusters and numbered cells."""
    _numbered_cells: list[pl.DataFrame] = field(default_factory=list)
    _feedback: list[pl.DataFrame] = field(default_factory=list)
    _invalid: int = 0
    _torn_lines: int = 0
    _warnings: list[Notice] = field(default_factory=list)

    def read(self, path: Path) -> None:
        """Take in one log, which may be gzipped."""
        torn_lines: list[int] = []
        torn = lines = 0
        for block, frame, unreadable in _one_ahead(_parsed_blocks(path)):
            torn += len(unreadable)
            torn_lines = [*torn_lines, *unreadable][:_MOST_NAMED]
            lines += frame.height
            self._add_feedback(frame.filter(format=FEEDBACK_FORMAT), block)
            self._add_requests(frame.filter(format=FORMAT))
            if torn > 1 and not lines:
                raise InputError(
                    f"{path} is no request log; name a file that serve wrote, as `log`."
                )
        self._torn_lines += torn
        if torn:
            self._warnings.append(
                Notice("broken_log_lines", file=path, count=torn, lines=torn_lines)
            )

    def traffic(self, verdicts: dict[tuple[str, str], bool]) -> Traffic:
        """All that has been read.

        Args:
            verdicts: For those of `answers` that could be graded, whether the reply gave it.
        """
        if self._cells is None or self._clusters is None or self._tuning is None:
            raise InputError("These logs hold no valid request; serve some first.")
        warnings = list(self._warnings)
        judged, unknown_ids = self._judged_requests(verdicts)
        if len(unknown_ids):
            ids = unknown_ids.unique(maintain_order=True).head(_MOST_NAMED)
            warnings.append(Notice("feedback_for_unknown_ids", count=len(unknown_ids), ids=ids))
        if ungraded := judged["value"].null_count():
            warnings.append(Notice("feedback_ungraded", count=ungraded))
        if repeated := self._repeated_requests():
            warnings.append(Notice("requests_repeated", count=repeated))
        for (model, key), values in sorted(self._builds.items()):
            if len(values) > 1:
                warnings.append(
                    Notice("several_upstreams", model=model, key=key, values=sorted(values))
                )

        def with_feedback(sums: pl.DataFrame, keys: Sequence[str]) -> pl.DataFrame:
            value = pl.col("value")
            scores = judged.group_by(keys).agg(feedback=value.count(), correct=value.sum())
            joined = sums.join(scores, on=keys, how="left", nulls_equal=True)
            return joined.with_columns(pl.col("feedback", "correct").fill_null(0)).sort(keys)

        return Traffic(
            cells=with_feedback(self._cells, CELL),
            clusters=with_feedback(self._clusters, CLUSTER),
            tuning=self._tuning.sort("model", "scenario", "form"),
            invalid=self._invalid,
            torn_lines=self._torn_lines,
            unknown_feedback=len(unknown_ids),
            warnings=warnings,
        )

    def _repeated_requests(self) -> int:
        """How many lines have the ids and the time of another, as a log and its copy do."""
        line_hash = pl.col("id") ^ pl.col("reply_id").hash(1) ^ pl.col("time").hash(2)
        # Filled and sorted in place, where a set would take several times the memory.
        hashes = np.empty(sum(keys.height for keys in self._keys), np.uint64)
        for keys, first in zip(self._keys, self._first_requests(), strict=True):
            hashes[first : first + keys.height] = keys.select(line_hash).to_series()
        hashes.sort()
        return int(np.count_nonzero(hashes[1:] == hashes[:-1]))

    def _first_requests(self) -> list[int]:
        """The number of each block's first request, among all that have been read."""
        return [0, *accumulate(keys.height for keys in self._keys[:-1])]

    def _add_feedback(self, lines: pl.DataFrame, block: bytes) -> None:
        value = pl.coalesce(pl.col("correct").cast(pl.Float64), "score")
        feedback = lines.select("id", written_at="time", time=_TIME, value=value)
        self._feedback.append(_detached(feedback))
        if feedback["value"].null_count():
            for line in block.splitlines():
                parsed = _line_or_none(line) if FEEDBACK_FORMAT.encode() in line else None
                if isinstance(parsed, LoggedFeedback) and parsed.answer is not None:
                    self.answers[parsed.id, parsed.time] = parsed.answer

    def _add_requests(self, lines: pl.DataFrame) -> None:
        # One with no model never got as far as an arm: its caller left amid its body.
        valid = lines.filter(pl.col("outcome") != INVALID, pl.col("model").is_not_null())
        self._invalid += lines.height - valid.height
        if valid.is_empty():
            return
        # A request with no session is independent of the others, and may go in any cluster.
        own_hash = pl.col("id").hash() ^ pl.col("time").hash(1)
        has_session = pl.col("session").is_not_null()
        unit = pl.when(has_session).then(pl.col("session").hash()).otherwise(own_hash)
        requests = valid.with_columns(
            day=pl.col("time").str.head(len("2026-01-01")),
            scenario=self._few_scenarios(valid["scenario"]),
            arm=pl.col("arm").fill_null(Arm.GOVERNED.value),
            share=pl.col("share").fill_null(1.0),
            cluster=(unit % CLUSTERS).cast(pl.UInt16),
        )
        numbered = sum(cells.height for cells in self._numbered_cells)
        requests = requests.with_columns(cell=pl.struct(CELL).hash().rank("dense") + numbered)
        counts = (
            requests.lazy()
            .select(
                *CELL,
                "cell",
                "cluster",
                **{name: count.cast(pl.Int64).fill_null(0) for name, count in _COUNTS.items()},
            )
            .collect(engine="in-memory")
        )
        sums = pl.col(*_COUNTS).sum()
        cells = counts.group_by("cell").agg(pl.col(CELL).first(), sums)
        self._cells = _summed(self._cells, cells.drop("cell"), CELL)
        self._clusters = _summed(self._clusters, counts.group_by(CLUSTER).agg(sums), CLUSTER)

        keys = requests.select(pl.col("id", "reply_id").hash(), "cell", "cluster", time=_TIME)
        self._keys.append(keys)
        self._numbered_cells.append(_detached(cells.select("cell", *CELL)))
        self._note_latest(requests)

    def _few_scenarios(self, scenarios: pl.Series) -> pl.Expr:
        for name in scenarios.drop_nulls().unique(maintain_order=True):
            if len(self._scenarios) >= _MOST_SCENARIOS:
                break
            self._scenarios.add(name)
        is_other = ~pl.col("scenario").is_in(list(self._scenarios))
        return pl.when(is_other).then(pl.lit(OTHER_SCENARIOS)).otherwise("scenario")

    def _note_latest(self, requests: pl.DataFrame) -> None:
        """Keep each segment's latest status of self-tuning, and each build of a model."""
        segment = ["model", "scenario", "form"]
        tuned = requests.select(*segment, "time", "tuning").drop_nulls("tuning").unnest("tuning")
        if self._tuning is not None:
            tuned = pl.concat([self._tuning, tuned])
        self._tuning = tuned.filter(pl.col("time") == pl.col("time").max().over(segment))
        self._tuning = self._tuning.unique(segment, keep="last")

        builds = requests.group_by("model", "upstream_model", "fingerprint").len()
        for key in ("upstream_model", "fingerprint"):
            for model, value in builds.select("model", key).drop_nulls().iter_rows():
                values = self._builds.setdefault((model, key), set())
                if len(values) < _MOST_NAMED:
                    values.add(value)

    def _judged_requests(
        self, verdicts: dict[tuple[str, str], bool]
    ) -> tuple[pl.DataFrame, pl.Series]:
        """Each request that has feedback, with the latest `value`; and the ids that match none."""
        graded = pl.DataFrame(
            [(*key, float(is_right)) for key, is_right in verdicts.items()],
            schema={"id": pl.String, "written_at": pl.String, "graded": pl.Float64},
            orient="row",
        )
        feedback = (
            pl.concat(self._feedback)
            .join(graded, on=["id", "written_at"], how="left", maintain_order="left")
            .select("id", "time", key=pl.col("id").hash(), value=pl.coalesce("value", "graded"))
            .sort("time", maintain_order=True)
        )
        candidates = self._requests_named_by(feedback["key"].unique())
        # Callers choose their ids, and may repeat one. Feedback is then for the latest request
        # before it; or, since replicas' clocks differ, the first after it.
        before, after = (
            feedback.join_asof(
                candidates.select("key", "time", "request"),
                on="time",
                by="key",
                strategy=strategy,
                check_sortedness=False,
            )["request"]
            for strategy in ("backward", "forward")
        )
        feedback = feedback.with_columns(request=before.fill_null(after))
        # An answer that could not be graded says nothing, and so replaces no verdict.
        known = feedback.drop_nulls("request").sort(
            pl.col("value").is_not_null(), maintain_order=True
        )
        latest = known.unique("request", keep="last")
        judged = latest.select("request", "value").join(candidates.unique("request"), on="request")
        return judged, feedback.filter(pl.col("request").is_null())["id"]

    def _requests_named_by(self, hashes: pl.Series) -> pl.DataFrame:
        """A row for each id of a request that is among some hashes, in the order of time."""
        wanted = np.sort(hashes.to_numpy())
        found = []
        # Block by block, so that no column of all the requests is ever copied.
        for keys, first in zip(self._keys, self._first_requests(), strict=True):
            numbered = keys.with_row_index("request", first)
            for name in ("id", "reply_id"):
                ids = keys[name].to_numpy()
                is_wanted = wanted.searchsorted(ids) != wanted.searchsorted(ids, "right")
                named = numbered.filter(is_wanted)
                found.append(named.select("request", "time", "cluster", "cell", key=name))
        cells = pl.concat(self._numbered_cells)
        return pl.concat(found).join(cells, on="cell").drop("cell").sort("time")


def requests_with_ids(paths: Sequence[Path], ids: Collection[str]) -> Iterator[LoggedRequest]:
    """The requests with bodies that have one of some ids. It reads the logs again."""
    for path in paths:
        for block in blocks_of(path):
            if _MARK_OF_BODY not in block:
                continue
            with_bodies = (line for line in block.splitlines() if _MARK_OF_BODY in line)
            for line in map(_line_or_none, with_bodies):
                if isinstance(line, LoggedRequest) and (line.id in ids or line.reply_id in ids):
                    yield line


def blocks_of(path: Path) -> Iterator[bytes]:
    """A file as blocks of whole lines."""
    if not path.is_file():
        raise InputError(f"{path}: no such file; name a request log, or several.")
    try:
        with path.open("rb") as plain:
            file = gzip.GzipFile(fileobj=plain) if plain.peek(2)[:2] == _GZIP_MAGIC else plain
            while block := file.read(_BLOCK_BYTES):
                yield (block + file.readline(_LONGEST_LINE)).removeprefix(codecs.BOM_UTF8)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is damaged ({error}); leave it out, or pack it again.") from None


def _one_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """The same items, each made in a thread while the one before it is in use."""
    with ThreadPoolExecutor(1) as thread:
        following = thread.submit(next, items, None)
        while (item := following.result()) is not None:
            following = thread.submit(next, items, None)
            yield item


def _parsed_blocks(path: Path) -> Iterator[tuple[bytes, pl.DataFrame, list[int]]]:
    """Each block of a log, with its lines and the numbers of those that cannot be read."""
    first_line = 1
    for block in blocks_of(path):
        yield block, *_parsed(block, first_line, path)
        # Several times as quick as `bytes.count`.
        first_line += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))


def _parsed(block: bytes, first_line: int, path: Path) -> tuple[pl.DataFrame, list[int]]:
    """A block's lines, and the numbers of those that cannot be read."""
    unreadable = []
    frame = _frame_or_none(block)
    if frame is None:
        # Polars does not say which line is at fault, so each is tried.
        lines = []
        for number, line in enumerate(block.split(b"\n"), start=first_line):
            if (parsed := _line_or_none(line)) is not None:
                lines.append(msgspec.json.encode(parsed))
            elif line.strip():
                unreadable.append(number)
        frame = pl.read_ndjson(b"\n".join(lines), schema=_SCHEMA) if lines else _SCHEMA.to_frame()
    if (frame["version"] > VERSION).any():
        raise InputError(
            f"{path} has lines of a format version past {VERSION}, which this release reads; "
            "upgrade thinkclock."
        )
    return frame, unreadable


def _frame_or_none(block: bytes) -> pl.DataFrame | None:
    """A block's lines, if every one is whole."""
    try:
        frame = pl.read_ndjson(block, schema=_SCHEMA)
    except pl.exceptions.PolarsError:
        return None
    is_request = (pl.col("format") == FORMAT) & pl.col("outcome").is_not_null()
    is_feedback = (pl.col("format") == FEEDBACK_FORMAT) & pl.col("score").fill_null(0).is_between(
        0, 1
    )
    is_whole = (is_request | is_feedback) & pl.all_horizontal(pl.col("id", "time").is_not_null())
    return frame if frame.select(is_whole.fill_null(False).all()).item() else None


def _line_or_none(line: bytes) -> LoggedRequest | LoggedFeedback | None:
    try:
        return decode_line(line)
    except (ValueError, RecursionError):
        return None


def _detached(frame: pl.DataFrame) -> pl.DataFrame:
    """A copy with texts of its own. A few rows would else keep their whole block's in memory."""
    return frame.with_columns(pl.col(pl.String) + "")


def _summed(earlier: pl.DataFrame | None, new: pl.DataFrame, keys: Sequence[str]) -> pl.DataFrame:
    return new if earlier is None else pl.concat([earlier, new]).group_by(keys).sum()
