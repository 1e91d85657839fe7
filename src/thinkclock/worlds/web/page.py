"""A web page in Chromium, whose clock the episode controls."""

import math
import re
from contextlib import suppress
from pathlib import Path

from playwright.sync_api import Dialog, Error

from thinkclock.core.episodes import Observation, check_observe
from thinkclock.core.errors import InputError, check_range, check_switch, quoted
from thinkclock.worlds.protocol import World
from thinkclock.worlds.web import actions
from thinkclock.worlds.web.actions import InputDevices, Mark, find_marks, legend_text
from thinkclock.worlds.web.browser import NO_TIMEOUT, Browser

BOOKING = Path(__file__).with_name("booking.html")

IFRAME_STEP_MS = 50
"""Playwright runs each frame's clock apart. In steps this short, none gets far ahead of another."""
_ACTION_TIMEOUT_MS = 5000
_START = "2030-01-01T09:00:00"
_BEFORE_START = "2030-01-01T08:00:00"
"""Playwright's clock runs once it is installed, and can be paused only at a later time."""
_LARGEST_SIDE_PX = 4096
_DAY_S = 86_400
_REAL_S_FOR_EACH_S = 5
"""The real seconds allowed per second of page time, since a game may draw every frame."""
_SEEN_AS = {
    "text": "as its accessibility tree",
    "screenshot": "as a screenshot",
    "both": "as a screenshot and as its accessibility tree",
}


