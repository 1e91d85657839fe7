"""`traffic_report`: what the proxy has done for live traffic, from its logs."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import polars as pl

from thinkclock.api.arguments import FilePath, output_path
from thinkclock.api.results.base import Result, call_text
from thinkclock.core.chat import Json, Request, tool_calls_of
from thinkclock.core.concurrency import run_to_end
from thinkclock.core.errors import InputError, check_kind
from thinkclock.core.notices import Notice
from thinkclock.core.prices import Price, PriceOption, cache_write_premium, prices_of
from thinkclock.core.records import Arm
from thinkclock.core.tasks import FinalAnswer, Task
from thinkclock.formats.files import write_file
from thinkclock.formats.request_log import request_meant
from thinkclock.formats.traffic import SUMS, Traffic, TrafficReader, requests_with_ids
from thinkclock.planning.arms import TOLERANCE, Difference, difference, losing_scenarios
from thinkclock.report import page, traffic
from thinkclock.report.notices import sentences
from thinkclock.report.text import Grid

_FEEDBACK_NEEDED = math.ceil(2 * 0.8 * 0.2 * (1.96 / TOLERANCE) ** 2 / 100) * 100
"""The verdicts in each arm that give an interval of TOLERANCE each way, if 80% are right."""
_NOTABLE_SHARE = 0.01
"""If more than this share of an arm has no counts of tokens, the arms' are not compared."""


def traffic_report(
    logs: FilePath | Sequence[FilePath], *, price: PriceOption = None
) -> "TrafficResult":
    """Report what the proxy did on live traffic: what was on time, what it saved, and quality.

    A write to Claude's cache is priced at 1.25 times the input, or at twice for an hour; `plan`
    leaves that premium out. The advice goes by all the traffic, and by any scenario that loses over
    10 points. A request that is in two logs is counted twice, with a warning. Scenarios past the
    first 200 are put together.

    Args:
        logs: The request logs that `serve` wrote: those of all replicas, rotated or gzipped.
        price: Dollars a million tokens, as IN,OUT or IN,OUT,CACHED. Write MODEL=IN,OUT for each of
            several.

    Returns:
        Each arm's figures, the governed arm against the control with 95% intervals, any forecast
        from shadow, and what to do next.

    Raises:
        InputError: A file is missing or is no request log, or the logs hold no request.

    Example:
        print(thinkclock.traffic_report(["a.jsonl", "b.jsonl.1.gz"], price="0.1,0.4"))
    """
    call = call_text("traffic_report", {"logs": logs, "price": price})
    prices = prices_of(price)
    names = list(logs) if isinstance(logs, list | tuple) else [logs]
    for name in names:
        check_kind("`logs`", name, str | os.PathLike, "a path, or a list of them")
    if not names or None in names:
        raise InputError("No log was given; name at least one file.")
    # A file that is named twice, as by two patterns, is still read once.
    paths = list({Path(str(name)).resolve(): Path(str(name)) for name in names}.values())
    reader = TrafficReader()
    for path in paths:
        reader.read(path)
    read = reader.traffic(run_to_end(_graded(paths, reader.answers)))
    return TrafficResult(read, prices.of_models(read.cells["model"].unique().to_list()), call)


async def _graded(
    paths: Sequence[Path], answers: Mapping[tuple[str, str], str]
) -> dict[tuple[str, str], bool]:
    """Whether each reply gave the right answer that was sent for it, if the log has its body."""
    if not answers:
        return {}
    from thinkclock.tasks.graders.built_in import grade_auto

    ids = {reply_id for reply_id, _ in answers}
    by_id = defaultdict(list)
    for logged in sorted(requests_with_ids(paths, ids), key=lambda each: each.time):
        for name in ids.intersection((logged.id, logged.reply_id)):
            by_id[name].append(logged)
    verdicts = {}
    for key in answers:
        reply_id, time = key
        if reply_id not in by_id:
            continue
        logged = request_meant(by_id[reply_id], time)
        if logged.request is None or logged.reply is None:
            continue
        fields = dict(logged.request)
        task = Task(logged.id, Request.of_fields(fields.pop("messages", []), fields), answers[key])
        reply = FinalAnswer(logged.reply.get("content") or "", tool_calls_of(logged.reply))
        try:
            verdicts[key] = (await grade_auto(reply, task)).correct
        except (TimeoutError, ValueError):
            continue  # it is counted among those that could not be graded
    return verdicts


