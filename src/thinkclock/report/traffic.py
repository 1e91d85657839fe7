"""The report on live traffic, in words, tables and charts. Its first screen is for a manager."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from thinkclock.core.chat import Json
from thinkclock.core.errors import counted
from thinkclock.core.notices import spelt
from thinkclock.core.prices import format_dollars
from thinkclock.core.records import Arm
from thinkclock.planning.arms import TOLERANCE
from thinkclock.report.charts import COLOURS, CONFIG, WIDTH, Spec, rate_axis
from thinkclock.report.page import Section
from thinkclock.report.text import MISSING, Grid, percent

_NEARLY_ALL = 0.9
_BREAKDOWNS = {"day": "day", "scenario": "scenario", "model": "model", "policy": "policy's version"}
_NEXT = {
    "give_deadlines": (
        "No request had a deadline, so none can be late. Have clients send one, or serve with "
        "`deadline`."
    ),
    "start_canary": "Govern a tenth of the traffic, with `share=0.1`, and send feedback.",
    "nothing_to_rescue": (
        "A cut would rescue nothing here. To save tokens instead, try `max_changed=0.05` with "
        "`share=0.1`."
    ),
    "add_control": "Keep a control to compare with, by `share=0.9`, and send feedback on replies.",
    "roll_back": (
        "Lower `share`, and look in the log for errors, and below for the scenario that loses. "
        "Then give it more time, or measure it and plan a policy."
    ),
    "weigh_lateness": (
        "Far more answers are in time than are lost in quality. Raise `share` if a late answer is "
        "of no use to you; if it is of some, allow more time."
    ),
    "check_scenarios": (
        "Do not raise `share` yet: a scenario does far worse when it is governed. Give it more "
        "time, or measure it and plan a policy."
    ),
    "check_costs": (
        "Governing costs more, and no more requests are shown to be on time. See that the server's "
        "prefix cache is on, or stop governing."
    ),
    "send_feedback": "Send feedback on replies of both arms, to POST /v1/feedback.",
    "keep_running": "Keep it running as it is, and report again.",
    "raise_share": "Raise `share`, and keep a small control to go on comparing with.",
}


def headline(report: Json) -> str:
    """What matters most, in a sentence or two."""
    arms = _arms(report)
    on_time = report["comparison"]["on_time"]
    if on_time is not None and _is_most(on_time, report):
        return (
            f"Governed requests were on time {percent(on_time['governed'])}% of the time, and the "
            f"control's {percent(on_time['control'])}%. {_QUALITY[report['quality']['verdict']]}"
        )
    if Arm.SHADOW in arms and Arm.GOVERNED not in arms:
        shadow = report["shadow"]
        if not shadow["missed"]:
            return (
                f"Under shadow, none of {counted(report['requests'], 'request')} missed a deadline."
            )
        missed = (
            f"{shadow['missed']:,} of {counted(report['requests'], 'request')} were not on time."
        )
        if not _is_forecast(shadow):
            return missed
        if not shadow["missed_with_forecast"]:
            return f"{missed} Shadow cannot tell how many of them governing would have rescued."
        return f"{missed} Governing would have rescued about {shadow['would_rescue']:,} of them."
    on_time_count = sum(arm["on_time"] for arm in arms.values())
    return f"{on_time_count:,} of {counted(report['requests'], 'request')} were on time."


_QUALITY = {
    "better": "Their answers were better.",
    "worse": "Their answers were worse.",
    "no_loss": f"They lost under {TOLERANCE * 100:g} points of accuracy, if any.",
    "unknown": "Whether quality differs is not yet known.",
}


def lead(report: Json) -> dict[str, str]:
    """The rest of the first screen, each part under a short name."""
    return {
        "On time": " ".join(_on_time(report)),
        "Saved": " ".join(_savings(report)),
        "Quality": " ".join(_quality(report)),
        "Next": spelt(_NEXT[report["next"]]),
    }


def _arms(report: Json) -> dict[str, Json]:
    return {arm["arm"]: arm for arm in report["arms"]}


def _is_most(gap: Json, report: Json) -> bool:
    """Whether a comparison covers nearly all the governed requests, and so may speak for them."""
    return bool(gap["requests"] >= _NEARLY_ALL * _arms(report)[Arm.GOVERNED]["requests"])


def _is_forecast(shadow: Json) -> bool:
    """Whether nearly all that missed under shadow have a forecast."""
    return bool(shadow["missed_with_forecast"] >= _NEARLY_ALL * shadow["missed"])


def _on_time(report: Json) -> Iterator[str]:
    arms = _arms(report)
    counts = [f"{arm['on_time']:,} of {arm['requests']:,} {name}" for name, arm in arms.items()]
    yield f"{'; '.join(counts)}."
    if failed := [f"{arm['errors']:,} {name}" for name, arm in arms.items() if arm["errors"]]:
        yield f"Of those that were not, some ended in an error: {'; '.join(failed)}."
    if gap := report["comparison"]["on_time"]:
        yield f"Governing made a difference of {_points(gap)}."
        if not _is_most(gap, report):
            yield f"That, and all below, is for the {gap['requests']:,} that had a control."
    if Arm.GOVERNED in arms:
        yield f"{arms[Arm.GOVERNED]['rescued']:,} were on time after a cut at their deadlines."
    if (shadow := report["shadow"]) and shadow["missed"]:
        if forecast := shadow["missed_with_forecast"]:
            yield f"Of {forecast:,} that missed under shadow, a cut would have rescued"
            yield f"{shadow['would_rescue']:,}, by a model of each one's speed and length."
            yield "Where a caller gave up, those are taken from the replies that finished."
        if unknown := shadow["missed"] - forecast:
            yield (
                f"For {unknown:,} that missed under shadow there is no forecast: they failed, or "
                "their thinking cannot be cut, or none had yet finished to show the server's "
                "speed. If all time out, give a few a longer timeout."
            )


def _savings(report: Json) -> Iterator[str]:
    saved, arms = report["saved"], _arms(report)
    if saved["output_tokens"] is not None:
        if saved["dollars"] is not None:
            yield f"{_dollars_sentence(saved['dollars'])}, input included."
        wrote = _tokens_sentence("wrote", saved["output_tokens"])
        yield f"Against the control, governed requests {wrote}."
        if estimated := arms[Arm.CONTROL]["estimated"]:
            yield f"The tokens of {estimated:,} of the control's requests are estimates."
        if saved["prompt_tokens"] is None:
            yield "Their input cannot be compared, since too few requests have counts of it."
            return
        yield f"They {_tokens_sentence('read', saved['prompt_tokens'])}."
        if saved["dollars"] is None:
            yield spelt("For dollars, add `price`.")
    elif report["comparison"]["on_time"] is not None:
        yield "That cannot be told, since too many requests have no counts of tokens."
    elif Arm.GOVERNED in arms:
        yield "That cannot be told until each arm has requests of several users, at one share."
    if (shadow := report["shadow"]) and shadow["would_cut"]:
        yield (
            f"Under shadow, {counted(shadow['would_cut'], 'cut')} would have written "
            f"{_more_or_fewer(shadow['output_tokens_saved'])} tokens, and read "
            f"{shadow['extra_prompt_tokens']:,} more."
        )
        if (dollars := shadow["dollars_saved"]) is not None:
            verb = "saved" if dollars >= 0 else "cost"
            yield f"With no prefix cache, that would have {verb} {format_dollars(abs(dollars))}."


def _rounded(count: float) -> str:
    """An estimated count, to three digits.

    >>> _rounded(1_820_558), _rounded(54_321), _rounded(7)
    ('1.82 million', '54,300', '7')
    """
    count = float(f"{count:.3g}")
    for unit, name in ((1e9, "billion"), (1e6, "million")):
        if count >= unit:
            return f"{count / unit:g} {name}"
    return f"{count:,.0f}"


def _more_or_fewer(saved: float) -> str:
    return f"{_rounded(abs(saved))} {'fewer' if saved >= 0 else 'more'}"


def _interval(saved: Json, amount: Callable[[float], str], less: str) -> str:
    """A saving's interval. Only one that lies across 0 needs to say which way each end is."""
    low, high = saved["low"], saved["high"]
    if low < 0 < high:
        return f"95% interval {amount(-low)} more to {amount(high)} {less}"
    return f"95% interval {' to '.join(map(amount, sorted([abs(low), abs(high)])))}"


