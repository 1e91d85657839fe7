import json
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

import thinkclock
from tests.conftest import COMMAND
from tests.scripted import eventually
from thinkclock.run.executors import private_ray
from thinkclock.worlds.auction import Auction

GRADED = ("task", "attempt", "budget", "correct", "thinking", "answer", "output_tokens")


@pytest.fixture(scope="module")
def cluster():
    """Two nodes on loopback. One has a GPU to claim, in Ray's books."""
    small = {"num_cpus": 1, "object_store_memory": 80 * 1024**2}
    with private_ray():
        from ray.cluster_utils import Cluster

        nodes = Cluster(initialize_head=True, head_node_args=small | {"include_dashboard": False})
        nodes.add_node(**small, num_gpus=1)
    assert nodes.address.startswith("127.0.0.1:")
    yield {"executor": "ray", "ray_address": nodes.address}
    nodes.shutdown()


def graded(run):
    trials = thinkclock.show(run, limit=999).to_dict()["rows"]
    return sorted(tuple(trial[name] for name in GRADED) for trial in trials)


def workers():
    ours = psutil.Process().children(recursive=True)
    return [each for each in ours if each.is_running() and each.name().startswith("ray::Worker")]


def test_a_ray_of_its_own_listens_on_loopback_alone(script, tasks, tmp_path):
    script.token_s = 0.02
    words = (
        f"measure --model vllm:m --base-url {script.url} --budgets 80 --attempts 1 --count 2 --json"
    )
    command = [
        *COMMAND,
        *words.split(),
        "--executor",
        "ray",
        "--tasks",
        tasks,
        "--out",
        tmp_path / "run",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as driver, ExitStack() as stack:
        stack.callback(driver.terminate)
        eventually(lambda: script.requests or driver.poll() is not None)
        ours = {driver.pid, *(each.pid for each in psutil.Process(driver.pid).children(True))}
        sockets = [each for each in psutil.net_connections() if each.pid in ours]
        assert json.load(driver.stdout)["rows"][0]["accuracy"] == 1
    listening = {
        each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.status == "LISTEN"
    }
    assert listening == {"127.0.0.1"}


def test_two_nodes_give_the_local_trials_though_a_worker_is_killed(
    cluster, script, tasks, tmp_path
):
    flags = {"base_url": script.url, "tasks": tasks, "budgets": "20,40,80", "attempts": 5}
    local = thinkclock.measure("vllm:m", out=tmp_path / "local", **flags)
    seeds = {request["seed"] for request in script.requests}
    script.requests.clear()
    script.token_s = 0.004

    def kill_one():
        eventually(lambda: len(script.requests) > 25)
        nodes = {worker.parent().pid for worker in workers()}
        workers()[0].kill()
        return nodes

    with ThreadPoolExecutor(1) as thread:
        nodes = thread.submit(kill_one)
        spread = thinkclock.measure("vllm:m", out=tmp_path / "ray", **flags, **cluster)
    assert len(nodes.result()) == 2
    assert graded(spread) == graded(local)
    assert {request["seed"] for request in script.requests} == seeds
    records = map(json.loads, (spread.path / "log.jsonl").read_text().splitlines())
    trials = [record for record in records if record["type"] == "trial"]
    assert len(trials) == 60
    assert {trial["host"] for trial in trials} == {os.uname().nodename}
    assert {trial["concurrency"] for trial in trials} == {1, 2}


def test_a_worker_samples_the_embedded_model_as_this_process_does(
    cluster, small_model, write, tmp_path
):
    tasks = write("prompt,answer\nWhat is 2 + 2?,4\n", "tasks.csv")
    flags = {"tasks": tasks, "budgets": [4, 10], "attempts": 2, "answer_tokens": 4, "check": False}
    local, spread = (
        thinkclock.measure(f"local:{small_model}", out=tmp_path / str(at), **flags, **where)
        for at, where in enumerate([{}, cluster | {"workers": 1}])
    )
    assert graded(spread) == graded(local)


def test_episodes_run_on_a_worker_that_claims_the_gpu(cluster, script, tmp_path):
    class NeedsGpu(Auction):
        def observe(self):
            import ray

            seen = super().observe()
            has_gpu = ray.is_initialized() and len(ray.get_gpu_ids()) == 1
            return seen if has_gpu or seen is None else "This process has no GPU."

    def bid(prompt, _):
        lot = re.search(r"Lot \d+:.*", prompt)
        return "wait" if lot is None else Auction.solve(lot[0])

    script.answer = bid
    flags = {"base_url": script.url, "budgets": "0", "episodes": 2, "clock": "token", **cluster}
    run = thinkclock.play(NeedsGpu, "vllm:m", out=tmp_path / "run", gpus=1, check=False, **flags)
    assert run.table["correct"].to_list() == [True, True]
    with pytest.raises(thinkclock.InputError, match="room for 1 worker"):
        thinkclock.play("auction", "vllm:m", out=tmp_path / "more", gpus=1, workers=2, **flags)
