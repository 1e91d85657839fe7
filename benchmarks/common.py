"""Timing, servers and reporting that the benchmarks share."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

MODEL = "local:HuggingFaceTB/SmolLM2-360M-Instruct"
BUDGETS = (0, 32, 64, 96, 128, 160, 256)
CHAINS = Path(__file__).with_name("chains.csv")
"""That model's trials on the family `chains`, under those budgets."""
OUT = Path("runs")
LITELLM = os.environ.get("LITELLM", ".venv/litellm/bin/litellm")
KEY = "sk-benchmark"


def results_folder(name):
    """Where a long benchmark keeps its results. It is emptied, unless `--resume` was given."""
    folder = OUT / f"benchmark-{name}"
    if "--resume" not in sys.argv:
        shutil.rmtree(folder, ignore_errors=True)
    elif folder.exists():
        print(f"Resuming: the figures include what {folder} already held.", flush=True)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def timed(work, repeats=1):
    """The shortest of several runs, in seconds, and what the last one returned."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
    return min(times), result


def figure(name, value, *, at_least=None, at_most=None):
    verdict = ""
    if at_least is not None:
        verdict = f"  (target >= {at_least:.3g}: {'met' if value >= at_least else 'MISSED'})"
    if at_most is not None:
        verdict = f"  (target <= {at_most:.3g}: {'met' if value <= at_most else 'MISSED'})"
    print(f"{name}: {value:.4g}{verdict}", flush=True)


@contextmanager
def server(*command, **options):
    """Runs a command that ends in `--port`, and gives its process and its address."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([*map(str, command), str(port)], **options) as process:
        try:
            while process.poll() is None:
                with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            assert process.poll() is None, f"{command} did not start"
            yield process, f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def upstream(**script):
    """The tests' scripted server, in a process of its own so that its work is not counted."""
    return server(sys.executable, "-m", "benchmarks.upstream", json.dumps(script), "--port")


def litellm(routes, folder):
    """LiteLLM, with the parameters of each of its models by name."""
    models = [{"model_name": name, "litellm_params": route} for name, route in routes.items()]
    config = {"model_list": models, "general_settings": {"master_key": KEY}}
    (folder / "litellm.yaml").write_text(json.dumps(config))
    flags = ["--config", folder / "litellm.yaml", "--host", "127.0.0.1"]
    offline = os.environ | {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_TELEMETRY": "False"}
    return server(
        LITELLM, *flags, "--port", env=offline, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