def _tokens_sentence(verb: str, saved: Json) -> str:
    if not saved["low"] and not saved["high"]:
        return f"{verb} just as many tokens"
    share = "" if saved["share"] is None else f", or {abs(saved['share']):.0%}"
    interval = _interval(saved, _rounded, "fewer")
    return f"{verb} {_more_or_fewer(saved['total'])} tokens ({interval}){share}"


def _dollars_sentence(saved: Json) -> str:
    amount = f"{format_dollars(abs(saved['total']))} {'less' if saved['total'] >= 0 else 'more'}"
    return f"Governing cost {amount} ({_interval(saved, format_dollars, 'less')})"


def _points(gap: Json) -> str:
    low, middle, high = (f"{gap[name] * 100:+.1f}" for name in ("low", "difference", "high"))
    return f"{middle} points (95% interval {low} to {high})"


def _quality(report: Json) -> Iterator[str]:
    quality, gap = report["quality"], report["comparison"]["accuracy"]
    if gap is not None:
        yield (
            f"By feedback, {percent(gap['governed'])}% of governed answers were right, and "
            f"{percent(gap['control'])}% of the control's: {_points(gap)}."
        )
    else:
        for name, arm in _arms(report).items():
            if arm["feedback"]:
                yield f"Of {arm['feedback']:,} {name} answers with feedback,"
                yield f"{percent(arm['accuracy'])}% were right."
    if quality["verdict"] == "unknown":
        within = f"to within {TOLERANCE * 100:g} points"
        if quality["more_requests"] is not None:
            yield f"To tell {within} takes about {quality['more_requests']:,} more requests."
        else:
            yield (
                f"It cannot yet be compared. To tell {within} takes feedback on about "
                f"{quality['feedback_needed']:,} requests of each arm, if 80% are right."
            )
    if audits := quality["audits"]:
        worst = max(audits, key=lambda each: each["changed_bound"])
        where = " in the scenario where that is highest" if len(audits) > 1 else ""
        yield (
            f"By {counted(worst['audits'], 'audit')}, stopping early changes "
            f"{percent(worst['changed'])}% of answers, and at most "
            f"{percent(worst['changed_bound'])}%{where}."
        )


