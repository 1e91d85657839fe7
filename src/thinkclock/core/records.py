"""What a run stores, declared field by field.

These classes are the file format: a field's name here is its key in the file, and nothing else
in the code is. To add a fact, add a field with a default, so that older files still open.
Budgets are stored as `Budget.value`, and moments as seconds since 1970.

A field that a record shares with the class that it stores, such as `Task`, `Reply` or `Usage`, is
described there. `make reference` gathers both into the manual.
"""

from enum import StrEnum
from typing import Annotated, Any, NamedTuple, TypeAlias

from msgspec import UNSET, Meta, Struct

from thinkclock.core.budgets import Budget
from thinkclock.core.chat import Json, ToolCall
from thinkclock.core.tasks import TaskKey

GRADING_RULES = 3
"""The version of the built-in graders. Raise it when their verdicts change, to force a regrade."""

FORMAT = "thinkclock.request"
FEEDBACK_FORMAT = "thinkclock.feedback"
VERSION = 1
"""That of a request's line in the log, and of a line of feedback."""
LONGEST_ID = 200
GAVE_UP_S = 0.15
"""A caller that leaves later than this before its deadline is taken to have timed out."""

_Seconds = Annotated[float, Meta(ge=0)]

INVALID = "invalid"
"""The outcome of a request that the proxy or the server refused as badly made or not allowed."""
ABANDONED = "abandoned"
"""The outcome of a request whose client disconnected, or was dropped, before the answer ended."""


class Arm(StrEnum):
    """How the proxy treats a request."""

    GOVERNED = "governed"
    CONTROL = "control"
    """It is passed through, for the governed ones to be compared with."""
    SHADOW = "shadow"
    """It is passed through, with a forecast of what governing would have done."""


class AttemptKey(NamedTuple):
    """Uniquely identifies one attempt at one task."""

    scenario: str | None
    task: str
    attempt: int


class TrialKey(NamedTuple):
    """Tells one trial from every other. Only an episode has a `played_clock`."""

    scenario: str | None
    task: str
    attempt: int
    budget: int | str
    played_clock: str | None = None
    ending: str | None = None

    @property
    def whole_budget(self) -> Budget:
        """Its budget, with its ending."""
        return Budget.parse(self.budget, "A stored trial").with_ending(self.ending)


class RunConfig(Struct, kw_only=True, frozen=True):
    """The settings that a run was made with. They are the arguments of `measure` and `play`.

    Attributes:
        model: `PROVIDER:NAME`; for a model that was given as an object, `own:NAME`.
        base_url: The server's address, if not the provider's usual one.
        budget_field: Where the server takes a number of thinking tokens.
        precision: The type of an embedded model's weights.
        temperature: The sampling temperature, if not the model's own.
        seed: What the tasks and the sampling were seeded with.
        answer_prefix: The words with which a forced answer starts.
        answer_tokens: The answer's own cap.
        max_thinking: The cap on thinking under `unlimited` and effort labels.
        task_source: The file or the family that the tasks came from; None for Python objects.
        grader: The grader that the run began with.
        judge_base_url: The server of that grader, if it is a judge.
        rubric: What that judge was to ask of a reply.
        world: The worlds that were played. Only a run of episodes has this and what follows.
        options: What their constructors were given.
        agent: `reactive`, `governed`, `planning` or `dual`.
        policy: A governed agent's policy, whole.
        quick_budget: The budget of a dual agent's quick calls.
        ticket_grader: The grader of a desk's tickets.
        ticket_grader_fingerprint: A digest of that grader's code, if it is the user's own.
        history: How many earlier turns the model was shown.
        history_pictures: How many of their pictures it was shown.
    """

    model: str
    base_url: str | None = None
    budget_field: str | None = None
    precision: str | None = None
    temperature: float | None = None
    seed: int
    answer_prefix: str
    answer_tokens: int
    max_thinking: int

    # Only for `measure`
    task_source: str | None = None
    grader: str | None = None
    judge_base_url: str | None = None
    rubric: str | None = None

    # Only for `play`
    world: str | None = None
    options: dict[str, Any] | None = None
    agent: str | None = None
    policy: dict[str, Any] | None = None
    quick_budget: int | str | None = None
    ticket_grader: str | None = None
    ticket_grader_fingerprint: str | None = None
    history: int = 0
    history_pictures: int | None = None


