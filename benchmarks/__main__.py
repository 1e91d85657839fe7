"""Run the named benchmarks, or all of them, each in a process of its own. The slowest are last.

Each starts afresh. With `--resume`, `desk` and `live` go on from where they were stopped.
"""

import argparse
import subprocess
import sys

ALL = [
    *("curves", "graders", "languages", "planning", "until_clear", "episodes", "run_size"),
    *(
        "report",
        "pages",
        "miniwob",
        "realtimegym",
        "proxy",
        "peers",
        "fitting",
        "stopping",
        "tuning",
        "traffic",
        "load",
        "noise",
        "tokens",
        "sharing",
        "engine",
        "engine_gpu",
        "miniwob_live",
        "desk",
        "live",
        "live_stopping",
        "live_vllm",
        "live_forms",
        "handover",
    ),
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", default=ALL)
parser.add_argument("--resume", action="store_true")
arguments = parser.parse_args()

for name in arguments.names:
    print(f"\n== {name}", flush=True)
    command = [sys.executable, "-m", f"benchmarks.{name}"]
    if arguments.resume:
        command.append("--resume")
    subprocess.run(command, check=True)
