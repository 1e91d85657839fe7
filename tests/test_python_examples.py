"""Each example of docs/python.md, run as the page has it, with a test server as its model."""

import runpy

import httpx
import openai
import pytest

from docs.examples import PAGE, examples
from tests.replayed import Recording, Replaying, Row
from tests.scripted import serving

PAGE_URL = "http://127.0.0.1:8000/v1"


@pytest.fixture
def example(write, tmp_path, monkeypatch):
    """Runs an example in an empty folder, and gives its global names."""
    monkeypatch.chdir(tmp_path)

    def example(name, url=""):
        code = examples()[name].replace(PAGE_URL, url)
        return runpy.run_path(str(write(code, name)))

    return example


def accuracy(run):
    return {row["budget"]: row["accuracy"] for row in run.to_dict()["rows"]}


def test_every_example_has_a_test():
    assert PAGE.read_text().count("```python") == len(examples())
    assert [
        name for name in examples() if f"test_{name.removesuffix('.py')}" not in globals()
    ] == []


def test_capitals(example, script):
    script.answer = lambda _, thought: "Canberra, or else Ottawa" if thought else "Sydney"
    names = example("capitals.py", script.url)
    assert accuracy(names["run"]) == {0: 0, 256: 1}
    assert names["result"].budget == 256


def test_coding(example, script):
    hasty = "```python\ndef is_leap(year):\n    return year % 4 == 0\n```"
    careful = "Here:\n```python\nfrom calendar import isleap as is_leap\n```"
    script.answer = lambda _, thought: careful if thought else hasty
    assert accuracy(example("coding.py", script.url)["run"]) == {0: 0, 1024: 1}


def test_adder(example):
    assert accuracy(example("adder.py")["run"]) == {2: 0, 8: 1}


def test_same_twice(example, write):
    right = Row(True, 2, confidence=0.9)
    recordings = {
        "easy": Recording(cuts={200: right}, steps={64: right, 128: right}),
        "hard": Recording(cuts={1500: right}),
        "What is 17 x 23?": Recording({2000: right}, dict.fromkeys(range(64, 2000, 64), right)),
    }
    write("prompt,answer,grader\neasy,right,regex\nhard,right,regex\n", "tasks.csv")
    with serving(Replaying(recordings, alone_s=0.002).app()) as url:
        names = example("same_twice.py", f"{url}/v1")
    assert {64, 128} < set(names["run"].probes["thinking_tokens"])
    [replayed] = names["result"].own_rules.to_dicts()
    assert (replayed["rule"], replayed["success"]) == ("same_twice", 1)
    assert replayed["mean_tokens"] == pytest.approx((128 + 1500) / 2, abs=15)
    assert names["reply"].stopped_by == "sure"
    assert names["reply"].probes >= 2


def test_streaming(example, script, policy):
    policy({0: 50})
    script.answer = lambda _, thought: f"It took {thought} tokens."
    with serving(example("streaming.py", script.url)["app"]) as url:
        reply = httpx.get(f"{url}/ask", params={"question": "Why?"}, timeout=60)
    assert reply.text == "It took 50 tokens."
    assert reply.headers["transfer-encoding"] == "chunked"


def test_mounted(example, script, policy, monkeypatch):
    policy({0: 50})
    monkeypatch.setenv("PROXY_KEY", "ours")
    request = {"model": "any", "messages": [{"role": "user", "content": "need 40 say 7"}]}
    with (
        serving(example("mounted.py", script.url)["app"]) as url,
        openai.OpenAI(base_url=f"{url}/llm/v1", api_key="ours") as client,
    ):
        assert client.chat.completions.create(**request).choices[0].message.content == "7"
        assert httpx.post(f"{url}/llm/v1/chat/completions", json=request).status_code == 401


def test_belt(example):
    belt = example("belt.py")["Belt"]()
    belt.reset(0)
    belt.act("left" if belt.kilos > 10 else "right")
    assert belt.passed
    belt.reset(0)
    belt.advance(5)
    assert belt.passed is False
