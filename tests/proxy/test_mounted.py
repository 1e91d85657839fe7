"""The proxy inside a user's own app."""

import json
import sys
from pathlib import Path

import httpx
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

import thinkclock
from tests.proxy.clients import APIS, body_for
from tests.real_servers import is_checking
from tests.scripted import eventually, serving


@pytest.mark.parametrize("gives_lifespan", [True, False])
def test_all_three_apis_answer_under_a_prefix(script, policy, tmp_path, gives_lifespan):
    log = tmp_path / "requests.jsonl"
    rules = json.loads(policy({0: 50}).read_text())
    proxy = thinkclock.proxy_app("vllm:m", rules, base_url=script.url, deadline="1m", log=log)
    app = FastAPI(lifespan=proxy.lifespan if gives_lifespan else None)
    app.mount("/llm", proxy)
    with serving(app) as url:
        for api in APIS:
            assert api(f"{url}/llm", streamed=True).say("need 40 say 7").text == "7"
        assert httpx.post(f"{url}/llm/v1/messages/count_tokens").json()["type"] == "error"
        eventually(lambda: not is_checking(f"{url}/llm"))
        eventually(lambda: len(log.read_text().splitlines()) == 3)
    assert json.loads(log.read_text().splitlines()[0])["deadline_s"] == 60


def test_a_proxy_that_has_been_shut_down_says_so(script, policy):
    proxy = thinkclock.proxy_app("vllm:m", policy({0: 50}), base_url=script.url)
    with TestClient(proxy) as client:
        assert client.get("/health").status_code == 200
    with pytest.raises(thinkclock.InputError, match="make another"):
        TestClient(proxy).get("/health")


@pytest.mark.parametrize(("name", "remedy"), [("port", "except host"), ("dedline", '"deadline"')])
def test_a_setting_that_it_lacks_is_refused(policy, name, remedy):
    with pytest.raises(thinkclock.InputError, match=remedy):
        thinkclock.proxy_app("vllm:m", policy({0: 50}), **{name: "1"})


@pytest.mark.parametrize("stream", [False, True])
def test_one_request_runs_code_in_few_files(script, policy, tmp_path, stream):
    """A reader who follows a request should not need many tabs."""
    package = str(Path(thinkclock.__file__).parent)
    files = set()

    def note_file(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(package):
            files.add(frame.f_code.co_filename.removeprefix(package))

    log = tmp_path / "requests.jsonl"
    proxy = thinkclock.proxy_app("vllm:m", policy({0: 50}), base_url=script.url, log=log)

    async def profiled(scope, receive, send):
        sys.setprofile(note_file if scope.get("method") == "POST" else None)
        await proxy(scope, receive, send)

    with serving(profiled) as url:
        eventually(lambda: not is_checking(url))
        body = body_for(APIS[0], stream=stream)
        httpx.post(url + APIS[0].path, json=body, headers={"X-Deadline": "1m"}).raise_for_status()
        eventually(log.read_text)
        httpx.get(f"{url}/metrics")
    assert "/thinking/forcing.py" in files
    assert len(files) <= 28, " ".join(sorted(files))
