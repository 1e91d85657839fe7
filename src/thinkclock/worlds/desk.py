"""A desk where tickets arrive over time, and expire."""

import math
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from thinkclock.core.errors import InputError, check_range
from thinkclock.core.tasks import FinalAnswer, Grader, Task
from thinkclock.core.time import TOLERANCE_S
from thinkclock.worlds.protocol import World

PASS_SHARE = 0.8
"""The part of its tickets that an episode has to get right."""
_DAY_S = 86_400


def check_tickets(tasks: Sequence[Task]) -> None:
    """Refuse tasks of which a desk would drop a part: it shows one prompt, and takes one text."""
    for task in tasks:
        request = task.request
        shares_examples = request.messages[:-1] == tasks[0].request.messages[:-1]
        if not (request.is_plain_text and shares_examples) or task.grader is not None:
            raise InputError(
                f"{task.where} is no ticket for a desk, which takes text prompts with one grader "
                "and the same earlier messages; simplify it, or use measure."
            )
        if task.answer is None:
            raise InputError(f'{task.where}: "answer" is empty or missing; a desk needs one.')


@runtime_checkable
class GradedWorld(Protocol):
    """A world whose actions a grader judges. That may be slow, so it is kept out of `act`."""

    grading_s: float
    """The real time that `grade` has taken."""

    async def grade(self) -> None:
        """Judge the actions since the last call. No clock charges for the time that it takes."""
        ...


@dataclass
class Ticket:
    """A task at the desk.

    Attributes:
        number: Its place in the order of arrival, from 1.
        task: What it asks.
        arrives_s: When it opens.
        expires_s: When it is lost, unless it has been answered.
        reply: The answer that it got in time, if any.
        right: Whether that was right; False too if it expired, and None until either is known.
    """

    number: int
    task: Task
    arrives_s: float
    expires_s: float
    reply: str | None = None
    right: bool | None = None

    @property
    def is_unanswered(self) -> bool:
        """Whether it has neither got a reply nor expired."""
        return self.reply is None and self.right is None


class Desk(World):
    """Tickets are shown oldest first. A reply is lost if its ticket has expired meanwhile.

    Args:
        tasks: What the tickets are drawn from.
        grader: What judges the replies.
        tickets: How many come in an episode.
        gap_s: The mean time between two.
        deadline_s: How long a ticket stays open, if its task has no deadline of its own.
    """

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
        check_range("`options` tickets", tickets, 1, 100_000)
        check_range("`options` gap_s", gap_s, 0, _DAY_S)
        check_range("`options` deadline_s", deadline_s, 0.001, _DAY_S)
        self._tasks = tasks
        self._grader = grader
        self.grading_s = 0.0
        self._count = tickets
        self._gap_s = gap_s
        self._deadline_s = deadline_s
        self.examples = tasks[0].request.messages[:-1]
        # Long enough for the last ticket to arrive and expire, however the gaps are drawn.
        longest_s = max(self._open_for_s(task) for task in tasks)
        self.horizon_s = max(self.horizon_s, tickets * gap_s * 1.5 + longest_s + 2)

    def reset(self, seed: int) -> None:
        rng = random.Random(seed)
        # A task comes twice only if there are more tickets than tasks.
        pool = list(self._tasks) * math.ceil(self._count / len(self._tasks))
        self._tickets: list[Ticket] = []
        arrives_s = 0
        for number, task in enumerate(rng.sample(pool, self._count), start=1):
            expires_s = arrives_s + self._open_for_s(task)
            self._tickets.append(Ticket(number, task, arrives_s, expires_s))
            arrives_s += round(self._gap_s * rng.uniform(2 / 3, 4 / 3))
        self._time_s = 0.0
        self._shown: Ticket | None = None
        self.passed = None

    def observe(self) -> str | None:
        self._shown = next(iter(self._open_tickets()), None)
        return None if self._shown is None else self._shown.task.request.prompt

    def glance(self) -> str:
        waiting = len(self._open_tickets())
        if self._shown is None:
            return f"No ticket was shown; {waiting} open."
        state = "had expired" if self._shown.right is False else "was still open"
        return f"Ticket {self._shown.number} {state}; {waiting} open."

    def time_left_s(self) -> float | None:
        return None if self._shown is None else self._shown.expires_s - self._time_s

    def advance(self, seconds: float) -> None:
        self._time_s += seconds
        for ticket in self._open_tickets():
            if self._time_s > ticket.expires_s + TOLERANCE_S:
                self._settle(ticket, right=False)

    def act(self, action: str) -> bool:
        if not action.strip():
            return False
        if self._shown is not None and self._shown.is_unanswered:
            self._shown.reply = action
        return True

    async def grade(self) -> None:
        """Judge the replies that have come since the last call."""
        for ticket in self._tickets:
            if ticket.reply is not None and ticket.right is None:
                started_s = time.perf_counter()
                grade = await self._grader(FinalAnswer(ticket.reply), ticket.task)
                self.grading_s += time.perf_counter() - started_s
                self._settle(ticket, right=grade.correct)

    def explain_mistake(self) -> str | None:
        ticket = self._shown
        if ticket is None or ticket.right is not False:
            return None
        fault = "expired before its reply" if ticket.reply is None else "got a wrong answer"
        expected = "" if ticket.task.answer is None else f" Expected: {ticket.task.answer}"
        return f"Ticket {ticket.number} {fault}.{expected}"

    @property
    def lost_most_by_expiry(self) -> bool:
        """Whether more of its lost tickets expired than were answered wrongly."""
        lost = [ticket for ticket in self._tickets if ticket.right is False]
        return 2 * sum(ticket.reply is None for ticket in lost) > len(lost)

    def _open_for_s(self, task: Task) -> float:
        return self._deadline_s if task.deadline_s is None else task.deadline_s

    def _open_tickets(self) -> list[Ticket]:
        now_s = self._time_s + TOLERANCE_S
        return [each for each in self._tickets if each.is_unanswered and each.arrives_s <= now_s]

    def _settle(self, ticket: Ticket, *, right: bool) -> None:
        """Close a ticket, and the episode too if no other ticket can change its result."""
        ticket.right = right
        results = [each.right for each in self._tickets]
        needed = PASS_SHARE * self._count - 1e-9  # 0.8 * 15 is a hair above 12
        if results.count(True) >= needed:
            self.passed = True
        elif self._count - results.count(False) < needed:
            self.passed = False
