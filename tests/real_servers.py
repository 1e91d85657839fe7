"""The main line through a real server: measure, plan, and serve to an OpenAI client."""

import subprocess
from contextlib import contextmanager

import httpx
import openai

from tests.conftest import COMMAND


@contextmanager
def serve_command(*flags):
    """Runs `thinkclock serve` on a free port, and gives its address and its process."""
    command = [*COMMAND, "serve", *map(str, flags), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            announcement = next(line for line in server.stderr if line.startswith("Serving"))
            yield announcement.split()[-1].removesuffix("/v1"), server
        finally:
            server.kill()


@contextmanager
def proxy(model, url, policy):
    """Runs `thinkclock serve`, and gives a client of it."""
    with (
        serve_command("--model", model, "--base-url", url, "--policy", policy) as (address, _),
        openai.OpenAI(base_url=f"{address}/v1", api_key="-", max_retries=0) as client,
    ):
        yield client


def is_checking(address):
    """Whether a proxy's check of forcing is still running."""
    models = httpx.get(f"{address}/health").json()["models"]
    return any(model["checking"] for model in models.values())
