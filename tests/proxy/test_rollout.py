"""Shadow, the control, feedback, a stale policy, Prometheus and OpenTelemetry."""

import json
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

import thinkclock
from tests.conftest import KEY
from tests.proxy.clients import Chat, Messages, Responses
from tests.scripted import eventually, serving
from tests.tuned import Answering, traces

MONITORING = Path(__file__).parents[2] / "docs" / "monitoring"
MESSAGES = [{"role": "user", "content": "need 40 say 7"}]
CHAT = "/v1/chat/completions"


@pytest.fixture
def log(tmp_path):
    return tmp_path / "requests.jsonl"


@pytest.fixture
def started(script, log):
    """Runs `proxy_app` with a log, by default before the scripted server. Gives its address."""
    with ExitStack() as stack:

        def started(model="vllm:m", **settings):
            if isinstance(model, str) and "config" not in settings:
                settings = {"base_url": script.url} | settings
            model = None if "config" in settings else model
            return stack.enter_context(serving(thinkclock.proxy_app(model, log=log, **settings)))

        yield started


def lines_in(log, count):
    eventually(lambda: log.read_text().count("\n") >= count)
    return [json.loads(line) for line in log.read_text().splitlines()]


def ask(url, headers=None, **fields):
    body = {"model": "m", "messages": MESSAGES} | fields
    return httpx.post(url + CHAT, json=body, headers=headers, timeout=60)


def tapped(app, exchanges):
    """An app that keeps the bytes of each request and reply, apart from the check's."""

    async def tap(scope, receive, send):
        if scope["type"] != "http":
            return await app(scope, receive, send)
        exchange = {"path": scope["path"], "headers": dict(scope["headers"]), "in": b"", "out": b""}

        async def receiving():
            message = await receive()
            exchange["in"] += message.get("body", b"")
            if b"need 40" in exchange["in"] and exchange not in exchanges:
                exchanges.append(exchange)
            return message

        async def sending(message):
            exchange["out"] += message.get("body", b"")
            await send(message)

        return await app(scope, receiving, sending)

    return tap


@pytest.mark.parametrize("settings", [{"shadow": True}, {"share": 0}])
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("api", [Chat, Responses, Messages])
def test_each_side_gets_the_others_bytes_and_the_log_has_their_counts(
    script, log, api, streamed, settings
):
    # Another proxy is a server that speaks all three APIs.
    at_server, at_caller = [], []
    upstream = tapped(thinkclock.proxy_app("vllm:m", base_url=script.url), at_server)
    with serving(upstream) as upstream_url:
        app = thinkclock.proxy_app(
            "vllm:m", base_url=f"{upstream_url}/v1", log=log, deadline="1ms", **settings
        )
        with serving(tapped(app, at_caller)) as url:
            client = api(url, streamed, key=KEY[::-1])
            turn = client.say(
                "need 40 say 7", extra_headers={"anthropic-beta": "new"}, extra_body={"novel": 1}
            )
            [line] = lines_in(log, 1)
    [theirs], [ours] = at_server, at_caller
    assert [theirs[part] for part in ("path", "in", "out")] == [
        ours[part] for part in ("path", "in", "out")
    ]
    assert theirs["headers"][b"anthropic-beta"] == b"new"
    assert KEY[::-1].encode() not in b"".join(theirs["headers"].values())
    assert turn.text == "7"
    assert line["arm"] == ("shadow" if "shadow" in settings else "control")
    assert (line["outcome"], line["reply_id"], line["upstream_model"]) == (
        "late",
        client.reply.id,
        "m",
    )
    assert (line["prompt_tokens"], line["output_tokens"]) == turn.tokens == (200, 101)
    assert line["thinking_tokens"] == pytest.approx(100, abs=1)


def test_only_our_own_object_is_taken_out_and_the_model_named_as_the_server_knows_it(
    script, started
):
    reply = ask(started(shadow=True), model="any", thinkclock={"deadline": "9s"}, n=2)
    assert script.requests == [{"model": "m", "messages": MESSAGES, "n": 2}]
    assert (reply.headers["x-thinkclock-arm"], "thinkclock" in reply.json()) == ("shadow", False)


