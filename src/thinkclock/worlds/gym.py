"""Any Gymnasium environment with discrete actions."""

import inspect
import re
from typing import Any

import gymnasium

from thinkclock.core.errors import InputError, check_range
from thinkclock.core.units import TOLERANCE_S
from thinkclock.worlds.protocol import World

_ACTION = re.compile(r"-?\d{1,9}")
_RULES_CHARACTERS = 2500


class GymWorld(World):
    """A step lasts `step_s`, and while the model thinks, each takes `idle_action`.

    An episode passes with a return of `pass_return`: by default the environment's own threshold,
    or else anything above 0. Other options go to `gymnasium.make`.
    """

    def __init__(
        self,
        name: str,
        step_s: float = 1.0,
        idle_action: int | None = None,
        pass_return: float | None = None,
        rules: str | None = None,
        scenario: str = "simulation",
        **options: Any,
    ) -> None:
        check_range("--option step_s", step_s, 1e-6, 86_400)
        try:
            self._env: Any = gymnasium.make(name, **options)
        except gymnasium.error.Error as error:
            raise InputError(f"Gymnasium cannot make {name}: {error}") from None
        if not isinstance(space := self._env.action_space, gymnasium.spaces.Discrete):
            raise InputError(f"{name} has the actions {space}; choose one with discrete actions.")
        self._actions = range(int(space.start), int(space.start + space.n))
        self._idle = self._actions[0] if idle_action is None else idle_action
        check_range("--option idle_action", self._idle, self._actions[0], self._actions[-1])
        spec: Any = self._env.spec
        self._goal = spec.reward_threshold if pass_return is None else pass_return
        self.scenario, self.frame_s = scenario, step_s
        self.horizon_s = step_s * (spec.max_episode_steps or self.horizon_s)
        described = rules or (inspect.getdoc(self._env.unwrapped) or name)[:_RULES_CHARACTERS]
        self.rules = (
            f"{described}\n\nReply with the number of one action, {self._actions[0]} to "
            f"{self._actions[-1]}. Until you do, action {self._idle} is taken every {step_s:g} s."
        )

    def reset(self, seed: int) -> None:
        self._state, _ = self._env.reset(seed=seed)
        self._text: str | None = None
        self._steps, self._time_s, self._return, self.passed = 0, 0.0, 0.0, None

    def observe(self) -> str:
        if self._text is None:
            picture = self._env.render() if self._env.render_mode == "ansi" else None
            self._text = picture or describe(self._state)
        return self._text

    def advance(self, seconds: float) -> None:
        self._time_s += seconds
        while (
            self.passed is None
            and self._steps + 1 <= self._time_s / self.frame_s + 1000 * TOLERANCE_S
        ):
            self._step(self._idle)

    def act(self, action: str) -> bool:
        numbers = _ACTION.findall(action)
        if understood := bool(numbers) and int(numbers[-1]) in self._actions:
            self._step(int(numbers[-1]))
        return understood

    def close(self) -> None:
        self._env.close()

    def _step(self, action: int) -> None:
        self._state, reward, terminated, truncated, _ = self._env.step(action)
        self._steps, self._return, self._text = self._steps + 1, self._return + reward, None
        if terminated or truncated:
            self.passed = bool(
                self._return > 0 if self._goal is None else self._return >= self._goal
            )


def describe(state: Any) -> str:
    if getattr(state, "ndim", 0):
        return f"Observation: {state.astype(float).round(4).tolist()}"
    return f"Observation: {state}"