class TrafficResult(Result):
    """What `traffic_report` returns. Its `table` has each arm by day, scenario and more."""

    def __init__(self, read: Traffic, prices: Mapping[str | None, Price | None], call: str) -> None:
        """Made by `traffic_report`, not by users.

        Args:
            read: What the logs hold.
            prices: Each model's price, if it has one.
            call: The Python call that made it.
        """
        self._read = replace(
            read, cells=_priced(read.cells, prices), clusters=_priced(read.clusters, prices)
        )
        self._call = call
        self._arms = _records(self._read.cells, [])
        self._uncounted = list(_missing_counts(self._read.cells))
        self._losses = list(losing_scenarios(read.cells))
        self._warnings = [*self._losses, *read.warnings, *self._uncounted]

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints: `requests`, `arms`, `comparison`, `saved`, `quality` and more."""
        read = self._read
        clusters = read.clusters
        gaps = {
            "on_time": difference(clusters, "on_time", "timed", is_rate=True),
            "accuracy": difference(clusters, "correct", "feedback", is_rate=True),
            "prompt_tokens": difference(clusters, "prompt_tokens", "with_prompt"),
            "output_tokens": difference(clusters, "output_tokens", "with_output"),
            "dollars": difference(clusters, "dollars", "with_price"),
        }
        for warning in self._uncounted:
            if warning.figures["arm"] != Arm.SHADOW:
                gaps[f"{warning.figures['kind']}_tokens"] = gaps["dollars"] = None
        quality = self._quality(gaps["accuracy"])
        shadow = self._shadow()
        notes = [Notice("arms_compared")] if gaps["on_time"] else []
        return {
            "requests": sum(arm["requests"] for arm in self._arms),
            "arms": self._arms,
            "comparison": {name: gap and asdict(gap) for name, gap in gaps.items()},
            "saved": {
                name: _saving(gaps[name]) for name in ("prompt_tokens", "output_tokens", "dollars")
            },
            "quality": quality,
            "shadow": shadow,
            "next": self._next(gaps, quality, shadow),
            "rows": [
                {"by": key, "value": record.pop(key), **record}
                for key in ("day", "scenario", "model", "policy")
                for record in _records(read.cells, [key])
            ],
            "invalid": read.invalid,
            "torn_lines": read.torn_lines,
            "unknown_feedback": read.unknown_feedback,
            "notes": sentences([*notes, Notice("traffic_counted")]),
            **self._warning_keys(),
        }

    def save_report(self, path: FilePath, command: str = "") -> None:
        """Write one HTML file that works offline.

        Args:
            path: The file to write. Its folder is made if it is missing.
            command: What the report names as having made it. By default, the Python call.

        Raises:
            InputError: If the file cannot be written.
        """
        report = self.to_dict()
        view = page.View(
            traffic.headline(report), traffic.lead(report), self.warnings, traffic.sections(report)
        )
        write_file(output_path(path), page.page(view, command or self._call))

    def _parts(self) -> Iterator[str | Grid]:
        report = self.to_dict()
        yield traffic.headline(report)
        for name, text in traffic.lead(report).items():
            yield text and f"{name}: {text}"
        for section in traffic.sections(report):
            for part in section.parts:
                yield replace(part, title=section.title) if isinstance(part, Grid) else part

    def _quality(self, gap: Difference | None) -> Json:
        """Whether governed answers are worse, or else what it would take to tell."""
        verdict, more_requests = "unknown", None
        if gap is not None and gap.is_clear:
            verdict = "better" if gap.difference > 0 else "worse"
        elif gap is not None and gap.low > -TOLERANCE:
            verdict = "no_loss"
        elif gap is not None:
            compared = sum(arm["requests"] for arm in self._arms if arm["arm"] != Arm.SHADOW)
            # An interval that is narrow enough may still lie across the tolerance.
            needed = compared * max(gap.times_more_needed(), 1.0)
            more_requests = int(float(f"{needed:.2g}"))
        in_force = self._read.tuning.drop_nulls(["threshold", "changed_bound"]).drop("time")
        return {
            "verdict": verdict,
            "more_requests": more_requests,
            "feedback_needed": _FEEDBACK_NEEDED if gap is None else None,
            "audits": in_force.to_dicts(),
        }

    def _shadow(self) -> Json | None:
        """The sums of shadow's forecasts; None if nothing was under shadow."""
        cells = self._read.cells.filter(arm=Arm.SHADOW.value)
        if cells.is_empty():
            return None
        sums = cells.select(*SUMS, "would_save_dollars", "with_price").sum().row(0, named=True)
        return {
            "missed": sums["timed"] - sums["on_time"],
            "missed_with_forecast": sums["missed_with_forecast"],
            "would_cut": sums["would_cut"],
            "would_rescue": sums["would_rescue"],
            "output_tokens_saved": sums["would_save_tokens"],
            "extra_prompt_tokens": sums["would_read_tokens"],
            "dollars_saved": sums["would_save_dollars"] if sums["with_price"] else None,
        }

    def _next(
        self, gaps: Mapping[str, Difference | None], quality: Json, shadow: Json | None
    ) -> str:
        """What to do next, as a code that `report.traffic` words."""
        arms = {arm["arm"] for arm in self._arms}
        if Arm.GOVERNED not in arms:
            if not self._read.cells["with_deadline"].sum():
                return "give_deadlines"
            is_known = shadow is not None and shadow["missed_with_forecast"] == shadow["missed"]
            has_none = shadow is not None and is_known and not shadow["would_rescue"]
            return "nothing_to_rescue" if has_none else "start_canary"
        if Arm.CONTROL not in arms:
            return "add_control"
        on_time = gaps["on_time"]
        if on_time and on_time.high < 0:
            return "roll_back"
        if quality["verdict"] == "worse":
            return "weigh_lateness" if _gains_on_balance(on_time, gaps["accuracy"]) else "roll_back"
        if self._losses:
            return "check_scenarios"
        if on_time and on_time.low <= 0 and _costs_more(gaps):
            return "check_costs"
        if not self._read.cells["feedback"].sum():
            return "send_feedback"
        return "keep_running" if quality["verdict"] == "unknown" else "raise_share"