def test_the_servers_errors_pass_through_but_never_its_key(script, started, log):
    url = started(share=0)
    script.fail = lambda _: 429
    limited = ask(url)
    assert (limited.status_code, limited.headers["retry-after-ms"]) == (429, "20")
    assert limited.json() == {"error": {"message": "no, Bearer [key]", "code": 429}}
    script.fail = lambda _: 401
    assert ask(url).status_code == 502
    assert [(line["outcome"], line["status"]) for line in lines_in(log, 2)] == [
        ("error", 429),
        ("error", 502),
    ]


def test_an_odd_reply_is_passed_on_whole_and_a_broken_one_is_logged_as_an_error(
    script, started, log
):
    url = started(share=0)
    odd = {"usage": {"completion_tokens": "4"}, "note": KEY}
    script.rewrite = lambda chunk: (
        chunk | odd if chunk["choices"] else chunk | {"usage": {"prompt_tokens": "2"}}
    )
    text = ask(url, stream=True).text
    assert text.endswith("data: [DONE]\n\n")
    assert KEY not in text
    script.rewrite = lambda chunk: None if "t9 " in str(chunk) else chunk
    assert "t8 " in ask(url, stream=True).text
    assert [line["outcome"] for line in lines_in(log, 2)] == ["on_time", "error"]


def test_the_tokens_of_a_whole_reply_that_is_given_up_are_estimated_and_marked(
    script, started, log
):
    url = started(share=0)
    script.token_s = 0.002
    ask(url)
    script.length = 2000
    with pytest.raises(httpx.ReadTimeout):
        httpx.post(url + CHAT, json={"messages": MESSAGES}, timeout=0.5)
    counted, given_up = lines_in(log, 2)
    assert (given_up["usage_estimated"], given_up["prompt_tokens"]) == (True, 200)
    tokens_per_s = counted["output_tokens"] / counted["seconds"]
    assert given_up["output_tokens"] == pytest.approx(given_up["seconds"] * tokens_per_s, rel=0.3)


@pytest.mark.parametrize(("thinking", "is_forecast"), [(0, False), (20, True)])
def test_shadow_guesses_at_a_request_that_was_given_up_only_from_one_that_thought(
    script, started, log, thinking, is_forecast
):
    url = started(shadow=True)
    script.token_s = 0.002
    script.length = thinking
    ask(url)
    script.length = 2000
    with pytest.raises(httpx.ReadTimeout):
        httpx.post(url + CHAT, json={"messages": MESSAGES}, timeout=0.5)
    _, given_up = lines_in(log, 2)
    assert (given_up.get("shadow") is not None) == is_forecast


def test_an_api_that_the_server_lacks_is_translated_and_still_not_governed(script, log):
    scripted = script.app()

    async def only_chat(scope, receive, send):
        is_missing = scope.get("path", "").endswith("/messages")
        await (Response(status_code=404) if is_missing else scripted)(scope, receive, send)

    with serving(only_chat) as upstream:
        app = thinkclock.proxy_app(
            "vllm:m", base_url=upstream, shadow=True, deadline="1ms", log=log
        )
        with serving(app) as url:
            turn = Messages(url).say("need 40 say 7")
            [line] = lines_in(log, 1)
    assert (turn.text, line["outcome"], line["thinking_tokens"]) == ("7", "late", 100)
    assert [request.get("thinking_token_budget") for request in script.requests] == [None]


def test_a_user_or_a_session_keeps_its_arm_on_every_replica_and_as_the_share_grows(script, started):
    script.length = 1

    def arms(url):
        with httpx.Client(base_url=url) as client:
            bodies = [{"model": "m", "messages": MESSAGES, "user": f"u{n}"} for n in range(60)]
            return [client.post(CHAT, json=body).headers["x-thinkclock-arm"] for body in bodies]

    url = started(share=0.3)
    first, again, wider = arms(url), arms(started(share=0.3)), arms(started(share=0.7))
    assert first == again
    assert 8 <= first.count("governed") <= 28 < wider.count("governed") < 55
    assert ("governed", "control") not in zip(first, wider, strict=True)
    for user in (first.index("governed"), first.index("control")):
        assert ask(url, {"X-Session": f"u{user}"}).headers["x-thinkclock-arm"] == first[user]
    assert ask(url, user=f"u{first.index('governed')}").json()["thinkclock"]["arm"] == "governed"


