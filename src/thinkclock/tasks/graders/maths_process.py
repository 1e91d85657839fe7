"""math-verify in a process of its own, so that no reply can hang a run.

SymPy may work for hours on a short reply such as 9^{9^{9^9}}. math-verify limits that with a
signal, which only a program's main thread can use. A process can be stopped from anywhere.
"""

import asyncio
import atexit
import json
import subprocess
import sys
import threading
from contextlib import suppress
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path

from thinkclock.core.errors import needs_extra

TIME_LIMIT_S = 5.0
_WORKER = Path(__file__).with_name("maths_worker.py")


class _Worker:
    """The process. It starts when it is first needed, and again after it has been stopped."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._one_at_a_time = threading.Lock()

    def compare(self, gold: str, stated: str) -> bool | None:
        """Whether two expressions are equal; None if that took too long to tell."""
        with self._one_at_a_time:
            process = self._running_process()
            assert process.stdin is not None and process.stdout is not None  # noqa: PT018
            timer = threading.Timer(TIME_LIMIT_S, process.kill)
            timer.start()
            try:
                print(json.dumps([gold, stated]), file=process.stdin, flush=True)
                verdict = process.stdout.readline().strip()
            finally:
                timer.cancel()
            if not verdict:
                self.stop()
                return None
            return verdict == "true"

    def stop(self) -> None:
        """End the process, if there is one."""
        if self._process is not None:
            with suppress(BrokenPipeError), self._process as process:
                process.kill()
            self._process = None

    def _running_process(self) -> subprocess.Popen[str]:
        """The worker process, started if need be, once it has said that it is ready."""
        if self._process is not None and self._process.poll() is None:
            return self._process
        self.stop()
        require_math_verify()
        # -P keeps the worker's folder off its path, where numbers.py would hide Python's own.
        process = subprocess.Popen(
            [sys.executable, "-P", _WORKER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        self._process = process
        # Wait for "ready", so that its imports do not count towards the first time limit.
        if process.stdout is None or not process.stdout.readline():
            raise RuntimeError("math-verify did not start; reinstall thinkclock[math]")
        return process


_worker = _Worker()
atexit.register(_worker.stop)


def require_math_verify() -> None:
    """Raise the command that installs math-verify, if it is missing."""
    with needs_extra("math"):
        if find_spec("math_verify") is None:
            raise ImportError("No module named 'math_verify'")


async def are_equivalent(gold: str, stated: str) -> bool:
    """Whether two LaTeX expressions have the same value. Raises TimeoutError if it cannot tell."""
    same = await asyncio.to_thread(_remembered_compare, gold, stated)
    if same is None:
        raise TimeoutError(f"the answer could not be compared within {TIME_LIMIT_S:g} s")
    return same


@lru_cache(maxsize=4096)
def _remembered_compare(gold: str, stated: str) -> bool | None:
    """A cached comparison, since the budgets of one attempt often give the same answer."""
    return _worker.compare(gold, stated)
