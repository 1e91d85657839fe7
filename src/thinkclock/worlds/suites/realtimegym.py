"""RealtimeGym: Freeway, Snake and Overcooked, at three levels, from a clone of its repository."""

import io
import re
import tempfile
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from typing import Any

from thinkclock.core.errors import (
    InputError,
    check_range,
    check_switch,
    listed,
    needs_extra,
    quoted,
    suggestion,
)
from thinkclock.core.tasks import up_to_closing_brace
from thinkclock.core.time import TOLERANCE_S
from thinkclock.worlds.protocol import World
from thinkclock.worlds.suites import checkout_at, import_from

_REWARD_BOUNDS = {"freeway": (0, 89), "snake": (-1, 15), "overcooked": (0, 56)}
"""The rewards that score 0 and 1. The benchmark's code has none; see docs/research.md."""
_LEVELS = ("easy", "medium", "hard")
_TURNS = 100


def names(**_: Any) -> list[str]:
    """The name of each game at each level."""
    return [f"{game}-{level}" for game in _REWARD_BOUNDS for level in _LEVELS]


class RealtimeGym(World):
    """One game. A turn is a second, so the benchmark's 8,192 tokens a step is `token:8192`.

    At the end of each turn the game takes the action that has landed in it, or else its default.

    Args:
        name: A game and a level, as `snake-hard` or as the benchmark's own `Snake-v2`. A game
            alone is at its easy level.
        path: The clone.
        normalised: Whether the score is the reward on the paper's scale of 0 to 1, or as it is.
        pass_score: The normalised score that passes. The benchmark itself has no pass mark.
    """

    rules = "A turn of this game lasts one second."
    horizon_s = float(_TURNS)
    own_seeds = range(8)

    def __init__(
        self, name: str, path: str = "", normalised: bool = True, pass_score: float = 0.5
    ) -> None:
        check_range("`options` pass_score", pass_score, 0, 1)
        check_switch("`options` normalised", normalised)
        self._game, level = _game_and_level(name)
        self._env_id = f"{self._game.capitalize()}-v{_LEVELS.index(level)}"
        self.scenario = f"{self._game}-{level}"
        self._normalised = normalised
        self._pass_score = pass_score
        self._takes_plans = False

        source = checkout_at(path, "SALT-NLP/RealtimeGym", "src/realtimegym") / "src"
        with needs_extra("realtimegym"), _silenced():
            self._benchmark = import_from(source, "realtimegym")
            self._prompts = import_from(source, f"realtimegym.prompts.{self._game}")
            import_from(source, f"realtimegym.environments.{self._game}")

    def reset(self, seed: int) -> None:
        """Start the benchmark's instance of this number."""
        # Overcooked makes a folder for drawings wherever it is started.
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch), _silenced():
            try:
                self._env, _, _ = self._benchmark.make(self._env_id, seed=seed)
            except (AssertionError, KeyError):
                if seed in self.own_seeds:
                    raise
                raise InputError(
                    f"`world_seeds`: {self._env_id} has no seed {seed}; use 0 to 7."
                ) from None
            self._state, _ = self._env.reset()
        self._time_s = 0.0
        self._turn = 0
        self._turn_shown = 0
        self._coming: deque[str] = deque()
        self.passed = None
        self.score = None

    def observe(self) -> str | None:
        """The benchmark's prompt for a reactive agent, or for a planning one."""
        if self.passed is not None:
            return None
        self._turn_shown = self._turn
        prompt: str = self._prompt("planning" if self._takes_plans else "reactive")
        return prompt

    def glance(self) -> str | None:
        """The board, as the benchmark draws it in text."""
        board: str | None = self._state.get("state_string")
        return board

    def time_left_s(self) -> float:
        """The rest of this turn. After the last there is none."""
        return min(self._turn + 1, _TURNS) - self._time_s

    def advance(self, seconds: float) -> None:
        """Play each turn that has ended."""
        self._time_s += seconds
        while self.passed is None and self._turn + 1 <= self._time_s + TOLERANCE_S:
            self._step(self._coming.popleft() if self._coming else self._prompts.DEFAULT_ACTION)

    def act(self, action: str) -> bool:
        """Take the letters in the reply's last box, for this turn or as a plan from it on."""
        letters = re.sub(f"[^{self._prompts.ALL_ACTIONS}]", "", _boxed(action))
        if not letters:
            return False
        if not self._takes_plans:
            self._coming = deque([letters])  # as one action: the game ignores "UD"
        elif self._game == "overcooked":
            self._coming = deque(letters)
        else:
            # As in the benchmark, the moves for turns that passed during the thinking are skipped.
            self._coming = deque(letters[self._turn - self._turn_shown :])
        return True

    def take_plans(self) -> None:
        """See `PlannedWorld`."""
        self._takes_plans = True

    def planner_prompt(self) -> str:
        """See `PlannedWorld`."""
        prompt: str = self._prompt("agile")["planning"]
        return prompt

    def with_notes(self, seen: str, notes: str, planned_s: float) -> str:
        """See `PlannedWorld`. The heading is the one that the benchmark's prompts refer to."""
        heading = rf"**Guidance from a Previous Thinking Model:** Turn \( t_1 = {planned_s:g} \)"
        return seen + "".join(f"> {line.strip()}\n" for line in [heading, *notes.split("\n")])

    def _prompt(self, mode: str) -> Any:
        return self._prompts.state_to_description(self._state["state"], mode=mode)

    def _step(self, action: str) -> None:
        """Play one turn, and set the score and `passed` if that ends the game."""
        with _silenced():
            self._state, is_done, reward, _ = self._env.step(action)
        self._turn += 1
        if not is_done:
            return
        lowest, highest = _REWARD_BOUNDS[self._game]
        share = (float(reward) - lowest) / (highest - lowest)
        self.score = share if self._normalised else float(reward)
        self.passed = share >= self._pass_score


def _game_and_level(name: str) -> tuple[str, str]:
    """The two parts of a name.

    >>> _game_and_level("Snake-v2"), _game_and_level("freeway")
    (('snake', 'hard'), ('freeway', 'easy'))
    """
    game, _, level = name.lower().partition("-")
    by_version = {f"v{number}": each for number, each in enumerate(_LEVELS)}
    level = by_version.get(level, level or _LEVELS[0])
    if game not in _REWARD_BOUNDS or level not in _LEVELS:
        raise InputError(
            f"RealtimeGym has no game {quoted(name)}; use all, or one of {listed(names())}."
            + suggestion(name, names())
        )
    return game, level


def _boxed(reply: str) -> str:
    """What the benchmark reads of a reply: its last box, or with none, its last code block."""
    _, opening, rest = reply.rpartition("oxed{")  # the \b of \boxed often arrives as a backspace
    if opening:
        content = up_to_closing_brace(rest)
        return rest if content is None else content
    blocks: list[str] = re.findall(r"```(.*?)```", reply, re.DOTALL)
    return blocks[-1] if blocks else ""


@contextmanager
def _silenced() -> Iterator[None]:
    """Suppress the benchmark's prints and warnings, which would corrupt our JSON output."""
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
