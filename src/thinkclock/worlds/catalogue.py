"""From a world's name to a world."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from thinkclock.core.errors import InputError, listed, quoted, suggestion
from thinkclock.core.extras import load_object, needs_extra
from thinkclock.core.tasks import Grader, Task
from thinkclock.worlds.auction import Auction
from thinkclock.worlds.board import Board
from thinkclock.worlds.crossing import Crossing
from thinkclock.worlds.desk import Desk
from thinkclock.worlds.protocol import World

Maker = Callable[..., World]
_GAMES: dict[str, Maker] = {"auction": Auction, "crossing": Crossing, "board": Board}
NAMES = ("desk", *_GAMES, "booking", "gym:ID", "web:PAGE", "module:Class")


def open_world(
    source: str | Maker, options: Mapping[str, Any], tasks: Sequence[Task], grader: Grader
) -> World:
    """`options` go to the world's constructor. Only `desk` uses the tasks and their grader."""
    make = _maker(source, tasks, grader) if isinstance(source, str) else source
    try:
        return make(**options)
    except TypeError as error:
        raise InputError(f"Cannot make {world_name(source)}: {error}; check --option.") from None


def world_name(source: str | Maker) -> str:
    return source if isinstance(source, str) else getattr(source, "__name__", type(source).__name__)


def _maker(name: str, tasks: Sequence[Task], grader: Grader) -> Maker:
    kind, colon, rest = name.partition(":")
    if name == "desk":
        return partial(Desk, tasks, grader)
    if name in _GAMES:
        return _GAMES[name]
    if colon and kind in ("gym", "gymnasium"):
        with needs_extra("gymnasium"):
            from thinkclock.worlds.gym import GymWorld
        return partial(GymWorld, rest)
    if name == "booking" or (colon and kind == "web"):
        with needs_extra("web"):
            from thinkclock.worlds.web import BOOKING, WebPage
        return partial(WebPage, rest or str(BOOKING))
    if colon:
        own: Maker = load_object(name, "WORLD")
        return own
    raise InputError(
        f"{quoted(name)} is not a world; use {listed(NAMES)}.{suggestion(name, NAMES)}"
    )