def _costs_more(gaps: Mapping[str, Difference | None]) -> bool:
    """Whether governing clearly costs more. With no price, it has to read more and save nothing."""
    dollars, read, written = gaps["dollars"], gaps["prompt_tokens"], gaps["output_tokens"]
    if dollars is not None:
        return dollars.low > 0
    return read is not None and written is not None and read.low > 0 and written.high >= 0


def _gains_on_balance(on_time: Difference | None, accuracy: Difference | None) -> bool:
    """Whether more governed answers are right and on time, however late and wrong ones overlap."""
    if on_time is None or accuracy is None or on_time.low <= 0:
        return False
    return on_time.governed + accuracy.governed - 1 > min(on_time.control, accuracy.control)


def _priced(sums: pl.DataFrame, prices: Mapping[str | None, Price | None]) -> pl.DataFrame:
    """Sums with `dollars`, over the requests `with_price`; and what shadow would save."""
    added = []
    for row in sums.iter_rows(named=True):
        price = prices[row["model"]]
        if price is None:
            added.append((0.0, 0, 0.0))
            continue
        premium = cache_write_premium(row["cache_write_tokens"], row["long_cache_write_tokens"])
        spent = price.dollars(
            row["prompt_tokens"] + premium, row["cached_tokens"], row["priced_output_tokens"]
        )
        saved = price.dollars(-row["would_read_tokens"], 0.0, row["would_save_tokens"])
        added.append((spent, row["with_prompt"], saved))
    schema = {"dollars": pl.Float64, "with_price": pl.Int64, "would_save_dollars": pl.Float64}
    return sums.hstack(pl.DataFrame(added, schema=schema, orient="row"))


def _records(cells: pl.DataFrame, keys: Sequence[str]) -> list[Json]:
    """The figures of each arm, under each value of some keys."""

    def mean(total: str, count: str) -> pl.Expr:
        return pl.when(pl.col(count) > 0).then(pl.col(total) / pl.col(count))

    sums = cells.group_by(*keys, "arm").agg(pl.col(*SUMS, "dollars", "with_price").sum())
    order = pl.col("arm").replace_strict(list(Arm), list(range(len(Arm))), default=len(Arm))
    records = sums.sort(*keys, order).select(
        *keys,
        *("arm", "requests", "on_time", "rescued", "errors", "estimated"),
        *("prompt_tokens", "cached_tokens", "output_tokens", "feedback", "correct"),
        dollars=pl.when(pl.col("with_price") > 0).then("dollars"),
        on_time_rate=mean("on_time", "timed"),
        accuracy=mean("correct", "feedback"),
        mean_prompt_tokens=mean("prompt_tokens", "with_prompt"),
        mean_output_tokens=mean("output_tokens", "with_output"),
    )
    return records.to_dicts()


def _saving(gap: Difference | None) -> Json | None:
    """What the governed requests saved in all, with its 95% interval. Below 0, they cost more."""
    if gap is None:
        return None
    return {
        "total": -gap.difference * gap.requests,
        "low": -gap.high * gap.requests,
        "high": -gap.low * gap.requests,
        "share": -gap.difference / gap.control if gap.control else None,
    }


def _missing_counts(cells: pl.DataFrame) -> Iterator[Notice]:
    """A warning for each arm in which many requests have no counts of tokens."""
    sums = cells.group_by("arm").agg(pl.col("ran", "with_prompt", "with_output").sum()).sort("arm")
    for row in sums.iter_rows(named=True):
        for kind in ("output", "prompt"):
            count = row["ran"] - row[f"with_{kind}"]
            if count > _NOTABLE_SHARE * row["ran"]:
                yield Notice(
                    "tokens_uncounted", arm=row["arm"], kind=kind, count=count, requests=row["ran"]
                )
