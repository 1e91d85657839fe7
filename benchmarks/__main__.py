"""Run the named benchmarks, or all of them, each in a process of its own."""

import subprocess
import sys

ALL = ("planning",)

for name in sys.argv[1:] or ALL:
    print(f"\n== {name}", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
