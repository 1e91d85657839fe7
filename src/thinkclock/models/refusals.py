"""Settings that a model turns out to refuse, and the nearest ones that it takes.

Models of one provider differ in which efforts they have and in whether their thinking can be
turned off, and new ones come monthly. So this is learnt from their errors, not listed by name.
"""

import logging
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from collections.abc import Set as AbstractSet
from typing import TypeAlias, TypeVar

from thinkclock.core.budgets import Budget
from thinkclock.core.notices import Notice
from thinkclock.models.protocol import ModelError

Body = TypeVar("Body")
Response = TypeVar("Response")
Settings: TypeAlias = AbstractSet[str]

NO_EFFORT = "none"
ANY_EFFORT = "a reasoning effort"
FOREIGN_THINKING = "thinking that another model has signed"

_RISING = (NO_EFFORT, "minimal", "low", "medium", "high")
_FALLING = ("max", "xhigh", "high")
EFFORT_SIGNS = {
    effort: rf"\b{effort}\W+is not supported|does not support (effort level)?\W+{effort}\b"
    for effort in (*_RISING[:-1], *_FALLING[:-1])
}
EFFORT_SIGNS[NO_EFFORT] += "|reasoning is mandatory"  # OpenRouter
EFFORT_SIGNS[ANY_EFFORT] = (
    r"(unsupported parameter|unknown parameter|unrecognized request argument)"
    r"[\w ]*\W+reasoning([._]effort)?\W\W"
)
_STATUSES = (400, 404, 422)
"""OpenAI answers 404 for an item of the history that it does not know."""

_log = logging.getLogger("thinkclock")


def nearest_effort(budget: Budget, refused: Settings) -> str | None:
    """The effort to send for a budget; None if there is none to send. Off means the least.

    >>> nearest_effort(Budget(0), {"none", "minimal"}), nearest_effort(Budget(label="max"), {"max"})
    ('low', 'xhigh')
    """
    if budget.is_off and ANY_EFFORT in refused:
        return None  # the model does not think
    wanted = NO_EFFORT if budget.is_off else budget.label
    for ladder in (_RISING, _FALLING):
        if wanted in ladder:
            return next(each for each in ladder[ladder.index(wanted) :] if each not in refused)
    return wanted


class Refusals:
    """What one model has refused.

    Args:
        model: Its name, for a warning.
        signs: For each setting, a pattern of the error with which it is refused.
        known: The settings that it is known to refuse.

    Attributes:
        known: Those, and the ones that have been learnt.
    """

    def __init__(self, model: str, signs: Mapping[str, str], known: Iterable[str] = ()) -> None:
        self._model = model
        self._signs = signs
        self.known = frozenset(known)

    async def send(
        self, build: Callable[[Settings], Body], send: Callable[[Body], Awaitable[Response]]
    ) -> Response:
        """Send a body; and after each refusal, one that is built without the setting at fault."""
        refused = self.known
        body = build(refused)
        while True:
            try:
                response = await send(body)
            except ModelError as error:
                blamed = (each for each in self._named_in(error) if build(refused | {each}) != body)
                setting = next(blamed, None)
                if setting is None:
                    raise
                refused |= {setting}
                body = build(refused)
            else:
                # Only a success proves the blame: an error may just echo what one caller wrote.
                self._remember(refused - {FOREIGN_THINKING})
                return response

    def _named_in(self, error: ModelError) -> list[str]:
        if error.status not in _STATUSES:
            return []
        flags = re.IGNORECASE | re.DOTALL
        return [each for each, sign in self._signs.items() if re.search(sign, str(error), flags)]

    def _remember(self, refused: Settings) -> None:
        for setting in sorted(refused - self.known):
            _log.warning(Notice("setting_refused", model=self._model, setting=setting))
        self.known |= refused
