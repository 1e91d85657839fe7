"""What a reply asks a page to do, the marks that it may name, and the input that does it.

A mark is an entry in the legend of what can be worked on a page: a point such as P1, or a region
such as R1. The JSON actions have the names and fields of Realtime-Bench's, so that one model can
play both.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct
from playwright.sync_api import Error, Locator, Page

from thinkclock.worlds.web.browser import first_line

_FIND = Path(__file__).with_name("marks.js").read_text(encoding="utf-8")
_TARGET = re.compile(r"([PR]\d+)(?:@(\d{1,4}), ?(\d{1,4}))?")
_REGION_SCALE = 1000
_MOST_MARKS = 200


@dataclass(frozen=True)
class Mark:
    """An element, and its box in the viewport at the time when the model saw it."""

    is_region: bool
    kind: str
    name: str
    x: float
    y: float
    width: float
    height: float

    def point(self, across: float = 0.5, down: float = 0.5) -> tuple[float, float]:
        """A place in the box, by its shares of the width and the height."""
        return self.x + across * self.width, self.y + down * self.height


def find_marks(page: Page) -> dict[str, Mark]:
    """The marks of a page and its iframes, by their labels."""
    marks = []
    for frame in page.frames:
        left = 0.0
        top = 0.0
        if frame.parent_frame is not None:
            element = frame.frame_element()
            box = element.bounding_box()
            if box is None:
                continue  # it is hidden
            border_left, border_top = element.evaluate("each => [each.clientLeft, each.clientTop]")
            left = box["x"] + border_left
            top = box["y"] + border_top
        for fields in frame.evaluate(_FIND):
            mark = Mark(**fields)
            marks.append(replace(mark, x=mark.x + left, y=mark.y + top))
    points = [mark for mark in marks if not mark.is_region][:_MOST_MARKS]
    regions = [mark for mark in marks if mark.is_region][:_MOST_MARKS]
    labelled = {f"P{number}": mark for number, mark in enumerate(points, start=1)}
    return labelled | {f"R{number}": mark for number, mark in enumerate(regions, start=1)}


def legend_text(marks: dict[str, Mark]) -> str:
    """A line for each mark, as the model reads it."""
    lines = []
    for label, mark in marks.items():
        words = [label, mark.kind]
        if mark.name:
            words.append(json.dumps(mark.name, ensure_ascii=False))
        if mark.is_region:
            words.append(f"from {_pixels(mark.point(0, 0))} to {_pixels(mark.point(1, 1))}")
        else:
            words.append(f"at {_pixels(mark.point())}")
        lines.append(" ".join(words))
    return "\n".join(lines)


def point_of(target: str, marks: dict[str, Mark]) -> tuple[float, float] | None:
    """Where `P1` or `R1@250,900` is; None if the legend has no such mark.

    >>> point_of("R1@250,1000", {"R1": Mark(True, "canvas", "", 10, 20, 200, 100)})
    (60.0, 120.0)
    """
    found = _TARGET.fullmatch(target.strip().upper())
    if found is None or found[1] not in marks:
        return None
    label, across, down = found.groups()
    if across is None:
        return marks[label].point()
    return marks[label].point(int(across) / _REGION_SCALE, int(down) / _REGION_SCALE)


def _pixels(point: tuple[float, float]) -> str:
    return f"{point[0]:.0f},{point[1]:.0f}"


LONGEST_S = 10
"""The longest duration of a held key or a wait."""
_FARTHEST_PX = 100_000
_LONGEST_TEXT = 2000

_COMMAND = re.compile(
    r'\b(click|fill|select)\s+"([^"\n]+)"(?:\s+(?:with\s+)?"([^"\n]*)")?', re.IGNORECASE
)
"""A verb, the name of an element, and for `fill` and `select` the text."""
_FLAT_OBJECT = re.compile(r'\{(?:[^{}"]|"(?:[^"\\]|\\.)*+")*+\}')
"""A JSON object with none inside it. Its strings may hold braces."""
_SEARCHED_CHARACTERS = 10_000
"""The action is the last thing in a reply, so only its end is searched."""

COMMAND_RULES = 'click "NAME", fill "LABEL" "TEXT", or select "LABEL" "OPTION"'
ACTION_RULES = f"""\
{{"action": "click", "x": X, "y": Y}}; likewise right_click, double_click, triple_click, move, \
mouse_down and mouse_up
{{"action": "drag", "x1": X, "y1": Y, "x2": X, "y2": Y}}
{{"action": "scroll", "x": X, "y": Y, "dx": 0, "dy": -3}}, in notches; a positive dy is up
{{"action": "type", "text": "TEXT"}}
{{"action": "key", "key": "ctrl+a"}}
{{"action": "hold_key", "key": "left", "duration": SECONDS}}
{{"action": "wait", "duration": SECONDS}}
A duration is at most {LONGEST_S}."""
MARK_RULES = (
    'In place of x and y you may give "target": "P1" for a listed point, or "R1@U,V" for a place '
    'in a listed region, with U and V from 0 to 1000; in a drag, "start" and "end".'
)

Pixels = Annotated[float, Meta(ge=-_FARTHEST_PX, le=_FARTHEST_PX)]
Notches = Annotated[float, Meta(ge=-1000, le=1000)]

DONE = "done"

_CLICKABLE_ROLES = ("button", "link", "radio", "checkbox", "tab", "menuitem")
_CLICK_COUNTS = {"click": 1, "right_click": 1, "double_click": 2, "triple_click": 3}
_DRAG_STEPS = 10
"""The mouse moves in a drag. Pages detect one only if it has intermediate points."""
_NOTCH_PX = 100
_SCROLL_SETTLE_MS = 100
"""The browser scrolls after it has taken the wheel's event, and does not say when."""
_USUAL_HOLD_MS = 1000
_FIRST_REPEAT_MS = 500
_REPEAT_MS = 50

