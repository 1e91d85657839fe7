"""Self-tuning on the public traces, with no policy and no gold: what it saves, and its promise.

The traces come in random order, in virtual time. Their thinking, probes and own replies are as
recorded. A forced reply is modelled: as long as the model's own, and true to its probe.
"""

import asyncio
import logging
import random
import sys
import tracemalloc
from collections import defaultdict
from statistics import fmean, median, quantiles

import httpx

from benchmarks.common import figure
from benchmarks.traces import FOLDER
from tests.replayed import Recording, read_rows, recordings_of
from tests.scripted import in_virtual_time
from tests.tuned import Answering, ask_all, asker, essays, prompts_of, traces
from thinkclock import proxy_app
from thinkclock.core.budgets import BOXED_PREFIX
from thinkclock.core.chat import Form, Request
from thinkclock.core.tasks import FinalAnswer
from thinkclock.formats.serve_config import ServedModel
from thinkclock.formats.state import SegmentState
from thinkclock.govern.audit import AuditReader
from thinkclock.govern.settings import open_governor
from thinkclock.govern.tuner import THRESHOLDS, Tuner
from thinkclock.thinking.calls import Calls
from thinkclock.thinking.forcing import Forcing
from thinkclock.thinking.loop import LoopSettings, ThinkingLoop
from thinkclock.thinking.rules import FirstOf

MAX_CHANGED = 0.05
LEARNING = 1000
REQUESTS = 4000
RUNS = 200
AT_ONCE = 32


def recordings_for(model):
    """The traces that were probed for a confidence."""
    paths = [FOLDER / f"probes_governor_{model}_math{kind}.csv.gz" for kind in ("", "-conf")]
    if not all(path.exists() for path in paths):
        sys.exit(f"Skipped: {FOLDER} does not hold the traces of {model}.")
    probed = recordings_of(read_rows(paths[1])).keys()
    return {name: each for name, each in recordings_of(read_rows(*paths)).items() if name in probed}


def overconfident(recordings, times):
    """The same traces, with each probe's doubt divided by `times`."""

    def surer(row):
        return row._replace(confidence=1 - (1 - row.confidence) / times) if row.confidence else row

    return {
        name: Recording(each.cuts, {at: surer(row) for at, row in each.steps.items()})
        for name, each in recordings.items()
    }


async def through_proxy(recordings, batches, **settings):
    """For each batch of prompts: the tokens that the server wrote, and the replies' bodies."""
    server = Answering(recordings, chunk_tokens=32)
    app = proxy_app(server, **settings)
    results = []
    transport = httpx.ASGITransport(app)
    async with app.lifespan(None), httpx.AsyncClient(transport=transport) as client:

        async def ask(prompt):
            body = {"messages": [{"role": "user", "content": prompt}]}
            return (await client.post("http://proxy/v1/chat/completions", json=body)).json()

        for prompts in batches:
            before = sum(server.written.values())
            replies = await ask_all(ask, prompts, AT_ONCE)
            await asyncio.sleep(600)  # for the last rehearsals
            results.append((sum(server.written.values()) - before, replies))
    return results


def answer_in(body):
    text = body["choices"][0]["message"]["content"]
    return text.partition("\\boxed{")[2].removesuffix("}.")


def share_right(recordings, prompts, bodies):
    verdicts = []
    for prompt, body in zip(prompts, bodies, strict=True):
        rows = [*recordings[prompt].steps.values(), *recordings[prompt].cuts.values()]
        verdicts.append({row.answer: row.correct for row in rows}[answer_in(body)])
    return fmean(verdicts)


async def audit_each(recordings):
    """Each trace as an audit, by the real loop and the real reader."""
    server = Answering(recordings, chunk_tokens=32)
    forcing = Forcing(brief_prefix=BOXED_PREFIX)
    settings = LoopSettings(cutoff=FirstOf(()), forcing=forcing, stop_rule=lambda: _never)

    async def audit(prompt):
        request, calls = Request.of_prompt(prompt), Calls()
        reply = await ThinkingLoop(server, request, settings).run(calls=calls)
        reader = AuditReader(server, request, forcing, calls, FinalAnswer(reply.answer))
        return await reader.read(THRESHOLDS)

    return await ask_all(audit, sorted(recordings), AT_ONCE)


def _never(probes):
    return False


def true_shares(audits):
    """The share of all traces that each threshold changes. With none, nothing changes."""
    shares = {each: fmean(audit.what_ifs[each].changes for audit in audits) for each in THRESHOLDS}
    return shares | {None: 0.0}