def test_a_change_to_the_configs_rollout_needs_no_restart(script, started, write):
    table = f'[models.m]\nmodel = "vllm:m"\nbase_url = "{script.url}"\n'
    config = write(table + "shadow = true\n", "serve.toml")
    url = started(config=config)
    assert ask(url).headers["x-thinkclock-arm"] == "shadow"
    config.write_text(table + "share = 0\n")
    eventually(lambda: ask(url).headers["x-thinkclock-arm"] == "control")
    config.write_text(table + "share = 10\n")
    eventually(lambda: httpx.get(f"{url}/health").json()["status"] == "degraded")
    assert ask(url).headers["x-thinkclock-arm"] == "control"


def test_feedback_to_another_replica_reaches_the_report_and_makes_a_task(script, started, log, cli):
    serving_one, other = started(log_bodies=True), started(api_key=KEY)
    replies = [
        ask(serving_one, messages=[{"role": "user", "content": f"need 9 say {n}"}])
        for n in (1, 2, 3)
    ]
    sent = [
        {"id": replies[0].json()["id"], "correct": True},
        {"id": replies[1].headers["x-request-id"], "answer": 5},
    ]
    assert httpx.post(f"{other}/v1/feedback", json=sent[0]).status_code == 401
    for body in sent:
        httpx.post(f"{other}/v1/feedback", json=body, headers={"x-api-key": KEY}).raise_for_status()
    lines_in(log, 5)
    [arm] = cli("report --json", log).json["arms"]
    assert (arm["requests"], arm["feedback"], arm["correct"]) == (3, 2, 1)
    measured = cli(
        f"measure --model vllm:m --base-url {script.url} --budgets 20 --out run --json --tasks", log
    )
    assert [(row["trials"], row["accuracy"]) for row in measured.json["rows"]] == [(3, 0)]


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ("[]", 400),
        ('{"id": "a"}', 400),
        ('{"correct": true}', 400),
        ('{"id": 7, "correct": true}', 400),
        ('{"id": "a", "correct": "yes"}', 400),
        ('{"id": "a", "corect": true}', 400),
        ('{"id": "a", "score": 5}', 400),
        ('{"id": "a", "score": NaN}', 400),
        (json.dumps({"id": "a" * 201, "score": 1}), 400),
        (json.dumps({"id": "a", "answer": "a" * 70_000}), 413),
    ],
    ids=lambda each: str(each)[:30],
)
def test_bad_feedback_is_refused(started, log, body, status):
    assert httpx.post(f"{started()}/v1/feedback", content=body).status_code == status
    assert not log.read_text()


def upgrade(script, model, fingerprint):
    script.identity = {"model": model, "system_fingerprint": fingerprint}


def test_an_upgrade_is_passed_on_logged_and_warned_of(script, started, log, policy, caplog):
    path = policy({0: 50})
    url = started(policy=path)
    upgrade(script, "m-1", "fp1")
    ask(url)
    assert httpx.get(f"{url}/health").json()["status"] == "ok"
    upgrade(script, "m-2", "fp2")
    assert ask(url).json()["system_fingerprint"] == "fp2"
    health = httpx.get(f"{url}/health").json()
    assert (health["status"], health["stale"]) == ("degraded", "identity")
    assert 'now has "m-2 fp2", in place of "m-1 fp1"' in caplog.text
    policy({0: 150})
    eventually(lambda: httpx.get(f"{url}/health").json()["status"] == "ok")
    ask(url)
    first, second, third = lines_in(log, 3)
    assert (second["upstream_model"], second["fingerprint"]) == ("m-2", "fp2")
    assert first["policy"] == second["policy"] != third["policy"]