_KEY_NAMES = {
    **{name.lower(): name for name in ("Enter", "Tab", "Space", "Backspace", "Delete", "Escape")},
    **{name.lower(): name for name in ("Home", "End", "PageUp", "PageDown", "Insert")},
    **{name.lower(): name for name in ("Shift", "Control", "Alt", "Meta")},
    **{way.lower(): f"Arrow{way}" for way in ("Left", "Right", "Up", "Down")},
    **{f"arrow{way.lower()}": f"Arrow{way}" for way in ("Left", "Right", "Up", "Down")},
    **{f"f{number}": f"F{number}" for number in range(1, 13)},
    **dict.fromkeys(("super", "cmd", "command", "win"), "Meta"),
    "ctrl": "Control",
    "esc": "Escape",
    "return": "Enter",
}
"""Playwright's name for each key that models write in some other way."""


class Command(NamedTuple):
    """An action on the element that has this name."""

    verb: str
    name: str
    text: str


class Action(Struct, kw_only=True):
    """Input from the mouse or the keyboard, or a wait. See ACTION_RULES and MARK_RULES."""

    action: Literal[
        "click",
        "right_click",
        "double_click",
        "triple_click",
        "move",
        "mouse_down",
        "mouse_up",
        "drag",
        "scroll",
        "type",
        "key",
        "hold_key",
        "wait",
    ]
    target: str | None = None
    x: Pixels | None = None
    y: Pixels | None = None
    start: str | None = None
    x1: Pixels | None = None
    y1: Pixels | None = None
    end: str | None = None
    x2: Pixels | None = None
    y2: Pixels | None = None
    dx: Notches = 0
    dy: Notches = 0
    button: Literal["left", "middle", "right"] = "left"
    modifier: str = ""
    text: Annotated[str, Meta(max_length=_LONGEST_TEXT)] = ""
    key: str = ""
    repeat: Annotated[int, Meta(ge=1, le=100)] = 1
    duration: Annotated[float, Meta(ge=0, le=LONGEST_S)] | None = None

    def __post_init__(self) -> None:
        for x, y in ((self.x, self.y), (self.x1, self.y1), (self.x2, self.y2)):
            if (x is None) != (y is None):
                raise ValueError("a point needs both its coordinates")
        if self.action in ("key", "hold_key") and not self.key:
            raise ValueError('it needs a "key"')
        if self.action == "type" and not self.text:
            raise ValueError('it needs a "text"')
        if self.action == "move" and self.x is None and self.target is None:
            raise ValueError("it needs a point")
        if self.action == "drag" and self.x2 is None and self.end is None:
            raise ValueError("it needs a point at which to end")