def compare_through_proxy(name, recordings, audits):
    first, later = prompts_of(recordings, LEARNING, 1), prompts_of(recordings, REQUESTS - LEARNING)
    shares = true_shares(audits)
    best = min(each for each in THRESHOLDS if shares[each] <= MAX_CHANGED)
    [(alone, bodies)] = in_virtual_time(through_proxy(recordings, [later]))
    right_alone = share_right(recordings, later, bodies)
    answers_alone = [answer_in(each) for each in bodies]
    print(f"{name}, left alone: {alone / len(later):,.0f} tokens, {right_alone:.1%} right")

    def row(label, tokens, bodies):
        lost = 100 * (right_alone - share_right(recordings, later, bodies))
        differ = fmean(
            answer_in(each) != one for each, one in zip(bodies, answers_alone, strict=True)
        )
        saved = 1 - tokens / alone
        print(f"  {label}: saves {saved:.1%}, loses {lost:.1f} points; {differ:.1%} differ as text")
        return saved

    for label, threshold in (("fixed", 0.95), ("best in hindsight", best)):
        steps = [{"from_s": 0, "budget": "unlimited"}]
        policy = {
            "steps": steps,
            "brief_prefix": BOXED_PREFIX,
            "thresholds": [{"threshold": threshold}],
        }
        [served] = in_virtual_time(through_proxy(recordings, [later], policy=policy))
        row(f"{label}, {threshold}, which changes {shares[threshold]:.1%} of all", *served)

    learning, tuned = in_virtual_time(
        through_proxy(recordings, [first, later], max_changed=MAX_CHANGED)
    )
    [(first_alone, _)] = in_virtual_time(through_proxy(recordings, [first]))
    status = tuned[1][-1]["thinkclock"]["tuning"]
    saved = row(f"self-tuned, at {status['threshold']} in the end", *tuned)
    audited = fmean(each["thinkclock"]["tuning"]["audit"] for each in tuned[1])
    print(
        f"  {audited:.1%} were audits; "
        f"the first {LEARNING:,} saved {1 - learning[0] / first_alone:.1%}"
    )
    really = first_alone + alone - learning[0] - tuned[0]
    figure("  tokens_saved over the true saving", status["tokens_saved"] / really)
    return saved


def run_tuner(seed, *phases):
    """The threshold in force at each request, for phases of (audits to draw from, requests)."""
    chance = random.Random(seed)
    tuner = Tuner(SegmentState(scenario=None, form=Form.PROSE), MAX_CHANGED, 0.05, "replay")
    thresholds = []
    for audits, requests in phases:
        for _ in range(requests):
            thresholds.append(tuner.threshold)
            if ticket := tuner.draw(chance):
                tuner.close(ticket, chance.choice(audits))
    return thresholds


def check_promise(name, audits):
    shares = true_shares(audits)
    runs = [run_tuner(seed, (audits, 10_000)) for seed in range(RUNS)]
    broken = fmean(any(shares[each] > MAX_CHANGED for each in set(run)) for run in runs)
    figure(f"{name}: runs in which a threshold ever broke the promise", broken, at_most=0.05)
    ends = defaultdict(int)
    for run in runs:
        ends[run[LEARNING]] += 1
    alarms = sum(None in run[next(i for i, each in enumerate(run) if each) :] for run in runs)
    print(f"  thresholds after {LEARNING:,} requests: {dict(ends)}; {alarms} runs started again")


def time_to_notice(before, after):
    """Requests from a swap, under the same name, until the threshold in force is safe again."""
    shares = true_shares(after)
    waits, changed = [], []
    for seed in range(RUNS):
        thresholds = run_tuner(seed, (before, 2000), (after, 6000))[2000:]
        is_safe = [shares[each] <= MAX_CHANGED for each in thresholds]
        waits.append(is_safe.index(True) if True in is_safe else len(is_safe))
        changed.append(shares[thresholds[0]])
    print(
        f"A swap that changes {median(changed):.0%} is noticed after {median(waits):.0f} requests "
        f"(the median; p95 {quantiles(waits, n=20)[-1]:.0f})"
    )


def check_no_harm():
    cases = {
        "open prose": (essays(), {}),
        "no logprobs": (traces(0), {"gives_logprobs": False}),
        "no prefix cache": (traces(0), {"reading_share": 0.1}),
    }
    for name, (recordings, options) in cases.items():
        written = []
        for max_changed in (None, MAX_CHANGED):
            server = Answering(recordings, **options)
            governor = open_governor(ServedModel(model=server, max_changed=max_changed))
            in_virtual_time(ask_all(asker(governor), prompts_of(recordings, 500)))
            written.append(sum(server.written.values()))
        figure(f"{name}: extra tokens in 500 requests", written[1] / written[0] - 1, at_most=0.02)


def check_memory():
    """Half of the requests name a scenario of their own."""
    recordings = traces(0)
    governor = open_governor(
        ServedModel(model=Answering(recordings, chunk_tokens=100), max_changed=0.05)
    )
    sizes = []

    async def serve():
        for batch in range(2):
            numbers = range(10_000 * batch, 10_000 * (batch + 1))

            async def ask(number):
                scenario = f"user {number}" if number % 2 else None
                await asker(governor, scenario=scenario)(f"question {number % 200}")

            await ask_all(ask, numbers)
            sizes.append(tracemalloc.get_traced_memory()[0])

    tracemalloc.start()
    in_virtual_time(serve())
    tracemalloc.stop()
    figure("Memory after 20,000 requests over that after 10,000", sizes[1] / sizes[0])


def main():
    logging.getLogger("thinkclock").setLevel(logging.ERROR)
    check_no_harm()
    audited = {}
    for name in ("qwen3-8b", "r1-distill-qwen-32b"):
        recordings = recordings_for(name)
        audited[name] = in_virtual_time(audit_each(recordings))
        saved = compare_through_proxy(name, recordings, audited[name])
        figure(f"{name}: tokens saved", saved, at_least=0.3 if name == "qwen3-8b" else None)
        check_promise(name, audited[name])
    for times in (10, 100):
        swapped = in_virtual_time(audit_each(overconfident(recordings, times)))
        time_to_notice(audited["qwen3-8b"], swapped)
    check_memory()


if __name__ == "__main__":
    main()
