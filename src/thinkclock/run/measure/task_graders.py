"""The grader of each of a run's tasks, which may be a model, and whether it can do its job."""

import asyncio
import hashlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from thinkclock.core.budgets import BOXED_PREFIX, JSON_PREFIX, LINE_PREFIX, Budget
from thinkclock.core.chat import Request
from thinkclock.core.errors import InputError, quoted
from thinkclock.core.notices import Notice
from thinkclock.core.records import JudgementRecord
from thinkclock.core.reply import Reply
from thinkclock.core.tasks import (
    AGREE,
    JUDGE_PREFIX,
    FinalAnswer,
    Grade,
    Grader,
    GraderSettings,
    Task,
    UngradedError,
)
from thinkclock.formats.runs.folder import Run
from thinkclock.models.protocol import Call, Control, Model, ModelError, is_bad_request
from thinkclock.models.providers import ModelSpec
from thinkclock.run.failures import Retries, error_text
from thinkclock.run.log import Log
from thinkclock.tasks.graders import (
    is_own_grader,
    load_grader,
    load_grader_of_a_file,
    require_math_verify_for,
)
from thinkclock.tasks.graders.built_in import is_prose, kind_of
from thinkclock.tasks.graders.data import gold_calls
from thinkclock.tasks.graders.judge import judge_request, read_judgement
from thinkclock.tasks.graders.own import GraderFunction, OwnGrader, was_an_object
from thinkclock.thinking.loop import Limits, LoopSettings, ThinkingLoop

_FAILURES_TO_GIVE_UP = 8
"""After this many failed calls in a row, a judge is assumed to be down and is not called again."""
_EMBEDDED_BUDGET = Budget(512)
_EMBEDDED_LIMITS = Limits(Control.CUT, answer_tokens=256)
"""The embedded engine has no limits of its own, short of its context."""


class Judge:
    """A model that says whether answers are right. Whoever makes one closes it.

    Args:
        name: `judge:PROVIDER:NAME`.
        base_url: Its server, if not the provider's usual one.
        rubric: What makes a reply pass, if not the usual.
    """

    def __init__(self, name: str, base_url: str | None, rubric: str | None) -> None:
        self._name = name
        self._rubric = rubric
        try:
            self._spec = ModelSpec(name.removeprefix(JUDGE_PREFIX), base_url)
            self._preview = self._spec.previewer()
        except InputError as error:
            raise _about_the_judge(error) from None
        self._model: Model | None = None
        self._being_asked: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._failures_in_a_row = 0
        self._last_failure = ""

    def check(self, task: Task) -> None:
        """Raise ModelError if it could not be shown a task, such as one with pictures."""
        request = judge_request(FinalAnswer(""), task, self._rubric)
        if not request.is_plain_text:
            self._preview(Call(request))

    async def grade(self, answer: FinalAnswer, task: Task, log: Log) -> Grade:
        """Its verdict, from the run's log if it has given one. Raises UngradedError if it fails."""
        request = judge_request(answer, task, self._rubric)
        asked = json.dumps([self._name, request.messages])
        digest = hashlib.sha256(asked.encode()).hexdigest()
        # Several budgets often give the same answer. The first asks, and the others wait for it.
        async with self._being_asked[digest]:
            if digest not in log.run.judgements:
                grade = await self._ask(request, answer)
                log.append(JudgementRecord(digest, grade.correct, grade.reason))
        judgement = log.run.judgements[digest]
        return Grade(judgement.correct, reason=judgement.reason)

    async def aclose(self) -> None:
        """Release its model, if it was ever called."""
        if self._model is not None:
            await self._model.aclose()

    async def _ask(self, request: Request, answer: FinalAnswer) -> Grade:
        """Call the judge and read its verdict. Raises UngradedError if it fails or is down."""
        if self._failures_in_a_row >= _FAILURES_TO_GIVE_UP:
            raise UngradedError(self._last_failure)
        try:
            reply = await Retries().run(lambda: self._reply_to(request))
        except ModelError as error:
            self._last_failure = f"the judge failed: {error_text(error)}"
            if not is_bad_request(error):
                self._failures_in_a_row += 1
            raise UngradedError(self._last_failure) from None
        except InputError as error:  # its key was refused, or its weights cannot be loaded
            self._last_failure = f"the judge failed: {_about_the_judge(error)}"
            self._failures_in_a_row = _FAILURES_TO_GIVE_UP
            raise UngradedError(self._last_failure) from None

        self._failures_in_a_row = 0
        grade = read_judgement(reply.answer, answer)
        if grade is None or reply.finish == "length":
            raise UngradedError(f"the judge gave no clear verdict: {quoted(reply.answer, 100)}")
        return grade

    async def _reply_to(self, request: Request) -> Reply:
        if self._model is None:
            self._model = self._spec.open()
        if self._spec.embedded:
            return await _EMBEDDED_LIMITS.loop(self._model, request, _EMBEDDED_BUDGET).run()
        return await ThinkingLoop(self._model, request, LoopSettings(default_thinking=True)).run()


