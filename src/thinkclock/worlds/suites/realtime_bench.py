"""Realtime-Bench: its web tasks and its games, from a clone of its repository.

This follows the contract in that repository's source, and has not met the real suite.
"""

import os
import runpy
import socket
import subprocess
import sys
import tempfile
import time
import tomllib
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import product
from pathlib import Path
from threading import Thread
from typing import Any

import httpx
import numpy as np

from thinkclock.core.chat import Json
from thinkclock.core.errors import InputError, listed, quoted, suggestion
from thinkclock.worlds.protocol import World, WorldError
from thinkclock.worlds.suites import checkout_at, import_from
from thinkclock.worlds.web.actions import Action, Command, Mark
from thinkclock.worlds.web.page import IFRAME_STEP_MS, WebPage

SEEDS = (42,)
"""The published results are three attempts at this one seed."""

_SEED_SCRIPT = "realtime_tasks/game/assets/benchmark_seed.js"
_SEED_PLACEHOLDER = "__BENCHMARK_SEED__"
_RESET = """seed => {
  (async () => {
    await gameAPI.init?.({seed});
    await gameAPI.reset?.({seed});
    window.thinkclockHasReset = true;
  })();
}"""
"""Starts a game's reset without awaiting it: it may wait for a timer, and the clock is stopped."""
_HAS_RESET = """() => window.thinkclockHasReset === true ||
  (window.gameAPI !== undefined && performance.getEntriesByType("navigation")[0]?.type === "reload")
"""
_IS_LOADED = """() => window.gameAPI !== undefined && [...document.querySelectorAll("iframe")]
  .every(frame => (frame.contentDocument?.readyState ?? "complete") === "complete")
"""
_TAKES_INPUT = """() => {
  const state = gameAPI.getState();
  return state?.is_actionable === true || ["playing", "ready"].includes(state?.status);
}"""
_LONGEST_WAIT_FOR_INPUT_MS = 4000
"""The benchmark's own harness waits so long, and then starts all the same."""
_NAVIGATION_STARTS_MS = 200
"""The real time for an iframe to begin loading again, after a reset has told it to."""
_LONGEST_RESET_MS = 10_000

_LOOPBACK = "127.0.0.1"
_SERVER_START_S = 30
_RETRY_S = 0.1
_REQUEST_S = 10
_POLL = "__realtimeRuntime.poll()"
_COUNT_INPUT = "__realtimeRuntime.actionBarrierSnapshot()"
_AWAIT_INPUT = "counted => __realtimeRuntime.waitForActionBarrier(counted)"
"""The page's own wait: for input to arrive and go quiet, and then for the requests that it made."""


@dataclass(frozen=True)
class BenchTask:
    """A task's folder, `realtime_tasks/FAMILY/NAME`, and the `[metadata]` of its task.toml."""

    folder: Path
    metadata: dict[str, Any]

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def family(self) -> str:
        """`web` or `game`."""
        return self.folder.parent.name

    @property
    def checkout(self) -> Path:
        return self.folder.parents[2]

    @property
    def instruction(self) -> str:
        """The goal; for a game, with its rules and its keys."""
        goal = (self.folder / "instruction.md").read_text(encoding="utf-8").strip()
        if self.family == "web":
            return f"{goal}\n\n"
        rules = self.metadata.get("rules", "").strip()
        controls = ", ".join(self.metadata.get("keys", [])) or "mouse clicks only"
        return f"{goal}\n\nRules:\n{rules}\n\nControls: {controls}.\n\n"


def names(path: str = "", **_: Any) -> list[str]:
    """The names of the tasks that a clone has."""
    return list(_folders(path))


def find_task(name: str, path: str) -> BenchTask:
    """The task of this name in a clone."""
    folders = _folders(path)
    if name not in folders:
        raise InputError(
            f"Realtime-Bench has no task {quoted(name)} in {path}; use all, or one of "
            f"{listed(folders)}.{suggestion(name, folders)}"
        )
    definition = folders[name] / "task.toml"
    try:
        with definition.open("rb") as file:
            return BenchTask(folders[name], tomllib.load(file)["metadata"])
    except (tomllib.TOMLDecodeError, KeyError) as error:
        raise InputError(f"{definition} is damaged ({error}); restore it.") from None


def _folders(path: str) -> dict[str, Path]:
    tasks = checkout_at(path, "RealtimeAgents/Realtime-Bench", "realtime_tasks") / "realtime_tasks"
    definitions = [*sorted(tasks.glob("web/*/task.toml")), *sorted(tasks.glob("game/*/task.toml"))]
    return {definition.parent.name: definition.parent for definition in definitions}


