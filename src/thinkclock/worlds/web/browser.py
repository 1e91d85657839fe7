"""One Chromium process, which may crash or hang without taking the run with it."""

import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

import psutil
from playwright.sync_api import Browser as PlaywrightBrowser
from playwright.sync_api import Error, Page, Playwright, sync_playwright

from thinkclock.core.errors import InputError
from thinkclock.worlds.protocol import WorldError

T = TypeVar("T")

NO_TIMEOUT = 0
"""For Playwright's own waits, since `Browser.call` sets the limit."""
_LAUNCH_S = 120
"""A cold start on a busy machine takes far longer than anything that a page is asked."""
_ARGUMENTS = ["--disable-smooth-scrolling"]
"""A smooth scroll takes real time, which the world's clock does not control."""


class Browser:
    """Chromium, started on first use and driven from a thread of its own.

    Playwright's blocking interface needs a thread with no event loop. That also leaves the caller
    free to give up on a call that never returns.

    Args:
        hang_s: The real time after which a call is taken to hang.
    """

    def __init__(self, hang_s: float) -> None:
        self._hang_s = hang_s
        self._thread = ThreadPoolExecutor(1)
        self._driver: Playwright | None = None
        self._chromium: PlaywrightBrowser | None = None
        self._process: psutil.Process | None = None

    def call(self, work: Callable[[], T], extra_s: float = 0) -> T:
        """Do some work with Playwright, and wait for its result.

        Args:
            work: What to do.
            extra_s: How much longer than usual it may take.

        Raises:
            WorldError: The browser crashed or hung, or the page failed.
        """
        limit_s = self._hang_s + extra_s
        try:
            return self._thread.submit(work).result(limit_s)
        except TimeoutError:
            self._kill()
            raise WorldError(f"the browser hung for {limit_s:g} s, and was stopped") from None
        except Error as error:
            raise WorldError(f"the browser failed: {first_line(error)}") from None

    def new_page(self, width: int, height: int) -> Page:
        """A blank page in place of the last, with no cookie or storage left from it."""

        def replace_page() -> Page:
            if self._chromium is None:
                self._chromium = self._launch()
            for context in self._chromium.contexts:
                context.close()
            page = self._chromium.new_page(viewport={"width": width, "height": height})
            page.set_default_timeout(NO_TIMEOUT)
            return page

        return self.call(replace_page, _LAUNCH_S)

    def close(self) -> None:
        """Leave no process behind. Chromium is asked first, so that it clears up its files."""
        if self._chromium is not None:
            with suppress(WorldError):
                self.call(self._chromium.close)
        self._kill()
        if self._driver is not None:
            with suppress(WorldError):
                self.call(self._driver.stop)
            self._driver = None
        self._thread.shutdown(wait=False)

    def _launch(self) -> PlaywrightBrowser:
        """Start Chromium, and note its process so that a hung one can be killed."""
        if self._driver is None:
            self._driver = sync_playwright().start()
        installed = shutil.which("chromium")  # With None, Playwright uses the one it installed.
        try:
            chromium = self._driver.chromium.launch(executable_path=installed, args=_ARGUMENTS)
        except Error as error:
            if "Executable doesn't exist" not in error.message:
                raise
            raise InputError(
                "A web page needs Chromium; run: playwright install chromium"
            ) from None
        processes = chromium.new_browser_cdp_session().send("SystemInfo.getProcessInfo")
        main = next(each for each in processes["processInfo"] if each["type"] == "browser")
        self._process = psutil.Process(main["id"])
        return chromium

    def _kill(self) -> None:
        """End Chromium with its renderers. Any call that is waiting for them then fails."""
        process = self._process
        self._process = None
        self._chromium = None
        if process is None:
            return
        with suppress(psutil.NoSuchProcess):
            for each in [process, *process.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    each.kill()


def first_line(error: Error) -> str:
    """Playwright's message, without the log of its attempts."""
    return error.message.partition("\n")[0]