class NoActionError(ValueError):
    """A reply names no action. The message tells the model why not."""


def last_action(reply: str) -> Command | Action:
    """The last command or JSON action in a reply. A model often weighs others before it.

    >>> last_action('Not click "No" but click "Yes", as I would not select "No"')
    Command(verb='click', name='Yes', text='')
    >>> last_action('{"action": "key", "key": "enter"}').key
    'enter'
    """
    reply = reply[-_SEARCHED_CHARACTERS:]
    objects = [found for found in _FLAT_OBJECT.finditer(reply) if '"action"' in found[0]]
    # Without an option after it, "select" is only a word of prose.
    commands = [
        found for found in _COMMAND.finditer(reply) if found[1].lower() != "select" or found[3]
    ]
    if commands and (not objects or commands[-1].end() > objects[-1].end()):
        verb, name, text = commands[-1].groups("")
        return Command(verb.lower(), name, text)
    if not objects:
        raise NoActionError("it holds no command and no JSON action")
    try:
        return msgspec.json.decode(objects[-1][0], type=Action, strict=False)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise NoActionError(str(error)) from None


class _MissingError(Exception):
    """An action is meant for something that the page does not have."""


@dataclass
class _Hold:
    """A key that is down: when it next repeats, and when it comes up, on the world's clock."""

    repeats_ms: int
    ends_ms: int