def test_a_policy_keeps_what_it_was_measured_on_and_how_often_it_cuts(
    script, measure, cli, started
):
    upgrade(script, "m-1", "fp1")
    script.length = 30
    assert measure(budgets="80").code == 0
    assert cli("plan run --deadline 9s --latency 1ms --save policy.json").code == 0
    saved = json.loads(Path("policy.json").read_text())
    assert (saved["upstream_model"], saved["fingerprint"], saved["steps"][0]["spent_share"]) == (
        "m-1",
        "fp1",
        0,
    )

    url = started(policy="policy.json")
    for length, stale in ((30, None), (90, "cuts")):
        script.length = length
        for _ in range(15):
            ask(url)
        assert httpx.get(f"{url}/health").json()["stale"] == stale
    upgrade(script, "m-1", "fp2")
    url = started(policy="policy.json")
    ask(url)
    assert httpx.get(f"{url}/health").json()["stale"] == "identity"


def test_and_d3_a_run_is_not_extended_after_an_upgrade_but_compared(script, measure, cli, tasks):
    upgrade(script, "m-1", "fp1")
    assert measure().code == 0
    assert "No trial was made: run already held them all, the latest from 20" in measure().words
    assert cli("plan run --deadline 9s --latency 100ms --save policy.json").code == 0

    upgrade(script, "m-2", "fp2")
    before = Path("run/log.jsonl").read_bytes()
    refused = measure(budgets="0,20,40,80,90")
    assert 'was measured on "m-1 fp1", and the server now has "m-2 fp2"' in refused.words
    assert (refused.code, Path("run/log.jsonl").read_bytes()) == (2, before)

    script.answer = lambda prompt, thought: "-1"
    flags = f"--model vllm:m --base-url {script.url} --budgets 0,20,40,80 --tasks {tasks}"
    assert cli(f"measure {flags} --out new").code == 0
    both = cli("plan new run --json").json
    assert both["best"][0]["model"] == "vllm:m (new)"
    assert 'measured on "m-1 fp1", and vllm:m (new) later on "m-2 fp2"' in both["warnings"][0]
    rows = both["rows"]
    at_80 = {row["model"]: row["pass_1"] for row in rows if row["budget"] == 80}
    assert at_80 == {"vllm:m (run)": 1, "vllm:m (new)": 0}
    scores = [
        cli(f"plan {run} --deadline 9s --latency 100ms --policy policy.json --json").json[
            "policy_score"
        ]
        for run in ("run", "new")
    ]
    assert [each["pass_1"] for each in scores] == [1, 0]


def test_an_answer_that_is_added_to_a_line_is_the_gold(script, started, log, cli):
    ask(started(log_bodies=True))
    [line] = lines_in(log, 1)
    Path("labelled.jsonl").write_text(json.dumps(line | {"answer": 7}))
    flags = f"--model vllm:m --base-url {script.url} --budgets 20,60 --tasks labelled.jsonl"
    assert [row["accuracy"] for row in cli(f"measure {flags} --out run --json").json["rows"]] == [
        0,
        1,
    ]


@pytest.mark.parametrize("share", [0, 1])
def test_the_log_has_what_a_request_spent_before_its_caller_left(script, started, log, share):
    script.length, script.token_s = 100_000, 0.001
    body = {"model": "m", "messages": MESSAGES, "stream": True}
    with httpx.stream("POST", started(share=share) + CHAT, json=body) as reply:
        next(each for each in reply.iter_lines() if "t244 " in each)
    [line] = lines_in(log, 1)
    eventually(lambda: script.open == 0)
    assert line["outcome"] == "abandoned"
    assert 244 <= line["thinking_tokens"] == line["output_tokens"] <= script.generated


def test_a_torn_last_line_spoils_no_other_and_a_key_is_no_propertys_name(started, log):
    log.write_text('{"format":"thinkclock.request","version":1,"id":"to')
    tools = [
        {"type": "function", "function": {"name": "f", "parameters": {"properties": {KEY: {}}}}}
    ]
    ask(started(log_bodies=True), tools=tools)
    eventually(lambda: log.read_text().count("\n") == 2)
    result = thinkclock.traffic_report(log).to_dict()
    assert (result["requests"], result["torn_lines"]) == (1, 1)
    assert KEY not in log.read_text()


