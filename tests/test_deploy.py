"""The files for deploying: their own commands and probes, run here with no container."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import httpx
import kubernetes_validate
import pytest
import yaml

from tests.real_servers import serve_command
from tests.scripted import eventually
from thinkclock.core.time import parse_duration

ROOT = Path(__file__).parents[1]
COMPOSE = ROOT / "deploy" / "compose.yaml"
MANIFESTS = list(yaml.safe_load_all((ROOT / "deploy" / "kubernetes.yaml").read_text()))
POD = MANIFESTS[0]["spec"]["template"]["spec"]
PROXY, VLLM = POD["containers"]


def test_the_manifests_fit_the_schema_of_kubernetes():
    for manifest in MANIFESTS:
        assert kubernetes_validate.validate(manifest, "1.33", strict=True)


def test_compose_takes_its_file(monkeypatch):
    if not shutil.which("docker-compose"):
        pytest.skip("docker-compose is not installed")
    monkeypatch.setenv("THINKCLOCK_API_KEY", "a key for clients")
    command = ["docker-compose", "-f", COMPOSE, "config", "--format", "json"]
    config = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert Path(config["services"]["thinkclock"]["build"]["context"], "Dockerfile").is_file()


def test_vllm_outlasts_the_proxys_last_request():
    flags = dict(each.split("=") for each in PROXY["args"])
    last_reply_s = sum(parse_duration(flags[name], name) for name in ("--drain", "--deadline"))
    vllm_stops_s = VLLM["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert last_reply_s < vllm_stops_s < POD["terminationGracePeriodSeconds"]


@pytest.mark.parametrize(
    "arguments",
    [PROXY["args"], yaml.safe_load(COMPOSE.read_text())["services"]["thinkclock"]["command"]],
    ids=["kubernetes", "compose"],
)
def test_its_arguments_serve_and_its_probes_need_no_key(arguments, script, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("THINKCLOCK_API_KEY", "a-key-for-clients")
    local = [re.sub(r"http://[\w.]+:8000/v1", script.url, each) for each in arguments]
    ready, alive = (PROXY[name]["httpGet"]["path"] for name in ("readinessProbe", "livenessProbe"))
    with serve_command(*local) as (url, server):
        body = {"model": "any", "messages": [{"role": "user", "content": "need 1 say 7"}]}
        key = {"authorization": "Bearer a-key-for-clients"}
        reply = httpx.post(f"{url}/v1/chat/completions", json=body, headers=key, timeout=30)
        assert reply.json()["choices"][0]["message"]["content"] == "7"
        assert httpx.get(url + ready).status_code == 200

        server.terminate()
        eventually(lambda: httpx.get(url + ready).status_code == 503)
        assert httpx.get(url + alive).status_code == 200
        server.kill()
