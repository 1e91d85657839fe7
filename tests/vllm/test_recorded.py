"""What a real vLLM sent, replayed through the adapter. See `make record-vllm`."""

import json

import httpx
import pytest

from tests.proxy.clients import APIS, body_for
from tests.scripted import serving
from tests.templated import TemplatedServer
from tests.vllm import cases, recordings
from tests.vllm.server import MODEL, SETUPS, USUAL
from thinkclock.formats.serve_config import ProxySettings, ServedModel
from thinkclock.proxy.app import ProxyApp
from thinkclock.proxy.backends import open_backend


@pytest.mark.parametrize(
    ("setup", "case"),
    [(setup, case) for setup in SETUPS for case in cases.cases_of(setup)],
    ids=lambda each: getattr(each, "__name__", None) or str(each),
)
def test_case(setup, case, tokenizer):
    exchanges = recordings.load(setup, case.__name__)
    with recordings.replaying(exchanges) as url:
        session = cases.run(case, setup, url)
    cases.assert_counts_are_the_servers(case, session, exchanges, tokenizer)


@pytest.mark.parametrize("api", APIS)
def test_a_forced_answer_is_not_counted_as_thinking_in_any_api(api, policy, tmp_path):
    """vLLM's usage says that all 40 tokens of this forced answer are thinking."""
    exchanges = recordings.load(USUAL, "full_ending")
    assert exchanges[-1]["reply"][-1]["usage"]["completion_tokens_details"] == {
        "reasoning_tokens": 40
    }
    rules = policy({0: 24}, control="cut", prefill="content")
    cap = {"max_output_tokens" if api.path.endswith("responses") else "max_tokens": 64}
    body = body_for(api, cases.QUESTION, temperature=0, **cap)
    log = tmp_path / "requests.jsonl"
    with recordings.replaying(exchanges + recordings.load(USUAL, "check")) as url:
        served = ServedModel(model=f"vllm:{MODEL}", base_url=f"{url}/v1", policy=rules)
        with serving(ProxyApp([open_backend(served)], ProxySettings(log=log))) as address:
            reply = httpx.post(address + api.path, json=body).json()

    usage = reply["usage"]
    details = usage.get("completion_tokens_details") or usage["output_tokens_details"]
    line = json.loads(log.read_text())
    assert reply["thinkclock"]["thinking_tokens"] == line["thinking_tokens"] == 24
    assert list(details.values()) == [24]
    assert line["output_tokens"] == 64
    assert line["prompt_tokens"] == sum(each["counted"]["prompt"] for each in exchanges)


@pytest.mark.parametrize(
    ("case", "call"), [("own_budget", 0), ("full_ending", 1)], ids=["thinking", "forced"]
)
def test_the_templated_server_opens_and_closes_a_stream_as_vllm_does(case, call):
    def outline(chunks):
        """The deltas' fields and the counts of the first chunks, and the fields of the last."""
        opening = [
            (
                list(chunk["choices"][0]["delta"]),
                chunk["usage"]["completion_tokens"],
                chunk["usage"]["completion_tokens_details"],
            )
            for chunk in chunks[:4]
        ]
        return opening, chunks[-1]["choices"], sorted(chunks[-1]["usage"])

    recorded = recordings.load(USUAL, case)[call]
    with serving(TemplatedServer("qwen3").app()) as url:
        text = httpx.post(url + recorded["route"], json=recorded["body"]).text
    chunks = [json.loads(line.removeprefix("data: ")) for line in text.splitlines() if line]
    assert outline(chunks) == outline(recorded["reply"])