class ToolCallRecord(Struct, kw_only=True):
    """A call of a tool."""

    name: str
    arguments: str
    id: str | None = None

    @classmethod
    def of_call(cls, call: ToolCall) -> "ToolCallRecord":
        return cls(name=call.name, arguments=call.arguments, id=call.id)

    def as_call(self) -> ToolCall:
        return ToolCall(self.name, self.arguments, self.id)


class TaskRecord(Struct, kw_only=True, omit_defaults=True):
    """A task: a request, with what a grader needs to judge the reply."""

    id: str
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    response_format: dict[str, Any] | None = None
    answer: str | None
    scenario: str | None = None
    deadline_s: float | None = None
    tool_calls: tuple[ToolCallRecord, ...] = ()
    choices: tuple[str, ...] = ()
    answer_is_list: bool = False
    grader: str | None = None
    row: dict[str, Any] | None = None


class JobRecord(Struct, kw_only=True, tag_field="type"):
    """A line of the log that a job made, with where it was made.

    Attributes:
        concurrency: How many jobs were calling the model at once.
        host: The machine that made the calls.
        hardware: What that machine is; for the embedded model, what the model ran on.
        short_of_cpu: Whether the process that made the calls fell behind in reading them.
    """

    concurrency: int = 1
    host: str = ""
    hardware: str = ""
    short_of_cpu: bool = False


class NoticeRecord(Struct):
    """A warning, as a result's `notices` gives it.

    Attributes:
        code: Its kind.
        figures: The values that its sentence needs.
    """

    code: str
    figures: Json


class CheckRecord(JobRecord, kw_only=True, tag="check"):
    """The result of the check before a run: the control that works for these budgets.

    Attributes:
        control: `cut`, `budget` or `effort`.
        budgets: The budgets that it was made for.
        warnings: What it found amiss, as sentences. Only earlier releases store any, and they
            need the key.
        notices: What it found amiss, each as a `code` and its `figures`.
        prefill: How answers are forced, if the check had several ways to choose from.
        endings: The endings that it was made for.
        brief_prefix: The words with which the run's brief answers start, once it has endings.
        has_switch: Whether the model's own switch turns its thinking off for those endings.
        can_probe: Whether the server gives a probe's confidence; None if that was not asked.
        upstream_model: What the server itself called the model.
        fingerprint: The server's `system_fingerprint`.
    """

    control: str
    budgets: list[int | str]
    warnings: list[str]
    notices: tuple[NoticeRecord, ...] = ()
    prefill: str | None = None
    endings: tuple[str, ...] = ()
    brief_prefix: str | None = None
    has_switch: bool = False
    can_probe: bool | None = None
    upstream_model: str | None = None
    fingerprint: str | None = None


class AttemptRecord(JobRecord, kw_only=True):
    """What traces, trials and episodes share: the attempt that they belong to.

    Attributes:
        scenario: The task's scenario.
        task: The task's id.
        attempt: Which attempt at that task it is, from 0.
    """

    scenario: str | None
    task: str
    attempt: int

    @property
    def task_key(self) -> TaskKey:
        return self.scenario, self.task

    @property
    def attempt_key(self) -> AttemptKey:
        return AttemptKey(self.scenario, self.task, self.attempt)


class SequelRecord(Struct, kw_only=True):
    """What followed a trace, when nothing hung up on its call.

    Attributes:
        first_answer_seconds: When the answer began; None if the call ended without one.
    """

    answer: str
    fields: dict[str, Any]
    finish: str
    prompt_tokens: int | None
    cached_tokens: int | None
    thinking_tokens: int | None
    output_tokens: int | None
    first_answer_seconds: float | None
    seconds: float


