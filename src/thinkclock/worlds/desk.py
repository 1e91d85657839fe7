"""A desk where tickets arrive over time, and expire."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

from thinkclock.core.errors import check_range
from thinkclock.core.tasks import Grader, Task
from thinkclock.core.units import TOLERANCE_S
from thinkclock.worlds.protocol import World

PASS_SHARE = 0.8


@dataclass
class Ticket:
    number: int
    task: Task
    arrives_s: float
    expires_s: float
    right: bool | None = None


class Desk(World):
    """A reply answers the ticket that was shown, and is lost if that has expired meanwhile."""

    rules = "Answer each ticket before it expires."
    scenario = "service"

    def __init__(
        self,
        tasks: Sequence[Task],
        grader: Grader,
        tickets: int = 5,
        gap_s: float = 6,
        deadline_s: float = 10,
    ) -> None:
        check_range("--option tickets", tickets, 1, 100_000)
        check_range("--option gap_s", gap_s, 0, 86_400)
        check_range("--option deadline_s", deadline_s, 0.001, 86_400)
        self._tasks, self._grader, self._count, self._gap_s = tasks, grader, tickets, gap_s
        self._deadline_s, self.examples = deadline_s, tasks[0].context
        longest_s = max(task.deadline_s or deadline_s for task in tasks)
        self.horizon_s = max(self.horizon_s, tickets * gap_s * 1.5 + longest_s + 2)

    def reset(self, seed: int) -> None:
        rng, arrives_s = random.Random(seed), 0
        pool = list(self._tasks) * math.ceil(self._count / len(self._tasks))
        self._tickets: list[Ticket] = []
        for number, task in enumerate(rng.sample(pool, self._count), start=1):
            expires_s = arrives_s + (task.deadline_s or self._deadline_s)
            self._tickets.append(Ticket(number, task, arrives_s, expires_s))
            arrives_s += round(self._gap_s * rng.uniform(2 / 3, 4 / 3))
        self._time_s, self.passed = 0.0, None
        self._shown: Ticket | None = None

    def observe(self) -> str | None:
        self._shown = next(iter(self._open()), None)
        return self._shown.task.prompt if self._shown else None

    def glance(self) -> str:
        state = "had expired" if self._shown and self._shown.right is False else "was still open"
        return f"Ticket {self._shown and self._shown.number} {state}; {len(self._open())} open."

    def time_left_s(self) -> float | None:
        return self._shown.expires_s - self._time_s if self._shown else None

    def advance(self, seconds: float) -> None:
        self._time_s += seconds
        for ticket in self._open():
            if self._time_s > ticket.expires_s + TOLERANCE_S:
                self._settle(ticket, right=False)

    def act(self, action: str) -> bool:
        if action.strip() and self._shown and self._shown.right is None:
            self._settle(self._shown, right=self._grader(action, self._shown.task))
        return bool(action.strip())

    def _open(self) -> list[Ticket]:
        now_s = self._time_s + TOLERANCE_S
        return [each for each in self._tickets if each.right is None and each.arrives_s <= now_s]

    def _settle(self, ticket: Ticket, *, right: bool) -> None:
        ticket.right = right
        results, needed = [each.right for each in self._tickets], PASS_SHARE * self._count - 1e-9
        if results.count(True) >= needed or self._count - results.count(False) < needed:
            self.passed = results.count(True) >= needed
