"""A web page in Chromium, whose clock the episode controls."""

import re
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from playwright.sync_api import Error, sync_playwright

from thinkclock.core.errors import InputError
from thinkclock.worlds.protocol import World

T = TypeVar("T")

BOOKING = Path(__file__).with_name("booking.html")
_COMMAND = re.compile(r'\b(click|fill)\s+"([^"\n]+)"(?:\s+(?:with\s+)?"([^"\n]*)")?', re.IGNORECASE)
_CLICKABLE = ("button", "link", "radio", "checkbox", "tab", "menuitem")
_START = "2030-01-01T09:00:00"


class WebPage(World):
    """The page gets `?seed=N`, and ends its episode by setting `data-outcome` on its body to
    `pass` or `fail`. Its timers and dates move only when the world advances.
    """

    rules = (
        "You see a web page as its accessibility tree. Do what it asks. Reply with one command: "
        'click "NAME", or fill "LABEL" "TEXT".'
    )

    def __init__(self, page: str, scenario: str = "travel") -> None:
        remote = page.startswith(("http://", "https://"))
        if not (remote or Path(page).is_file()):
            raise InputError(f"web:{page} is not a file or a URL; check the path.")
        self.scenario, self._url = scenario, page if remote else Path(page).resolve().as_uri()
        # Playwright's blocking interface needs a thread with no event loop of its own.
        self._thread = ThreadPoolExecutor(1)
        self._driver = self._do(lambda: sync_playwright().start())
        try:
            launch = self._driver.chromium.launch
            self._browser = self._do(lambda: launch(executable_path=shutil.which("chromium")))
        except Error:
            self.close()
            raise InputError(
                "A web page needs Chromium; run: playwright install chromium"
            ) from None

    def reset(self, seed: int) -> None:
        def load() -> None:
            for context in self._browser.contexts:
                context.close()
            self._page = self._browser.new_page()
            self._page.set_default_timeout(5000)
            self._page.clock.install(time="2030-01-01T08:00:00")
            self._page.clock.pause_at(_START)
            self._page.goto(f"{self._url}{'&' if '?' in self._url else '?'}seed={seed}")

        self._time_s, self.passed = 0.0, None
        self._do(load)

    def observe(self) -> str:
        return self._do(lambda: self._page.locator("body").aria_snapshot())

    def advance(self, seconds: float) -> None:
        ticks = round((self._time_s + seconds) * 1000) - round(self._time_s * 1000)
        self._time_s += seconds
        if ticks:
            self._change(lambda: self._page.clock.run_for(ticks))

    def act(self, action: str) -> bool:
        if not (commands := _COMMAND.findall(action)):
            return False
        verb, name, text = commands[-1]

        def perform() -> None:
            """A command for something that is no longer there was understood, and does nothing."""
            for role in _CLICKABLE if verb.lower() == "click" else ("textbox",):
                target = self._page.get_by_role(role, name=name, exact=True, disabled=False)  # type: ignore[arg-type]
                if target.count():
                    return target.first.fill(text) if role == "textbox" else target.first.click()
            return None

        self._change(perform)
        return True

    def close(self) -> None:
        self._do(self._driver.stop)
        self._thread.shutdown()

    def _change(self, change: Callable[[], None]) -> None:
        self._do(change)
        outcome = self._do(lambda: self._page.evaluate("document.body.dataset.outcome"))
        if self.passed is None and outcome in ("pass", "fail"):
            self.passed = outcome == "pass"

    def _do(self, work: Callable[[], T]) -> T:
        return self._thread.submit(work).result()