class InputDevices:
    """Gives a page real input events, and keeps the keys that are held from turn to turn."""

    def __init__(self, page: Page) -> None:
        self._page = page
        self._pointer = (0.0, 0.0)
        self._holds: dict[str, _Hold] = {}

    def perform(self, action: Command | Action, marks: dict[str, Mark], now_ms: int) -> str:
        """Carry out an action, and say what came of it, in words for the model."""
        try:
            if isinstance(action, Command):
                self._command(action)
            elif action.action in ("type", "key", "hold_key"):
                self._keyboard(action, now_ms)
            elif action.action != "wait":
                with self._held_meanwhile(action.modifier):
                    self._mouse(action, marks)
        except _MissingError as error:
            return f"nothing happened: {error}"
        except Error as error:
            # Such as an element that is covered. If the browser has crashed, its next call fails.
            return f"it failed: {first_line(error)}"
        return DONE

    @property
    def next_key_event_ms(self) -> int | None:
        """When a held key next repeats or comes up; None if no key is held."""
        times_ms = [min(hold.repeats_ms, hold.ends_ms) for hold in self._holds.values()]
        return min(times_ms, default=None)

    def send_key_events(self, now_ms: int) -> None:
        """Repeat or release each held key whose time has come."""
        for key, hold in list(self._holds.items()):
            if hold.ends_ms <= now_ms:
                del self._holds[key]
                self._page.keyboard.up(key)
            elif hold.repeats_ms <= now_ms:
                hold.repeats_ms += _REPEAT_MS
                self._page.keyboard.down(key)  # on a key that is down, this is a repeat

    def _command(self, command: Command) -> None:
        if command.verb == "click":
            self._find(command.name, _CLICKABLE_ROLES, or_by_text=True).click()
        elif command.verb == "fill":
            self._find(command.name, ("textbox", "searchbox", "spinbutton")).fill(command.text)
        else:
            self._find(command.name, ("combobox", "listbox")).select_option(label=command.text)

    def _find(self, name: str, roles: tuple[Any, ...], *, or_by_text: bool = False) -> Locator:
        """The first enabled element of exactly this name, in the page or else in its iframes."""
        for frame in self._page.frames:
            for role in roles:
                matches = frame.get_by_role(role, name=name, exact=True, disabled=False)
                if matches.count():
                    return matches.first
        if or_by_text:
            for frame in self._page.frames:
                matches = frame.get_by_text(name, exact=True).filter(visible=True)
                if matches.count() and matches.first.is_enabled():
                    return matches.first
        raise _MissingError(f'there is no enabled "{name}"')

    def _keyboard(self, action: Action, now_ms: int) -> None:
        keyboard = self._page.keyboard
        if action.action == "type":
            keyboard.type(action.text)
        elif action.action == "key":
            for _ in range(action.repeat):
                keyboard.press("+".join(_keys_of(action.key)))
        else:
            hold_ms = _USUAL_HOLD_MS if action.duration is None else round(action.duration * 1000)
            for key in _keys_of(action.key):
                self._hold(key, now_ms, now_ms + hold_ms)

    def _hold(self, key: str, now_ms: int, ends_ms: int) -> None:
        """Press a key. One that is held already stays down until the later of the two ends."""
        if key in self._holds:
            self._holds[key].ends_ms = max(self._holds[key].ends_ms, ends_ms)
            return
        self._page.keyboard.down(key)
        self._holds[key] = _Hold(now_ms + _FIRST_REPEAT_MS, ends_ms)

    def _mouse(self, action: Action, marks: dict[str, Mark]) -> None:
        mouse = self._page.mouse
        if action.action == "drag":
            end = self._point(action.end, action.x2, action.y2, marks)
            self._move(self._point(action.start, action.x1, action.y1, marks))
            mouse.down(button=action.button)
            self._move(end, _DRAG_STEPS)
            mouse.up(button=action.button)
            return

        self._move(self._point(action.target, action.x, action.y, marks))
        if action.action in _CLICK_COUNTS:
            button = "right" if action.action == "right_click" else action.button
            mouse.click(*self._pointer, button=button, click_count=_CLICK_COUNTS[action.action])
        elif action.action == "mouse_down":
            mouse.down(button=action.button)
        elif action.action == "mouse_up":
            mouse.up(button=action.button)
        elif action.action == "scroll":
            mouse.wheel(action.dx * _NOTCH_PX, -action.dy * _NOTCH_PX)
            self._page.wait_for_timeout(_SCROLL_SETTLE_MS)

    def _point(
        self, target: str | None, x: float | None, y: float | None, marks: dict[str, Mark]
    ) -> tuple[float, float]:
        """The place that a mark or coordinates name; with neither, where the pointer is."""
        if target is not None:
            point = point_of(target, marks)
            if point is None:
                raise _MissingError(f"no mark is called {target}")
            return point
        if x is None or y is None:
            return self._pointer
        window = self._page.viewport_size
        if window is not None and not (0 <= x <= window["width"] and 0 <= y <= window["height"]):
            raise _MissingError(f"{x:g}, {y:g} is outside the window")
        return x, y

    def _move(self, point: tuple[float, float], steps: int = 1) -> None:
        self._page.mouse.move(*point, steps=steps)
        self._pointer = point

    @contextmanager
    def _held_meanwhile(self, modifier: str) -> Iterator[None]:
        """Keep keys such as `ctrl+shift` down for one action of the mouse."""
        pressed = []
        try:
            for key in _keys_of(modifier):
                self._page.keyboard.down(key)
                pressed.append(key)
            yield
        finally:
            for key in pressed:
                self._page.keyboard.up(key)


def _keys_of(chord: str) -> list[str]:
    """The keys of a chord, by Playwright's names.

    >>> _keys_of("ctrl+Left"), _keys_of("+"), _keys_of("")
    (['Control', 'ArrowLeft'], ['+'], [])
    """
    if len(chord) == 1:
        return [chord]
    names = [name.strip() for name in chord.split("+")]
    return [_KEY_NAMES.get(name.lower(), name) for name in names if name]