def _about_the_judge(error: InputError) -> InputError:
    """A model's InputError, reworded to name the judge's arguments, such as `judge_base_url`."""
    message = str(error).replace("`model`", "`grader`").replace("`base_url`", "`judge_base_url`")
    return InputError(message)


_NEED_THEIR_OWN_KIND_OF_GOLD = ("number", "regex", "json")
_LOOKS_LIKE_A_CALL = re.compile(r"\{|\[.*\w|[\w.]+\(")


def given_grader(grader: str | GraderFunction | None) -> tuple[str | None, OwnGrader | None]:
    """The name of what a user gave as `grader`, and the grader itself if that was a function."""
    if grader is None or isinstance(grader, str):
        return grader, None
    own = OwnGrader(grader)
    return own.name, own


def settings_to_regrade(
    stored: GraderSettings,
    tasks: Sequence[Task],
    name: str | None,
    judge_base_url: str | None,
    rubric: str | None,
) -> GraderSettings:
    """The grader settings for `grade`: those that are given, and else the run's stored ones."""
    name = name or stored.name
    providers = _judge_providers(name, tasks)
    if providers and rubric is None:
        rubric = stored.rubric
    # An address stays with its provider. Dropped, a private conversation would go to that
    # provider's public server; handed to another, that one's key would go to the wrong place.
    if providers & _judge_providers(stored.name, tasks) and judge_base_url is None:
        judge_base_url = stored.judge_base_url
    return GraderSettings(name, judge_base_url, rubric)


def settings_to_measure(
    earlier: Run | None,
    tasks: Sequence[Task],
    default: str,
    name: str | None,
    judge_base_url: str | None,
    rubric: str | None,
) -> GraderSettings:
    """The grader settings for `measure`.

    A resumed run keeps its grader, though its judge may move to another server. A function that
    is given as an object may replace any other function, since its name says little.
    """
    if earlier is None or earlier.grader is None:
        return GraderSettings(name or default, judge_base_url, rubric)
    stored = earlier.grader
    asked = settings_to_regrade(stored, tasks, name, judge_base_url, rubric)
    remedy = f"change that first, without calling its model: thinkclock grade {earlier.path}"
    if was_an_object(asked.name):
        if not is_own_grader(stored.name):
            raise InputError(
                f"{earlier.path} is graded with {stored.name}; change that first, without calling "
                "its model: thinkclock.grade(run, grader)"
            )
    elif asked.name != stored.name:
        raise InputError(
            f'{earlier.path} is graded with {stored.name}; {remedy} `grader="{asked.name}"`'
        )
    if asked.rubric != stored.rubric:
        had = "no rubric" if stored.rubric is None else f"the rubric {quoted(stored.rubric)}"
        raise InputError(f"{earlier.path} is judged by {had}; {remedy} `rubric` ...")
    return asked


def _judge_providers(name: str, tasks: Sequence[Task]) -> set[str]:
    """The providers of the judges among a run's grader and its tasks' own."""
    names = {name, *(task.grader for task in tasks if task.grader is not None)}
    return {each.split(":")[1] for each in names if each.startswith(JUDGE_PREFIX)}