class TraceRecord(AttemptRecord, kw_only=True, tag="trace"):
    """An attempt's thinking, stored once for all the budgets that are cut from it.

    Attributes:
        started_at: When its call was made. Trials name the trace by this.
        cap: The tokens at which it would have been cut off.
        tokens: The tokens that it has.
        complete: Whether the model ended it by itself, so that no higher cap would add to it.
        estimated: Whether its tokens were counted as one to a chunk.
        text: The thinking.
        chunks: The length, tokens and time of each chunk, as three rows of little-endian 32-bit
            integers, compressed by zlib. A time is the microseconds since the chunk before.
        sequel: What followed, such as the model's own answer, unless the cap cut it off.
        prompt_tokens: The tokens that its call read, if the server said so at the start.
        cached_tokens: Those of them that came from the server's cache, if it said so then.
        retries: How many calls failed before this one.
        waited_s: The time that those took, with the pauses between them.
    """

    started_at: float
    cap: int
    tokens: int
    complete: bool
    estimated: bool
    text: str
    chunks: bytes
    sequel: SequelRecord | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    retries: int = 0
    waited_s: float = 0.0


class TracePrefix(Struct, kw_only=True):
    """The start of a stored trace: the part of it that one trial thought.

    Attributes:
        started_at: That of the trace.
        characters: How much of its text the trial has.
        seconds: When the last of that text had come.
    """

    started_at: float
    characters: int
    seconds: float


class Verdict(Struct, kw_only=True, omit_defaults=True):
    """What a grader made of a trial.

    Attributes:
        correct: Whether the answer is right; None if the grader could not say.
        answered: Whether there was an answer at all.
        by: `agree`, or the name of a judge, if that is its grader.
        extracted: What the grader took the reply to be saying.
        found: False if it looked for an answer of the right kind, and the reply has none.
        reason: Why, in a judge's words; or which reply it was compared with.
        grader_error: How the grader's own code failed. The trial counts as an error.
        ungraded: Why there is no verdict yet. The trial is left out until there is one.
        fingerprint: For a grader of the user's own, a digest of its code and of the task's row.
            The trial is graded again when that changes.
        ambiguous: Whether it failed because it can be read in two ways, or offers two answers.
    """

    correct: bool | None
    answered: bool | None = None
    by: str | None = None
    extracted: str | None = None
    found: bool = True
    reason: str | None = None
    grader_error: str | None = None
    ungraded: str | None = None
    fingerprint: str | None = None
    ambiguous: bool = False


class TrialRecord(AttemptRecord, kw_only=True, tag="trial"):
    """One attempt at one task under one budget.

    Attributes:
        budget: The thinking that it was allowed.
        ending: `brief` or `full`, if one was chosen.
        deadline: The task's own, in seconds.
        error: Why there is no reply, if there is none.
        server_failed: Whether that error was the server's fault, and not this request's.
        started_at: When its first call was made.
        retries: How many calls failed before the one that counts.
        waited_s: The time that those took, which is no part of `seconds`.
        composed: Whether its times are a shared trace's, plus those of a forced answer.
        from_trace: The part of a shared trace with which its thinking starts.
        thinking: The rest of its thinking.
        answer_probabilities: That of each token of a brief answer, if the server gave them.
        tool_calls: The tools that the model called.
        first_token_seconds: When the first token came, of thinking or of the answer.
        first_answer_seconds: When the first token of the answer came.
        verdict: The latest verdict on it. Grading comes later, so this is written as None and
            filled in from the grade records.
    """

    budget: int | str
    ending: str | None = None
    deadline: float | None = None
    error: str | None = None
    server_failed: bool = False
    started_at: float | None = None
    retries: int = 0
    waited_s: float = 0.0
    composed: bool = False
    from_trace: TracePrefix | None = None
    thinking: str = ""
    answer: str = ""
    answer_probabilities: tuple[float, ...] = ()
    tool_calls: tuple[ToolCallRecord, ...] = ()
    finish: str | None = None
    forced: bool = False
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    thinking_tokens: int | None = None
    output_tokens: int | None = None
    thinking_estimated: bool = False
    first_token_seconds: float | None = None
    first_answer_seconds: float | None = None
    seconds: float | None = None
    verdict: Verdict | None = None

    @property
    def key(self) -> TrialKey:
        return TrialKey(self.scenario, self.task, self.attempt, self.budget, ending=self.ending)