class Game(WebPage):
    """A game, judged by the task's own tests/evaluation.py. Its score is its progress, 0 to 1.

    Args:
        task: The task.
        options: Those of any page.
    """

    own_seeds = SEEDS

    def __init__(self, task: BenchTask, **options: Any) -> None:
        super().__init__(str(task.folder / "environment" / "index.html"), **options)
        self._task = task
        import_from(task.checkout, "realtime_tasks.game.verifier")  # each evaluation imports it
        self._evaluate = runpy.run_path(str(task.folder / "tests" / "evaluation.py"))["evaluate"]
        handler = partial(_QuietHandler, directory=str(task.folder / "environment"))
        self._files = ThreadingHTTPServer((_LOOPBACK, 0), handler)
        Thread(target=self._files.serve_forever, daemon=True).start()

    def close(self) -> None:
        """Stop the browser, and the server of the game's files."""
        super().close()
        self._files.shutdown()
        self._files.server_close()

    def _open(self, seed: int) -> None:
        """Load and reset the game with this seed, and take its baseline score."""
        page = self._page
        metadata = self._task.metadata
        seed_script = (self._task.checkout / _SEED_SCRIPT).read_text(encoding="utf-8")
        page.add_init_script(seed_script.replace(_SEED_PLACEHOLDER, str(seed)))
        self._stop_clock()
        page.goto(f"http://{_LOOPBACK}:{self._files.server_port}/{metadata.get('url_suffix', '')}")
        self._run_clock_until("window.gameAPI !== undefined")
        page.evaluate(_RESET, seed)
        page.wait_for_timeout(_NAVIGATION_STARTS_MS)
        page.wait_for_function(_IS_LOADED)
        self._run_clock_until(_HAS_RESET)
        self._comes_about(_TAKES_INPUT, _LONGEST_WAIT_FOR_INPUT_MS)
        applied_seed = page.evaluate("window.__benchmarkSeed")
        if applied_seed != seed:
            raise WorldError(f"{self._task.name} has the seed {applied_seed}, and not {seed}")

        self._first_value: float | None = None
        self._best_value: float | None = None
        self._judge()  # the baseline is taken before the game is let go
        if metadata.get("deferred_start"):
            page.evaluate("gameAPI.activate?.()")

    def _longest_step_ms(self) -> int:
        """Short steps even with no iframe, since a score may peak and fall again."""
        return IFRAME_STEP_MS

    def _judge(self) -> None:
        """Score the game's state against its first and best scores, with the task's evaluator."""
        state = self._page.evaluate("gameAPI.getState()")
        value = self._evaluate(state)["score_current"]
        if value is not None:
            if self._first_value is None:
                self._first_value = value
            if self._best_value is None or value > self._best_value:
                self._best_value = value
        verdict = self._evaluate(state, saved_start=self._first_value, saved_best=self._best_value)
        self.score = verdict["progress"]
        if verdict["resolved"] or verdict["terminal"]:
            self.passed = bool(verdict["resolved"])

    def _run_clock_until(self, condition: str) -> None:
        if not self._comes_about(condition, _LONGEST_RESET_MS):
            raise WorldError(f"the gameAPI of {self._task.name} did not get ready")

    def _comes_about(self, condition: str, within_ms: int) -> bool:
        """Let the game set itself up. This is before the episode, so it is charged to nobody."""
        for _ in range(within_ms // IFRAME_STEP_MS):
            if self._page.evaluate(condition):
                return True
            self._pass_time(IFRAME_STEP_MS)
        return False

    def _read(self) -> tuple[str, dict[str, Mark]]:
        """With a legend, also where the lines of any board on a canvas are."""
        text, marks = super()._read()
        canvases = self._task.metadata.get("interactables", {}).get("canvases", [])
        boards = [canvas for canvas in canvases if self._has_legend and "grid" in canvas]
        for board, frame in product(boards, self._page.frames):
            element = frame.query_selector(board["selector"])
            if box := element and element.bounding_box():
                grid = board["grid"]
                columns = _places(grid["column_labels"], box["x"], box["width"], grid["inset_x"])
                rows = _places(grid["row_labels"], box["y"], box["height"], grid["inset_y"])
                text += f"\n{board['label']}. X of each column: {columns}. Y of each row: {rows}."
        return text, marks


def _places(labels: list[str], start: float, length: float, inset: float) -> str:
    """Where evenly spaced lines lie, if the outer two are a share of the length from the edges.

    >>> _places(["A", "B", "C"], 100, 200, 0.1)
    'A=120, B=200, C=280'
    """
    pixels = np.linspace(start + inset * length, start + (1 - inset) * length, len(labels))
    return ", ".join(f"{label}={pixel:.0f}" for label, pixel in zip(labels, pixels, strict=True))


class _QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing: a line for each file would bury the progress bar."""


class WebTask(WebPage):
    """A page of the benchmark's Flask server. The browser's own clock is left alone.

    The server holds one episode for each task, so each world starts a server of its own.

    Args:
        task: The task.
        python: The interpreter that runs the server, if the clone has an environment of its own.
        options: Those of any page.
    """

    own_seeds = SEEDS

    def __init__(self, task: BenchTask, python: str = sys.executable, **options: Any) -> None:
        super().__init__(f"http://{_LOOPBACK}", **options)  # the port is known once it has started
        self._task = task
        self._python = python
        self._server: _Server | None = None

    def reset(self, seed: int) -> None:
        """Have the server start an episode with its time frozen, and open that."""
        if self._server is None:
            self._server = _Server(self._task, self._python)
        name = self._task.name
        self._episode = self._server.ask("POST", f"/api/reset/{name}", json={"seed": seed})
        self._url = self._server.url + self._episode["path"]
        self._set_clock("configure", fps=1 / self.frame_s)
        super().reset(seed)

    def close(self) -> None:
        """Stop the browser and the server."""
        super().close()
        if self._server is not None:
            self._server.stop()

    def _open(self, seed: int) -> None:
        self._page.goto(self._url)
        self._page.wait_for_function("globalThis.__realtimeRuntime !== undefined")
        self._page.evaluate(_POLL)

    def _pass_time(self, milliseconds: int) -> None:
        self._set_clock("advance", frames=milliseconds / 1000 / self.frame_s)
        self._page.evaluate(_POLL)

    def _perform(self, action: Command | Action) -> str:
        gives_input = not isinstance(action, Action) or action.action != "wait"
        self._input_before = self._page.evaluate(_COUNT_INPUT) if gives_input else None
        return super()._perform(action)

    def _settle(self) -> None:
        """Let any request that the input caused reach the server before time goes on."""
        if self._input_before is not None:
            self._page.evaluate(_AWAIT_INPUT, self._input_before)
        self._page.evaluate(_POLL)

    def _judge(self) -> None:
        """Ask the server whether the episode has ended, and if so, whether it passed."""
        assert self._server is not None
        name = self._task.name
        query = {"episode": self._episode["episode"]}
        state = self._server.ask("GET", f"/api/{name}/state", params=query)
        if state.get("resolved") or state.get("terminal_reason"):
            query["generation"] = state["generation"]
            evaluation = self._server.ask("GET", f"/api/evaluation/{name}", params=query)
            self.passed = bool(evaluation.get("resolved"))

    def _set_clock(self, operation: str, **fields: float) -> None:
        """Send an operation, `configure` or `advance`, to the server's clock for this episode."""
        assert self._server is not None
        authority = {key: self._episode[key] for key in ("episode", "control_token")}
        path = f"/api/clock/{self._task.name}/{operation}"
        self._server.ask("POST", path, json=authority | fields)


class _Server:
    """The benchmark's Flask process, on a free port of this machine."""

    def __init__(self, task: BenchTask, python: str) -> None:
        with socket.create_server((_LOOPBACK, 0)) as probe:
            port = probe.getsockname()[1]
        self.url = f"http://{_LOOPBACK}:{port}"
        self._client = httpx.Client(base_url=self.url, timeout=_REQUEST_S, trust_env=False)
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (`stop` closes it)
        self._process = subprocess.Popen(
            [python, "-m", "realtime_tasks.web.app"],
            cwd=task.checkout,
            env=os.environ | {"RT_SUITE_HOST": _LOOPBACK, "RT_SUITE_PORT": str(port)},
            stdout=self._output,
            stderr=self._output,
        )
        if not self._becomes_healthy():
            self._output.seek(0)
            last_line = self._output.read().decode(errors="replace").strip().rpartition("\n")[2]
            self.stop()
            raise WorldError(f"the server of Realtime-Bench did not start: {last_line}")

    def ask(self, method: str, path: str, **arguments: Any) -> Json:
        """The JSON with which it answers a request."""
        response = self._client.request(method, path, **arguments)
        if response.is_error:
            raise WorldError(f"{path} answered HTTP {response.status_code}: {response.text[:200]}")
        answer: Json = response.json()
        return answer

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._client.close()
        self._output.close()

    def _becomes_healthy(self) -> bool:
        """Poll /health until the server answers. False if it fails, exits or times out."""
        give_up_at = time.monotonic() + _SERVER_START_S
        while self._process.poll() is None and time.monotonic() < give_up_at:
            with suppress(httpx.TransportError):
                return self._client.get("/health").is_success
            time.sleep(_RETRY_S)
        return False


def open_task(name: str, path: str = "", observe: str = "screenshot", **options: Any) -> World:
    """One task as a world, shown as the benchmark shows it unless `options` say otherwise."""
    task = find_task(name, path)
    usual: dict[str, Any] = {
        "scenario": task.family,
        "viewport": "1920x1080",
        "legend": True,
        "instruction": task.instruction,
    }
    world_class = Game if task.family == "game" else WebTask
    return world_class(task, observe=observe, **(usual | options))
