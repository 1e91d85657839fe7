"""Run the named benchmarks, or all of them, each in a process of its own. The slowest are last."""

import subprocess
import sys

ALL = "curves planning until_clear episodes slowdown proxy peers sharing desk live"

for name in sys.argv[1:] or ALL.split():
    print(f"\n== {name}", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
