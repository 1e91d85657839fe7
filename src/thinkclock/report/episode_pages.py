"""Episodes for the report's picker: why each was lost, the decision that lost it, and its end."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, zip_longest

from thinkclock.core.chat import MEGABYTE, Picture
from thinkclock.core.episodes import cause_phrase, decisive_turn
from thinkclock.core.records import EpisodeRecord, TurnRecord
from thinkclock.core.trials import StoredEpisode
from thinkclock.report.charts import COLOURS, CONFIG, WIDTH, Spec
from thinkclock.report.page import EpisodePage, Section
from thinkclock.report.text import Grid

MOST_EPISODES = 1000
_MOST_TURNS = 20
"""A timeline shows only this many of the last turns."""
_MOST_PICTURE_BYTES = MEGABYTE
_LONGEST_CELL = 160
_LONGEST_TEXT = 1500
_RESULTS = ("acted", "acted late", "dropped", "unparsed")


def episode_pages(stored: Sequence[StoredEpisode]) -> list[EpisodePage]:
    """A page for each episode, the lost first. Pictures are included while there is room."""
    pages = []
    picture_bytes = 0
    for each in sorted(_selection(stored), key=_picker_order):
        episode = each.load()
        png = _decisive_picture(episode, each)
        picture_bytes += len(png)
        has_room = picture_bytes <= _MOST_PICTURE_BYTES
        pages.append(
            EpisodePage(
                label=_label(each),
                cause=cause_phrase(episode),
                decisive=_decisive(episode, picture_is_left_out=bool(png) and not has_room),
                picture=Picture.of_png(png).url if png and has_room else "",
                timeline=_timeline(episode),
            )
        )
    return pages


def _selection(stored: Sequence[StoredEpisode]) -> list[StoredEpisode]:
    """Up to MOST_EPISODES episodes, picked round robin by cause so that rare causes appear."""
    if len(stored) <= MOST_EPISODES:
        return list(stored)
    by_cause = defaultdict(list)
    for each in stored:
        by_cause[cause_phrase(each.facts)].append(each)
    in_turns = chain.from_iterable(zip_longest(*by_cause.values()))
    return [each for each in in_turns if each is not None][:MOST_EPISODES]


def _picker_order(stored: StoredEpisode) -> tuple[bool, list[str | int]]:
    """A sort key: the lost first, and then by label, with task 2 before task 10."""
    pieces = re.split(r"([0-9]{1,18})", _label(stored))
    natural = [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)]
    return bool(stored.facts.correct), natural


def _label(stored: StoredEpisode) -> str:
    """An episode's line in the report's picker."""
    episode = stored.facts
    where = f"{episode.task}, {episode.played_clock}, budget {episode.budget}"
    return f"{where}, attempt {episode.attempt}, {stored.player}: {cause_phrase(episode)}"


def _decisive_index(episode: EpisodeRecord) -> int:
    return decisive_turn(episode.turns, was_lost=episode.correct is False)


def _decisive_picture(episode: EpisodeRecord, stored: StoredEpisode) -> bytes:
    """The first picture of the decision that settled an episode; empty if there is none."""
    names = episode.turns[_decisive_index(episode)].pictures if episode.turns else ()
    # A name that is no plain file of that folder could only come from a log that was edited.
    if not names or (stored.pictures / names[0]).parent != stored.pictures:
        return b""
    path = stored.pictures / names[0]
    return path.read_bytes() if path.is_file() else b""


def _decisive(episode: EpisodeRecord, *, picture_is_left_out: bool) -> dict[str, str]:
    """How an episode ended, and the decision that its world says lost it, or else the last."""
    outcome = cause_phrase(episode).capitalize()
    if episode.score is not None:
        outcome += f", with a score of {episode.score:.3g}"
    texts = {"Outcome": f"{outcome}.", "Error": episode.error or ""}
    if not episode.turns:
        return texts
    index = _decisive_index(episode)
    turn = episode.turns[index]
    was_lost_by_it = episode.correct is False and turn.mistake is not None
    texts["Losing decision" if was_lost_by_it else "Last decision"] = (
        f"Number {index + 1} of {len(episode.turns)}. It looked at {turn.at_s:.1f} s, and its "
        f"reply landed at {turn.landed_s:.1f} s ({_result(turn)})."
    )
    if was_lost_by_it:
        mistakes = [
            f"Number {number}: {_ends(each.mistake, _LONGEST_TEXT)}"
            for number, each in enumerate(episode.turns, start=1)
            if each.mistake is not None
        ]
        texts["Why"] = "\n".join(mistakes[:_MOST_TURNS])
    texts["It saw"] = _ends(turn.seen, _LONGEST_TEXT)
    if picture_is_left_out:
        texts["Its picture"] = f"Left out for size: it is pictures/{turn.pictures[0]} in the run."
    texts["It thought"] = _ends(turn.thinking, _LONGEST_TEXT)
    texts["It replied"] = _ends(turn.action, _LONGEST_TEXT) or "Nothing."
    if turn.found != turn.seen:
        texts["By then"] = _ends(turn.found or "", _LONGEST_TEXT)
    texts["Result"] = turn.action_result or ""
    return texts


def _timeline(episode: EpisodeRecord) -> Section:
    """The last decisions, as a chart and as a table."""
    numbered = list(enumerate(episode.turns, start=1))[-_MOST_TURNS:]
    if not numbered:
        return Section("Timeline", ["It ended before any decision."])
    intro = "Each bar runs from a look to the landing of its reply."
    if len(numbered) < len(episode.turns):
        intro += f" These are the last {len(numbered)} of {len(episode.turns)} decisions."
    rows = [
        [
            f"{number}, at {turn.at_s:.1f} s",
            _ends(" ".join(turn.seen.split()), _LONGEST_CELL),
            _ends(" ".join(turn.action.split()), _LONGEST_CELL),
            f"{_result(turn)}, after {turn.landed_s - turn.at_s:.2f} s",
        ]
        for number, turn in numbered
    ]
    grid = Grid("", ["decision", "saw", "replied", "result"], rows, labels=4)
    return Section("Timeline", [grid], {"timeline": _chart(numbered)}, intro)


def _result(turn: TurnRecord) -> str:
    """A turn's result, with "acted late" told apart from "acted"."""
    return "acted late" if turn.late and turn.result == "acted" else turn.result