class TaskGraders:
    """Finds the grader for a task: the one in its own `grader` cell, or else the run's.

    Args:
        settings: The run's grader, with the address and the rubric of any judge.
        tasks: The run's tasks.
        own: The run's grader itself, if it is the user's and has been loaded already.

    Attributes:
        judges: The graders that are models, by name.
        functions: All the others but `agree`, which needs nothing to be made.
    """

    def __init__(
        self, settings: GraderSettings, tasks: Sequence[Task], own: OwnGrader | None = None
    ) -> None:
        self.settings = settings
        self.tasks = tasks
        self.judges: dict[str, Judge] = {}
        self.functions: dict[str, Grader] = {} if own is None else {own.name: own}
        self._add(settings.name, named_by=None)
        for task in tasks:
            self._add(self.name_for(task), named_by=task)
        if not self.judges and (settings.judge_base_url or settings.rubric):
            raise InputError(
                '`judge_base_url` and `rubric` are for a judge; add `grader="judge:PROVIDER:NAME"`.'
            )
        if settings.judge_base_url and len(_judge_providers(settings.name, tasks)) > 1:
            raise InputError(
                "`judge_base_url` is one server, and the judges have several providers; use one."
            )

    def name_for(self, task: Task) -> str:
        """The name of a task's grader."""
        return task.grader or self.settings.name

    def fingerprint_for(self, task: Task) -> str | None:
        """A digest that changes with a task's grader, if that is the user's own."""
        grader = self.functions.get(self.name_for(task))
        return grader.fingerprint_for(task) if isinstance(grader, OwnGrader) else None

    @property
    def any_by_agreement(self) -> bool:
        """Whether any task's replies are compared with each other."""
        return any(self.name_for(task) == AGREE for task in self.tasks)

    @property
    def note(self) -> str:
        """A sentence that says how the tasks are graded."""
        return f"Graded by {self.description}."

    @property
    def description(self) -> str:
        """The graders' names, with their counts of tasks if they are several.

        For `auto`, it names what that picks.
        """
        counts = Counter(self._shown_name(task) for task in self.tasks)
        if len(counts) == 1:
            return next(iter(counts))
        return ", ".join(f"{name} ({count:,})" for name, count in counts.most_common())

    @property
    def brief_prefix(self) -> str:
        """The start of a brief answer that suits these graders.

        There is one for the whole run, since a request that is served has no grader to go by.
        """
        kinds = {self._shown_name(task) for task in self.tasks if not task.request.is_structured}
        if kinds <= {"number", "math", "choice"}:
            return BOXED_PREFIX
        if kinds <= {"json", "tool-call"}:
            return JSON_PREFIX
        return LINE_PREFIX

    @property
    def warnings(self) -> list[Notice]:
        """A warning if some gold replies are beyond the default grader."""
        by_default = [task for task in self.tasks if self.name_for(task) == "auto"]
        in_prose = [task for task in by_default if task.has_gold and is_prose(task)]
        if not in_prose:
            return []
        return [Notice("gold_in_prose", tasks=len(in_prose), first=in_prose[0].where)]

    async def check(self) -> None:
        """Refuse a grader that cannot handle its tasks, before any call is paid for."""
        tried = set()
        for task in self.tasks:
            name = self.name_for(task)
            if name in self.judges:
                self._check_judge(name, task)
            if name not in self.functions:
                continue
            if not is_own_grader(name):
                _check_gold(name, task)
            require_math_verify_for(name, task)
            # A user's own grader may be slow or cost money, so one task has to do.
            if name in _NEED_THEIR_OWN_KIND_OF_GOLD or name not in tried:
                await self._try_on_gold(name, task)
                tried.add(name)

    async def aclose(self) -> None:
        """Release the judges."""
        for judge in self.judges.values():
            await judge.aclose()

    def _add(self, name: str, named_by: Task | None) -> None:
        """Load a grader by name, once. One that a task names must be built in, a judge or local."""
        if name == AGREE or name in self.judges or name in self.functions:
            return
        if name.startswith(JUDGE_PREFIX):
            self.judges[name] = Judge(name, self.settings.judge_base_url, self.settings.rubric)
        elif named_by is None:
            self.functions[name] = load_grader(name)
        else:
            self.functions[name] = load_grader_of_a_file(name, f'{named_by.where}, "grader"')

    def _shown_name(self, task: Task) -> str:
        """A task's grader as the user sees it, with `auto` resolved to the grader that it picks."""
        name = self.name_for(task)
        if name == AGREE:
            return "agreement with the most thinking"
        return kind_of(task) if name == "auto" and task.has_gold else name

    def _check_judge(self, name: str, task: Task) -> None:
        try:
            self.judges[name].check(task)
        except ModelError as error:
            raise InputError(f"{task.where} cannot be shown to {name}. {error}") from None

    async def _try_on_gold(self, name: str, task: Task) -> None:
        """Run a grader on a task's gold answer, and raise InputError if it crashes."""
        try:
            await self.functions[name](FinalAnswer(task.answer or "", task.tool_calls), task)
        except Exception as error:  # it may be the user's own code
            if isinstance(error, ValueError) and is_own_grader(name):
                return  # its gold may be a specification, such as "even", and not a sample reply
            raise InputError(
                f"{task.where}: the grader {quoted(name)} fails on its gold answer: "
                f"{_problem(error)}; mend that, or choose another `grader`."
            ) from None


def _problem(error: Exception) -> str:
    """What a grader's error says. A KeyError says only its key, often a column that a row lacks."""
    return repr(error) if isinstance(error, KeyError) else str(error)


def _check_gold(name: str, task: Task) -> None:
    """Refuse a gold answer that is missing, or of the wrong kind for a built-in grader."""
    if not task.has_gold:
        raise _no_gold(task)
    if task.answer is None and name not in ("auto", "tool-call"):
        raise InputError(f"{task.where}: its gold is a tool call; grade it with tool-call.")
    # Plain words, where there are tools, do mean that no tool should be called.
    means_no_call = task.request.tools and not _LOOKS_LIKE_A_CALL.match(task.answer or "")
    if name == "tool-call" and not gold_calls(task) and not means_no_call:
        raise InputError(
            f"{task.where}: the gold {quoted(task.answer)} is no tool call; write "
            '{"name": ..., "arguments": {...}}, or a list of those.'
        )


def _no_gold(task: Task) -> InputError:
    return InputError(
        f'{task.where} has no gold: "answer" is empty or missing. Fill it in, or name the column '
        'that holds it with `columns` answer=THEIRS; or grade without gold, with `grader="agree"` '
        'or `grader="judge:PROVIDER:NAME"`.'
    )