class ProbeRecord(TrialRecord, kw_only=True, tag="probe"):
    """A brief answer that was forced from a stored trace, at the end of a step or of the trace.

    It is graded like a trial, whose `budget` is the thinking up to that place.

    Attributes:
        confidence: How sure the model was of it, if the server said.
        form: `prose`; or `schema` or `tools`, for which it is the whole JSON or tool call.
    """

    confidence: float | None = None
    form: str = "prose"

    @property
    def key(self) -> TrialKey:
        return probe_key(self.attempt_key, self.budget)


def probe_key(attempt: AttemptKey, thinking_tokens: int | str) -> TrialKey:
    """The key of a probe. Its `ending` is "probe", so it never collides with a trial's key."""
    return TrialKey(*attempt, budget=thinking_tokens, ending="probe")


class TurnRecord(Struct, kw_only=True):
    """One decision in an episode. Its times are the world's.

    Attributes:
        at_s: When the agent looked.
        seen: What it saw.
        landed_s: When its action reached the world.
        found: The world as the action found it.
        result: `acted`; `unparsed` if the reply named no action; `dropped` if it came too late.
        action: The reply.
        tokens: The output that the decision waited for, thinking included.
        thinking_tokens: The thinking among those.
        thinking: Its text.
        budget: The budget that it had; None if no call was made.
        pictures: The names of the pictures that it saw, which are in the run's `pictures` folder.
        action_result: What the world said had come of the action, if anything.
        late: Whether it took longer than the world allowed.
        mistake: Why it counts toward a loss, if the world says that it does.
    """

    at_s: float
    seen: str
    landed_s: float
    found: str | None
    result: str
    action: str
    tokens: int | None
    thinking_tokens: int | None
    thinking: str
    budget: int | str | None
    pictures: tuple[str, ...] = ()
    action_result: str | None = None
    late: bool | None = None
    mistake: str | None = None


class PictureRecord(JobRecord, kw_only=True, tag="picture"):
    """A picture on its way from an episode to the run's folder. It is no line of the log."""

    name: str
    png: bytes


class EpisodeRecord(AttemptRecord, kw_only=True, tag="episode"):
    """One attempt at one seed of a world, under one budget and one clock.

    Attributes:
        budget: The thinking that each decision was allowed.
        played_clock: The clock that the model was told of, and charged by.
        outcome: `pass`, `fail`, `timeout` or `error`.
        correct: Whether it passed; None after an error.
        answered: Whether it ended before the world's horizon.
        error: What failed, if anything did.
        server_failed: Whether that was the server's fault.
        started_at: When it began.
        seconds: The real time that it took apart from grading, whatever its clock charged.
        output_tokens: The tokens that its calls wrote, thinking included.
        thinking_tokens: The thinking among those.
        turns: Its decisions, in order.
        score: The world's own score at the end, if it keeps one.
        cause: Why it was lost: `wrong`, `late`, `unparsed`, `out-of-time` or `error`.
        parsed_replies: How many of its replies named an action.
        world_seed: What its world was reset with, which `world_seeds` takes to play it again.
    """

    budget: int | str
    played_clock: str
    outcome: str
    correct: bool | None
    answered: bool
    error: str | None
    server_failed: bool = False
    started_at: float
    seconds: float
    output_tokens: int | None
    thinking_tokens: int | None
    turns: list[TurnRecord]
    score: float | None = None
    cause: str | None = None
    parsed_replies: int | None = None
    world_seed: int | None = None

    @property
    def world(self) -> str:
        """The name of its world, which starts the id of its task."""
        return self.task.rpartition("/")[0]

    @property
    def key(self) -> TrialKey:
        return TrialKey(self.scenario, self.task, self.attempt, self.budget, self.played_clock)


class GradeRecord(Struct, kw_only=True, tag_field="type", tag="grade"):
    """Verdicts on earlier trials. The run's grader is that of its last such record.

    Attributes:
        grader: The grader of each task that names none of its own.
        rules: The edition of the built-in graders that gave them.
        judge_base_url: The grader's server, if it is a judge.
        rubric: What that judge was to ask of a reply.
        verdicts: Each trial's key, with the verdict on it. A probe's `ending` there is `probe`.
    """

    grader: str
    rules: int = 1
    judge_base_url: str | None = None
    rubric: str | None = None
    verdicts: list[tuple[TrialKey, Verdict]]


