"""Any Gymnasium environment with discrete actions, as a world."""

import inspect
import io
import re
from typing import Any

import gymnasium

from thinkclock.core.episodes import Observation, check_observe
from thinkclock.core.errors import InputError, check_range, needs_extra
from thinkclock.core.time import TOLERANCE_S
from thinkclock.worlds.protocol import World

_ACTION = re.compile(r"-?\d{1,9}")
_RULES_CHARACTERS = 2500
"""How much of an environment's docstring the model is told. The rest is mostly for programmers."""
_SHORTEST_STEP_S = 1e-6
_LONGEST_STEP_S = 86_400
_STEP_TOLERANCE = 1000 * TOLERANCE_S
"""The share of a step by which time, summed over many advances, may fall short of it."""
_STEPS_IF_UNLIMITED = 300
_SHOWN_DECIMALS = 4
_PIXEL_DIMENSIONS = 3


class GymWorld(World):
    """An environment that keeps stepping, with an idle action, while the model thinks.

    Its score is its return.

    Args:
        name: The environment's id, such as "CartPole-v1".
        step_s: How long each of its steps lasts.
        idle_action: The action of each step for which no reply has come. By default, the first.
        pass_return: The return with which an episode passes. By default, the environment's own
            threshold, or if it has none, anything above 0.
        rules: What the model is told. By default, the start of the environment's docstring.
        scenario: The name of the group under which its episodes are scored.
        observe: `text`, `screenshot` for the frames that it renders, or `both`.
        options: Keywords for `gymnasium.make`.
    """

    def __init__(
        self,
        name: str,
        step_s: float = 1.0,
        idle_action: int | None = None,
        pass_return: float | None = None,
        rules: str | None = None,
        scenario: str = "simulation",
        observe: str = "text",
        **options: Any,
    ) -> None:
        check_observe(observe)
        self._observe = observe
        if observe != "text":
            options["render_mode"] = "rgb_array"
        check_range("`options` step_s", step_s, _SHORTEST_STEP_S, _LONGEST_STEP_S)
        try:
            self._env: Any = gymnasium.make(name, **options)
        except gymnasium.error.Error as error:
            raise InputError(f"Gymnasium cannot make {name}: {error}") from None

        self._actions = _discrete_actions(self._env, name)
        first_action = self._actions[0]
        last_action = self._actions[-1]
        if idle_action is None:
            idle_action = first_action
        check_range("`options` idle_action", idle_action, first_action, last_action)
        self._idle_action = idle_action

        spec: Any = self._env.spec
        if pass_return is None:
            pass_return = spec.reward_threshold
        self._pass_return = pass_return

        most_steps = spec.max_episode_steps
        if not most_steps:
            most_steps = _STEPS_IF_UNLIMITED
        self.frame_s = step_s
        self.horizon_s = float(step_s * most_steps)
        self.scenario = scenario

        if not rules:
            rules = _own_description(self._env, name)
        self.rules = (
            f"{rules}\n\nReply with the number of one action, {first_action} to {last_action}. "
            f"Until you do, action {idle_action} is taken every {step_s:g} s."
        )

    def reset(self, seed: int) -> None:
        """Reset the environment with this seed."""
        self._state, _ = self._env.reset(seed=seed)
        self._text: str | None = None
        self._steps = 0
        self._time_s = 0.0
        self.score: float = 0.0
        self.passed = None

    def observe(self) -> str | Observation:
        """The environment in text, as a picture, or both."""
        if self._observe == "text":
            return self.glance()
        text = self.glance() if self._observe == "both" else ""
        return Observation(text, [self._picture()])

    def glance(self) -> str:
        """The environment's drawing in text, if it makes one, or else its observation."""
        if self._text is None:  # It is written once a step, however often it is asked for.
            self._text = self._describe()
        return self._text

    def advance(self, seconds: float) -> None:
        """Take the idle action in each step that has ended without one from the model."""
        self._time_s += seconds
        steps_due = int(self._time_s / self.frame_s + _STEP_TOLERANCE)
        while self.passed is None and self._steps < steps_due:
            self._step(self._idle_action)

    def act(self, action: str) -> bool:
        """Take the present step with the last number in the reply, if that is an action."""
        numbers = _ACTION.findall(action)
        if not numbers or int(numbers[-1]) not in self._actions:
            return False
        self._step(int(numbers[-1]))
        return True

    def close(self) -> None:
        """Close the environment."""
        self._env.close()

    def _picture(self) -> bytes:
        with needs_extra("gymnasium"):
            from PIL import Image
        try:
            frame = self._env.render()
        except gymnasium.error.DependencyNotInstalled as error:
            raise InputError(f"Gymnasium cannot draw this environment: {error}") from None
        if frame is None:
            raise InputError("This environment draws no frames; drop `observe`.")
        png = io.BytesIO()
        Image.fromarray(frame).save(png, "PNG")
        return png.getvalue()

    def _describe(self) -> str:
        """The state as text: the ANSI rendering if there is one, or else the observation."""
        if self._observe != "text" and getattr(self._state, "ndim", 0) >= _PIXEL_DIMENSIONS:
            return ""  # the observation is the picture itself
        if self._env.render_mode == "ansi":
            drawing: str | None = self._env.render()
            if drawing:
                return drawing
        return describe(self._state)

    def _step(self, action: int) -> None:
        """Step the environment once, and judge the episode if that ends it."""
        self._state, reward, terminated, truncated, _ = self._env.step(action)
        self._text = None
        self._steps += 1
        self.score += float(reward)
        if not (terminated or truncated):
            return
        if self._pass_return is None:
            self.passed = self.score > 0
        else:
            self.passed = bool(self.score >= self._pass_return)


def describe(state: Any) -> str:
    """An observation as text. An array's numbers are rounded, since each digit costs tokens."""
    is_array = getattr(state, "ndim", 0) > 0
    if is_array:
        return f"Observation: {state.astype(float).round(_SHOWN_DECIMALS).tolist()}"
    return f"Observation: {state}"


def _discrete_actions(env: Any, name: str) -> range:
    """The numbers of an environment's actions. One with any other kind of action is refused."""
    space = env.action_space
    if not isinstance(space, gymnasium.spaces.Discrete):
        raise InputError(f"{name} has the actions {space}; choose one with discrete actions.")
    return range(int(space.start), int(space.start + space.n))


def _own_description(env: Any, name: str) -> str:
    """The start of an environment's docstring, or its name if it has none."""
    docstring = inspect.getdoc(env.unwrapped)
    if not docstring:
        return name
    return docstring[:_RULES_CHARACTERS]