def _ends(text: str, longest: int) -> str:
    """A text with its middle cut out if too long. More of the end is kept: the state is there."""
    text = text.strip()
    if len(text) <= longest:
        return text
    return f"{text[: longest // 3]} [...] {text[-2 * longest // 3 :]}"


def _chart(numbered: Sequence[tuple[int, TurnRecord]]) -> Spec:
    """A bar for each decision, from seeing to landing, with a mark for what became of it."""
    values = [
        {"decision": number, "at_s": turn.at_s, "landed_s": turn.landed_s, "result": _result(turn)}
        for number, turn in numbered
    ]
    x = {"type": "quantitative", "title": "world time (s)", "scale": {"zero": False}}
    result = {"field": "result", "scale": {"domain": _RESULTS}}
    return {
        "width": WIDTH,
        "height": {"step": 18},
        "data": {"values": values},
        "encoding": {"y": {"field": "decision", "type": "ordinal"}},
        "layer": [
            {
                "mark": {"type": "bar", "color": COLOURS[5], "opacity": 0.4},
                "encoding": {"x": x | {"field": "at_s"}, "x2": {"field": "landed_s"}},
            },
            {
                "mark": {"type": "point", "filled": True, "size": 70, "opacity": 1},
                "encoding": {"x": x | {"field": "landed_s"}, "color": result, "shape": result},
            },
        ],
        "config": CONFIG,
    }
