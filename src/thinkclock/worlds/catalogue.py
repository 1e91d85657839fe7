"""From a world's name to a world."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import import_module
from typing import Any, TypeAlias

from thinkclock.core.errors import InputError, listed, load_object, needs_extra, quoted, suggestion
from thinkclock.core.tasks import Grader, Task
from thinkclock.worlds.auction import Auction
from thinkclock.worlds.board import Board
from thinkclock.worlds.crossing import Crossing
from thinkclock.worlds.desk import Desk
from thinkclock.worlds.protocol import World

Maker: TypeAlias = Callable[..., World]
"""A world's class, or any function from options to a world."""

_GAMES: dict[str, Maker] = {"auction": Auction, "crossing": Crossing, "board": Board}
_SUITES = {"miniwob": "MiniWob", "realtimegym": "RealtimeGym", "realtime-bench": "open_task"}
"""Each outside benchmark, and what makes one of its worlds.

Its extra has the same name. So has its module in `suites`, which also has a function `names`.
"""
NAMES = (
    *("desk", *_GAMES, "booking", "gym:ID", "web:PAGE"),
    *("miniwob:TASK", "realtimegym:GAME", "realtime-bench:TASK", "module:Class"),
)


def open_world(
    source: str | Maker, options: Mapping[str, Any], tasks: Sequence[Task], grader: Grader
) -> World:
    """Make a world. The caller closes it.

    Args:
        source: One of NAMES, or something that makes a world.
        options: Keywords for the world's constructor.
        tasks: What the tickets of `desk` ask. No other world uses them.
        grader: What judges the replies at `desk`.
    """
    make = _maker(source, tasks, grader) if isinstance(source, str) else source
    options = dict(options)
    if options.get("observe") == "text" and "observe" not in inspect.signature(make).parameters:
        del options["observe"]  # it has nothing else to show
    try:
        return make(**options)
    except TypeError as error:
        remedy = "check `options`"
        if "observe" in options:
            remedy += ", or if it has no pictures, drop `observe`"
        raise InputError(f"Cannot make {world_name(source)}: {error}; {remedy}.") from None


def world_name(source: str | Maker) -> str:
    """What a run and its messages call a world."""
    if isinstance(source, str):
        return source
    return getattr(source, "__name__", type(source).__name__)


def members_of(source: str | Maker, options: Mapping[str, Any]) -> list[str | Maker]:
    """Every world of a benchmark, for a name such as `miniwob:all`; for any other, itself."""
    suite, _, member = world_name(source).partition(":")
    if suite not in _SUITES or member != "all":
        return [source]
    return [f"{suite}:{name}" for name in _suite_module(suite).names(**options)]


def _maker(name: str, tasks: Sequence[Task], grader: Grader) -> Maker:
    """What makes the world of this name. An adapter's library is imported only if it is named."""
    if name == "desk":
        return partial(Desk, tasks, grader)
    if name in _GAMES:
        return _GAMES[name]
    if name == "booking":
        return _web_page_maker("")
    if ":" not in name:
        raise InputError(
            f"{quoted(name)} is not a world; use {listed(NAMES)}.{suggestion(name, NAMES)}"
        )

    kind, _, target = name.partition(":")
    if kind in ("gym", "gymnasium"):
        with needs_extra("gymnasium"):
            from thinkclock.worlds.gym import GymWorld
        return partial(GymWorld, target)
    if kind == "web":
        return _web_page_maker(target)
    if kind in _SUITES:
        return partial(getattr(_suite_module(kind), _SUITES[kind]), target)
    users_own: Maker = load_object(name, "WORLD")
    return users_own


def _suite_module(suite: str) -> Any:
    with needs_extra(suite):
        return import_module(f"thinkclock.worlds.suites.{suite.replace('-', '_')}")


def _web_page_maker(page: str) -> Maker:
    """What makes a world of a file or a URL, or with neither, of the built-in booking page."""
    with needs_extra("web"):
        from thinkclock.worlds.web import BOOKING, Booking, WebPage
    if not page:
        return partial(Booking, str(BOOKING))
    return partial(WebPage, page)