class JudgementRecord(Struct, tag_field="type", tag="judgement"):
    """What a judge said, stored as soon as it has been paid for.

    Attributes:
        digest: The SHA-256 of the judge's name and all that it was shown.
        correct: Whether it passed the reply.
        reason: Why.
    """

    digest: str
    correct: bool
    reason: str | None


class RoundsRecord(Struct, kw_only=True, tag_field="type", tag="rounds"):
    """The budgets that measuring in rounds has dropped; once it has ended, also why it did.

    Attributes:
        dropped: The budgets. One with an ending is named with it, as in "256 brief".
        summary: Why the rounds ended, once they have.
    """

    dropped: list[int | str]
    summary: str | None = None


Record: TypeAlias = (
    CheckRecord
    | TraceRecord
    | TrialRecord
    | ProbeRecord
    | EpisodeRecord
    | GradeRecord
    | JudgementRecord
    | RoundsRecord
)
"""A line of a run's log."""


class LoggedSpeed(Struct, kw_only=True):
    """How fast the server was in a request's first call.

    Attributes:
        first_token_s: The wait for the first token, from when the call was made.
        token_s: The time for each later one.
        streams: How many of the model's requests ran at once meanwhile, on average.
    """

    first_token_s: _Seconds
    token_s: _Seconds
    streams: float


class Tuning(Struct, kw_only=True, frozen=True):
    """Where self-tuning stands, for the requests of one scenario with one kind of answer.

    Attributes:
        learning: Whether it has yet to show that any threshold keeps the promise and saves tokens.
            Until then, nothing stops early.
        audit: Whether this request was an audit, and so thought on.
        threshold: The confidence above which thinking stops, if it does.
        audits: The audits that have been counted since it last began to learn.
        changed: The share of their answers that the threshold would have changed. While it is
            learning, that of the strictest threshold.
        changed_bound: An upper bound on that share, with 95% confidence.
        tokens_saved: The output tokens saved so far, net of probes and audits, so at first below 0.
            It is an estimate: each stop is credited with what a stop saves in the audits.
        unprobed: Why no probes are made, if none are: `no_gain`, `no_logprobs`, `no_prefix_cache`,
            `no_forcing` or `too_many_scenarios`.
    """

    learning: bool
    audit: bool = False
    threshold: float | None = None
    audits: int = 0
    changed: float | None = None
    changed_bound: float | None = None
    tokens_saved: int = 0
    unprobed: str | None = None


class ShadowForecast(Struct, kw_only=True):
    """What governing would have done to a request that was left alone. It is a model.

    Attributes:
        would_cut: Whether its thinking would have been cut.
        would_rescue: Whether it missed its deadline, and would have met it after that cut.
        output_tokens_saved: The tokens that would not have been written. It is below 0 where the
            cut adds an answer to a request that was given up.
        seconds_saved: How much sooner it would have ended.
        extra_prompt_tokens: The tokens that the second call would have read.
    """

    would_cut: bool = False
    would_rescue: bool = False
    output_tokens_saved: int = 0
    seconds_saved: float = 0.0
    extra_prompt_tokens: int = 0


class Rehearsed(Struct, kw_only=True):
    """The tokens of self-tuning's rehearsals, which end after their own requests are logged.

    Attributes:
        prompt_tokens: Those that they read.
        cached_tokens: Those of them that came from the server's cache.
        output_tokens: Those that they wrote.
    """

    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0


class LoggedFeedback(Struct, kw_only=True):
    """What a caller has said of a reply. It has at least one of the last three keys.

    Attributes:
        format: Always `thinkclock.feedback`.
        version: The version of that format.
        id: The reply's own id, or its X-Request-Id.
        time: When the feedback came, in UTC.
        correct: Whether the reply was right.
        score: How good it was, from 0 to 1.
        answer: The right answer.
    """

    format: str = FEEDBACK_FORMAT
    version: int = VERSION
    id: str
    time: str
    correct: bool | None = None
    score: Annotated[float, Meta(ge=0, le=1)] | None = None
    answer: str | None = None


