"""MiniWoB++: small web tasks, each with its own timer, from the `miniwob` package."""

from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from thinkclock.core.errors import InputError, check_range, needs_extra, quoted, suggestion
from thinkclock.worlds.web import WebPage
from thinkclock.worlds.web.actions import Mark

_START = """seed => {
  Math.seedrandom(seed);
  core.startEpisodeReal();
  return [core.getUtterance(), core.EPISODE_MAX_TIME];
}"""
_HIDE_SCOREBOARD = "#reward-display, #click-canvas, #sync-task-cover { display: none !important }"
"""Hides the page's aids for human players, which are not in the benchmark's observation."""


def names(**_: Any) -> list[str]:
    """The names of its pages."""
    return sorted(page.stem for page in _folder().glob("*.html"))


class MiniWob(WebPage):
    """One page of MiniWoB++, which is lost when its own timer runs out.

    Its score is the page's reward with no discount for time, and 0 in place of a penalty.

    Args:
        name: The page, such as `click-button`. It is also the scenario.
        observe: As for any page.
        pass_reward: The least reward that passes. The benchmark's own binary reward takes 1.
        options: Those of any page. The legend is on, unless only a screenshot is shown.
    """

    def __init__(
        self, name: str, *, observe: str = "text", pass_reward: float = 1.0, **options: Any
    ) -> None:
        known = names()
        if name not in known:
            raise InputError(
                f"MiniWoB++ has no page {quoted(name)}; name one such as click-button, or all."
                + suggestion(name, known)
            )
        check_range("`options` pass_reward", pass_reward, 0, 1)
        self._pass_reward = pass_reward
        usual: dict[str, Any] = {
            "scenario": name,
            "viewport": "160x210",
            "legend": observe != "screenshot",
        }
        super().__init__(str(_folder() / f"{name}.html"), observe=observe, **(usual | options))

    def _open(self, seed: int) -> None:
        self._stop_clock()
        self._page.goto(self._url)
        self._page.add_style_tag(content=_HIDE_SCOREBOARD)
        utterance, limit_ms = self._page.evaluate(_START, seed)
        # A few pages give the words together with the fields that they were made from.
        self._task = utterance["utterance"] if isinstance(utterance, dict) else utterance
        self._deadline_s = limit_ms / 1000
        self._page.wait_for_function("[...document.images].every(image => image.complete)")

    def _judge(self) -> None:
        """Take the page's raw reward as the score, and set `passed` once the page is done."""
        is_done, reward = self._page.evaluate("[WOB_DONE_GLOBAL, WOB_RAW_REWARD_GLOBAL]")
        self.score = max(float(reward), 0.0)
        if is_done:
            self.passed = reward >= self._pass_reward

    def _read(self) -> tuple[str, dict[str, Mark]]:
        # The benchmark gives the task in words, however the page is shown.
        text, marks = super()._read()
        return f"Task: {self._task}\n\n{text}".strip(), marks


def _folder() -> Path:
    """Where the pages are. The package is not imported, since that loads Selenium."""
    with needs_extra("miniwob"):
        return Path(str(distribution("miniwob").locate_file("miniwob/html/miniwob")))
