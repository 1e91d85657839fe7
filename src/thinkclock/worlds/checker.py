"""A check that a world keeps the protocol."""

import math
from collections.abc import Sequence

from thinkclock.core.errors import InputError, listed
from thinkclock.worlds.protocol import World

_FRAMES = 12


def check_world(world: World, actions: Sequence[str] = ()) -> None:
    """Raise InputError at the first rule that `world` breaks. `actions` are some that it takes."""

    def require(holds: bool, rule: str) -> None:
        if not holds:
            raise InputError(f"{type(world).__name__} is not a sound world: {rule}.")

    def story(pieces: int, replies: Sequence[str] = (), looks: int = 1) -> list[object]:
        world.reset(1)
        require(world.passed is None, "reset() must set passed to None")
        seen: list[object] = []
        for frame in range(_FRAMES):
            view = [world.observe() for _ in range(looks)][-1]
            require(isinstance(view, str | None), "observe() must return text or None")
            seen.append(view)
            if replies and view is not None:
                understood = world.act(replies[frame % len(replies)])
                require(isinstance(understood, bool), "act() must return whether it understood")
            for _ in range(pieces if world.passed is None else 0):
                world.advance(world.frame_s / pieces)
            if (passed := world.passed) is not None:
                world.advance(world.frame_s * _FRAMES)
                require(world.passed == passed, "passed must not change once it is set")
                return [*seen, passed]
        return seen

    names = [name for name in vars(World) if not name.startswith("_")]
    lacking = [name for name in names if not hasattr(world, name)]
    require(not lacking, f"it lacks {listed(lacking)}; subclass thinkclock.World for the defaults")
    own = ("reset", "observe", "advance", "act")
    unwritten = [name for name in own if getattr(type(world), name, None) is getattr(World, name)]
    require(not unwritten, f"write its {listed(unwritten)}")
    require(0 < world.frame_s <= world.horizon_s < math.inf, "0 < frame_s <= horizon_s must hold")
    idle = story(1)
    require(story(1) == idle, "the same seed must give the same episode")
    require(story(1, looks=2) == idle, "observe() must not change what is seen")
    require(story(4) == idle, "four short advances must do what one long one does")
    require(story(1, [""]) == idle, "an empty reply must change nothing")
    require(story(1, actions) == story(1, actions), "the same actions must give the same episode")