class WebPage(World):
    """A page that the model reads or sees, and works with the mouse and the keyboard.

    The page is opened with `?seed=N`. Its timers and dates move only when the world advances. It
    reports by attributes on its body: `data-outcome` ends the episode as `pass` or `fail`,
    `data-score` is its score, and `data-deadline-s` the seconds from its start after which an
    open episode is lost.

    A subclass for pages that work otherwise writes `_open` and `_judge`, and maybe `_pass_time`.
    Those run on the browser's thread.

    Args:
        page: The path of an HTML file, or a URL.
        scenario: The name of the group under which its episodes are scored.
        observe: `text` for its accessibility tree, `screenshot`, or `both`.
        viewport: The size of the window, as WIDTHxHEIGHT in pixels.
        instruction: What the model is to do, if the page does not say.
        legend: Whether each observation lists the page's controls, with their places.
        horizon_s: The seconds after which an open episode times out, if not the usual 300.
        hang_s: The real time after which a browser that does not answer is stopped.
    """

    def __init__(
        self,
        page: str,
        scenario: str = "travel",
        *,
        observe: str = "text",
        viewport: str = "1280x720",
        instruction: str = "Do what it asks.",
        legend: bool = False,
        horizon_s: float | None = None,
        hang_s: float = 30,
    ) -> None:
        check_observe(observe)
        check_range("`options` horizon_s", horizon_s, self.frame_s, _DAY_S)
        check_range("`options` hang_s", hang_s, 0.1, _DAY_S)
        check_switch("`options` legend", legend)
        self._url = _url_of(page)
        self._observe = observe
        self._size = _size_of(viewport)
        self._has_legend = legend
        self.scenario = scenario
        # A subclass may have set these two itself.
        if horizon_s is not None:
            self.horizon_s = horizon_s
        if not self.rules:
            seen_as = _SEEN_AS[observe]
            self.rules = f"You see a web page {seen_as}. {instruction} {self._how_to_act()}"
        self._browser = Browser(hang_s)

    def reset(self, seed: int) -> None:
        """Open the page afresh with this seed, and with its clock stopped."""
        self.passed = None
        self.score = None
        self._time_s = 0.0
        self._clock_ms = 0
        self._waits_until_ms = 0
        self._deadline_s: float | None = None
        self._marks_shown: dict[str, Mark] = {}
        self._dialogs: list[str] = []
        self._page = self._browser.new_page(*self._size)
        self._input = InputDevices(self._page)
        self._browser.call(lambda: self._page.on("dialog", self._accept))
        self._browser.call(lambda: self._open(seed))
        self._browser.call(self._judge)

    def observe(self) -> str | Observation | None:
        """The page's accessibility tree, its screenshot, or both; None during a timed wait."""
        if self._clock_ms < self._waits_until_ms:
            return None
        text, self._marks_shown = self._browser.call(self._read)
        if self._observe == "text":
            return text
        # CSS animations run in real time, so they are shown as they end.
        screenshot = self._browser.call(lambda: self._page.screenshot(animations="disabled"))
        return Observation(text, [screenshot])

    def glance(self) -> str:
        """The text of an observation. No screenshot is taken for the record."""
        text, _ = self._browser.call(self._read)
        return text

    def time_left_s(self) -> float | None:
        """The seconds until the page's time limit, if it states one."""
        if self._deadline_s is None:
            return None
        return self._deadline_s - self._time_s

    def advance(self, seconds: float) -> None:
        """Run the page's clock, firing the timers that fall due, with any held keys down."""
        # The clock counts whole milliseconds. Rounding the total keeps errors from adding up.
        self._time_s += seconds
        until_ms = round(self._time_s * 1000)
        if until_ms > self._clock_ms and self.passed is None:
            self._browser.call(lambda: self._run_until(until_ms), seconds * _REAL_S_FOR_EACH_S)

    def act(self, action: str) -> bool:
        """Carry out the reply's last command or JSON action.

        One for something that is no longer on the page was understood, and does nothing.
        """
        try:
            parsed = actions.last_action(action)
        except actions.NoActionError as error:
            self.action_result = str(error)
            return False
        if isinstance(parsed, actions.Action) and parsed.action == "wait":
            self._waits_until_ms = self._clock_ms + round((parsed.duration or 0) * 1000)
        self.action_result = self._browser.call(lambda: self._perform(parsed))
        return True

    def close(self) -> None:
        """Stop the browser."""
        self._browser.close()

    def _how_to_act(self) -> str:
        """The part of the rules that says how to write an action."""
        width, height = self._size
        ways = "one JSON action"
        if self._observe != "screenshot":
            ways = f"one command: {actions.COMMAND_RULES}. Or reply with {ways}"
        lines = [
            f"Reply with {ways}, where X and Y are pixels from the top left of {width}x{height}:",
            actions.ACTION_RULES,
        ]
        if self._has_legend:
            lines.append(actions.MARK_RULES)
        return "\n".join(lines)

    def _open(self, seed: int) -> None:
        """Load the page, ready for the first decision."""
        self._stop_clock()
        joiner = "&" if "?" in self._url else "?"
        self._page.goto(f"{self._url}{joiner}seed={seed}")

    def _judge(self) -> None:
        """Take the page's score and time limit, and set `passed` if it has ended the episode."""
        stated = self._page.evaluate("({...document.body?.dataset})")
        self.score = _number_or_none(stated.get("score"))
        self._deadline_s = _number_or_none(stated.get("deadlineS"))
        outcome = stated.get("outcome", "").lower()
        if outcome in ("pass", "fail"):
            self.passed = outcome == "pass"
        elif self._deadline_s is not None and self._clock_ms > round(self._deadline_s * 1000):
            self.passed = False

    def _accept(self, dialog: Dialog) -> None:
        """Say OK to an alert or a question, which would otherwise stop the page's clock."""
        self._dialogs.append(dialog.message)
        dialog.accept()

    def _pass_time(self, milliseconds: int) -> None:
        """Run the page's timers for so long."""
        # Playwright passes on what a timer throws, which a real browser would only log. If the
        # browser itself has failed, so will its next call.
        with suppress(Error):
            self._page.clock.run_for(milliseconds)

    def _stop_clock(self) -> None:
        """Take over the time of any page that is loaded from now on."""
        self._page.clock.install(time=_BEFORE_START)
        self._page.clock.pause_at(_START)

    def _longest_step_ms(self) -> int | None:
        """The most that the page's clock may advance in one step; None for no limit."""
        return IFRAME_STEP_MS if len(self._page.frames) > 1 else None

    def _run_until(self, until_ms: int) -> None:
        """Let time pass in steps, each of which ends by the next event of a held key."""
        self._input.send_key_events(self._clock_ms)  # a hold of no length is due at once
        while self._clock_ms < until_ms and self.passed is None:
            step_ends_ms = [until_ms]
            if self._input.next_key_event_ms is not None:
                step_ends_ms.append(self._input.next_key_event_ms)
            longest_ms = self._longest_step_ms()
            if longest_ms is not None:
                step_ends_ms.append(self._clock_ms + longest_ms)
            step_ms = min(step_ends_ms) - self._clock_ms
            self._pass_time(step_ms)
            self._clock_ms += step_ms
            self._input.send_key_events(self._clock_ms)
            self._judge()

    def _perform(self, action: actions.Command | actions.Action) -> str:
        """Give the page some input, and say what came of it."""
        self._dialogs.clear()
        self._page.set_default_timeout(_ACTION_TIMEOUT_MS)
        result = self._input.perform(action, self._marks_shown, self._clock_ms)
        self._page.set_default_timeout(NO_TIMEOUT)
        self._settle()
        if self.passed is None:
            self._judge()
        return result

    def _settle(self) -> None:
        """Wait for whatever some input has set off, such as a link to another page."""
        self._page.wait_for_load_state()

    def _read(self) -> tuple[str, dict[str, Mark]]:
        """The text of an observation, and the marks that it lists."""
        parts = [f"A dialog said this, and was accepted: {text}" for text in self._dialogs]
        if self._observe != "screenshot":
            for frame in self._page.frames:
                if frame.parent_frame is None:
                    parts.append(frame.locator("body").aria_snapshot())
                elif frame.frame_element().is_visible():
                    parts.append(f"In an iframe:\n{frame.locator(':root').aria_snapshot()}")
        marks = find_marks(self._page) if self._has_legend else {}
        if marks:
            parts.append(legend_text(marks))
        return "\n\n".join(parts), marks


class Booking(WebPage):
    """The built-in booking page. In text mode, its rules describe only commands by name."""

    def _how_to_act(self) -> str:
        if self._observe == "text" and not self._has_legend:
            return 'Reply with one command: click "NAME", or fill "LABEL" "TEXT".'
        return super()._how_to_act()


def _url_of(page: str) -> str:
    """The URL of a page that is given as a URL or as a file."""
    if page.startswith(("http://", "https://")):
        return page
    if not Path(page).is_file():
        raise InputError(f"web:{page} is not a file or a URL; check the path.")
    return Path(page).resolve().as_uri()


def _size_of(viewport: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d{1,9})x(\d{1,9})", str(viewport).strip().lower())
    if found is None:
        raise InputError(f"`options` viewport is {quoted(viewport)}; write it as 1280x720.")
    for side in found.groups():
        check_range("`options` viewport", int(side), 1, _LARGEST_SIDE_PX)
    return int(found[1]), int(found[2])


def _number_or_none(text: str | None) -> float | None:
    """An attribute as a number. A page may use the same name for something else."""
    try:
        number = float(text or "")
    except ValueError:
        return None
    return number if math.isfinite(number) else None