def test_a_misspelt_key_of_a_step_is_warned_of_and_text_after_a_policy_refused(
    script, write, caplog
):
    step = {"from_s": 0, "budget": 9, "endng": "brief"}
    policy = json.dumps({"format": "thinkclock.policy", "version": 2, "steps": [step]})
    thinkclock.proxy_app("vllm:m", write(policy, "policy.json"), base_url=script.url)
    assert 'the key "endng" is not used. Did you mean "ending"?' in caplog.text
    for more in ("\noops", "\n" + policy):
        with pytest.raises(thinkclock.InputError, match="line 2"):
            thinkclock.proxy_app("vllm:m", write(policy + more, "policy.json"), base_url=script.url)


def test_a_request_is_a_span_with_its_thinking_probes_and_answer_inside(monkeypatch):
    spans = []

    async def collect(request):
        exported = ExportTraceServiceRequest.FromString(await request.body())
        spans.extend(exported.resource_spans[0].scope_spans[0].spans)
        return Response()

    trace_id = "ab" * 16
    with serving(Starlette(routes=[Route("/v1/traces", collect, methods=["POST"])])) as collector:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector)
        app = thinkclock.proxy_app(Answering(traces(0), alone_s=0.0005), max_changed=0.5)
        with serving(app) as url:
            messages = [{"role": "user", "content": "question 99"}]
            reply = ask(
                url, {"traceparent": f"00-{trace_id}-{'cd' * 8}-01"}, messages=messages
            ).json()
    *stages, request = spans
    attributes = {
        each.key: each.value.string_value or each.value.int_value for each in request.attributes
    }
    assert (request.name, request.trace_id.hex(), request.parent_span_id.hex()) == (
        "chat m",
        trace_id,
        "cd" * 8,
    )
    assert attributes["gen_ai.response.id"] == reply["id"]
    assert attributes["gen_ai.usage.output_tokens"] == reply["usage"]["completion_tokens"]
    assert [each.name for each in stages] == [
        "thinking",
        *["probe"] * reply["thinkclock"]["probes"],
        "answer",
    ]
    for stage in stages:
        assert stage.parent_span_id == request.span_id
        assert (
            request.start_time_unix_nano <= stage.start_time_unix_nano <= stage.end_time_unix_nano
        )
        assert stage.end_time_unix_nano <= request.end_time_unix_nano
    assert "question" not in str(spans)


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on the PATH")


def test_promtool_tests_every_alert():
    subprocess.run(
        [program("promtool"), "test", "rules", MONITORING / "alerts-test.yml"], check=True
    )
    alerts = [
        each.split()[-1]
        for each in (MONITORING / "alerts.yml").read_text().splitlines()
        if "- alert:" in each
    ]
    tests = (MONITORING / "alerts-test.yml").read_text()
    assert [name for name in alerts if name not in tests] == []


def test_a_real_prometheus_scrapes_it_and_every_query_of_the_dashboard_has_data(started, tmp_path):
    prometheus = program("prometheus")
    server = Answering(traces(0, misled=0), alone_s=0.0001, chunk_tokens=50)
    url = started(server, share=0.5, max_changed=0.5, price="1,4", api_key=KEY)
    job = {
        "job_name": "thinkclock",
        "authorization": {"credentials": KEY},
        "static_configs": [{"targets": [url.removeprefix("http://")]}],
    }
    config = {"global": {"scrape_interval": "200ms"}, "scrape_configs": [job]}
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    queries = {target["expr"] for panel in panels for target in panel["targets"]}
    waiting = {each.replace("$model", ".*").replace("$__rate_interval", "1m") for each in queries}

    def has_data(query):
        with suppress(httpx.TransportError, ValueError):  # it is still starting
            found = httpx.get(f"http://{address}/api/v1/query", params={"query": query}).json()
            return any(each["value"][1] != "NaN" for each in found["data"]["result"])

    def all_have_data():
        key = {"x-api-key": KEY}
        reply = ask(url, key, messages=[{"role": "user", "content": "question 0"}]).json()
        httpx.post(f"{url}/v1/feedback", json={"id": reply["id"], "correct": True}, headers=key)
        time.sleep(0.2)
        while waiting and has_data(query := min(waiting)):
            waiting.remove(query)
        return not waiting

    with subprocess.Popen(
        [prometheus, f"--web.listen-address={address}", *flags],
        cwd=tmp_path,
        stderr=subprocess.DEVNULL,
    ) as process:
        try:
            eventually(all_have_data, 120)
        finally:
            process.kill()
            assert waiting == set()