class LoggedRequest(Struct, kw_only=True):
    """One request to the proxy. What is not known, or did not come about, is null.

    Attributes:
        format: Always `thinkclock.request`.
        version: The version of that format.
        id: The caller's X-Request-Id, or else one that the proxy made.
        reply_id: The `id` in the body of its reply.
        time: When it came, in UTC.
        trace_id: That of its `traceparent` header.
        api: `chat`, `responses` or `messages`.
        model: The name under which its model is served.
        upstream_model: What the server itself called that model.
        fingerprint: The server's `system_fingerprint`.
        policy: A hash of the policy in use, if there was one.
        arm: `governed`, `control` or `shadow`.
        share: The share of its model's requests that were governed then.
        session: A hash of its `user` or X-Session.
        scenario: The class of traffic that its caller named.
        form: The kind of answer that it asked for: `prose`, `schema` or `tools`.
        deadline_s: How long it was allowed.
        calls_left: How many calls that time had to cover.
        ceiling: The caller's own limit on thinking.
        budget: The thinking that it was allowed: a number of tokens, or a word.
        ending: `brief` or `full`, if the policy's step has one.
        stopped_by: Why the thinking ended: `model`, `budget`, `deadline`, `sure` or `load`.
        prompt_tokens: The tokens that all its calls read.
        cached_tokens: Those of them that came from the server's cache.
        cache_write_tokens: Those of them that were written to Claude's cache, at a premium.
        long_cache_write_tokens: Those of these that are kept for an hour, at a higher one.
        thinking_tokens: The tokens of thinking.
        output_tokens: The tokens that all its calls wrote, thinking and probes included.
        usage_estimated: Whether some of those were counted in chunks; or, for a request that was
            passed through, estimated from others like it.
        queued_s: The time from its arrival to its first call.
        first_token_s: The time from its arrival to the first token, of thinking or answer.
        first_answer_s: The time from its arrival to the first token of the answer.
        seconds: The time from its arrival to its end.
        speed: What its first call showed of the server's speed.
        tuning: Under `max_changed`, where that stood when it ended.
        rehearsed: The rehearsals for its model that have ended since the line before.
        shadow: Under shadow, what governing would have done.
        outcome: `on_time`; `late`; `missed`, with no answer in time; `refused`, for its deadline
            or a full queue; an upstream `error`; `invalid`; or `abandoned` by its client.
        missed_by: Why it was not on time: `answers`, `server`, `queue`, or the proxy's own `cpu`.
        promise_broken_by: The same for the on-time promise, if that stood broken when it ended.
        status: The HTTP status of its reply, or of the error that ended its stream.
        error: That error's code.
        upstream_error: How the upstream server failed. It quotes the server only with bodies.
        request: With bodies, its messages, tools and response format, as Chat Completions has them.
        reply: With bodies, the assistant's message.
        answer: Its right answer, if you have added one. The proxy writes none.
    """

    format: str = FORMAT
    version: int = VERSION
    id: str
    reply_id: str | None = None
    time: str
    trace_id: str | None = None
    api: str
    model: str | None = None
    upstream_model: str | None = None
    fingerprint: str | None = None
    policy: str | None = None
    arm: str = Arm.GOVERNED.value
    share: float = 1.0
    session: str | None = None
    scenario: str | None = None
    form: str | None = None
    deadline_s: Annotated[float, Meta(gt=0)] | None = None
    calls_left: Annotated[int, Meta(ge=1)] = 1
    ceiling: int | str | None = None
    budget: int | str | None = None
    ending: str | None = None
    stopped_by: str | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    long_cache_write_tokens: int | None = None
    thinking_tokens: int | None = None
    output_tokens: int | None = None
    usage_estimated: bool | None = None
    queued_s: float | None = None
    first_token_s: float | None = None
    first_answer_s: float | None = None
    seconds: float
    speed: LoggedSpeed | None = None
    tuning: Tuning | None = None
    rehearsed: Rehearsed | None = None
    shadow: ShadowForecast | None = None
    outcome: str
    missed_by: str | None = None
    promise_broken_by: str | None = None
    status: int | None = None
    error: str | None = None
    upstream_error: str | None = None
    request: Json | None = None
    reply: Json | None = None
    answer: Any = UNSET