def sections(report: Json) -> list[Section]:
    """The evidence: each arm, and the same by day, scenario, model and policy."""
    found = [Section("Each arm", [_grid("", "", report["arms"])])]
    same = []
    for key, name in _BREAKDOWNS.items():
        rows = [row for row in report["rows"] if row["by"] == key]
        charts = {}
        values = {row["value"] for row in rows}
        if len(values) == 1:
            same.append(f"one {key}, {values.pop() or '(none)'}")
            continue
        if key == "day":
            charts = {"days": _day_chart(rows)}
        found.append(Section(f"By {name}", [_grid("", key, rows)], charts))
    notes = [
        "Input and output are the mean tokens of a request. Cost is for the requests with counts.",
        *report["notes"],
    ]
    if same:
        notes.insert(0, f"All requests are of {'; '.join(same)}.")
    return [*found, Section("How to read this", notes)]


def _grid(title: str, key: str, rows: Sequence[Mapping[str, Any]]) -> Grid:
    """A table with a row for each arm, or for each arm under each value of `key`."""
    is_priced = any(row["dollars"] is not None for row in rows)
    labels = [key, "arm"] if key else ["arm"]
    header = [*labels, "requests", "on time %", "input", "output", "feedback", "right %"]
    cells = []
    for row in rows:
        means = (row["mean_prompt_tokens"], row["mean_output_tokens"])
        line = [
            *([row["value"] or "(none)"] if key else []),
            row["arm"],
            f"{row['requests']:,}",
            percent(row["on_time_rate"]),
            *(MISSING if mean is None else f"{mean:,.0f}" for mean in means),
            f"{row['feedback']:,}",
            percent(row["accuracy"]),
        ]
        if is_priced:
            line.append(MISSING if row["dollars"] is None else format_dollars(row["dollars"]))
        cells.append(line)
    return Grid(title, [*header, "cost"] if is_priced else header, cells, labels=len(labels))


def _day_chart(rows: Sequence[Json]) -> Spec:
    """The share on time on each day, for each arm."""
    values = [{"day": row["value"], "arm": row["arm"], "rate": row["on_time_rate"]} for row in rows]
    present = [arm.value for arm in Arm if any(row["arm"] == arm for row in rows)]
    colours = [COLOURS[list(Arm).index(Arm(arm))] for arm in present]
    day_axis = {"format": "%b %d", "tickCount": {"interval": "day", "step": 1}}
    return {
        "data": {"values": values},
        "width": WIDTH,
        "height": 200,
        "mark": {"type": "line", "point": {"size": 60, "filled": True}},
        "encoding": {
            "x": {
                "field": "day",
                "type": "temporal",
                "title": None,
                "scale": {"type": "utc", "padding": 12},
                "axis": day_axis | {"labelOverlap": "parity", "labelSeparation": 12},
            },
            "y": rate_axis("On time") | {"scale": {"domain": [0, 1]}},
            "color": {"field": "arm", "scale": {"domain": present, "range": colours}},
            "shape": {"field": "arm", "scale": {"domain": present}},
        },
        "config": CONFIG,
    }
