"""The base install, from a wheel and from a git URL, outside the checkout."""

import subprocess
import sys
import venv
from pathlib import Path

import pytest
import typer

from tests.conftest import DATA
from thinkclock.cli.app import app

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "-q"]
RUN = "--tasks chains --budgets 8 --out run --model"
PLAY = "--budgets 8 --out run --model local:m"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """An environment with the wheel in it, and no extra."""
    home = tmp_path_factory.mktemp("home")
    venv.create(home)
    subprocess.run([*PIP, "wheel", "--no-deps", "-w", home, ROOT], check=True)
    install(home, next(home.glob("*.whl")))
    return home


def install(home, *what):
    python = home / "bin" / "python"
    subprocess.run([*PIP, "--python", python, "install", "--no-compile", *what], check=True)


def command(home, words):
    return subprocess.run(
        [home / "bin" / "thinkclock", *words.split()], cwd=home, capture_output=True, text=True
    )


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_without_torch(home, source):
    if source == "git":
        if not (ROOT / ".git").exists():
            pytest.skip("this copy is not a git repository")
        install(home, "--force-reinstall", "--no-deps", f"git+{ROOT.as_uri()}")
    done = command(home, f"demo --out {source}")
    assert done.stdout.startswith("Of 500 requests"), done.stderr
    assert (home / source / "report.html").is_file()
    assert not list(home.glob("lib/*/site-packages/torch"))


@pytest.mark.parametrize("name", typer.main.get_command(app).commands)
def test_help_needs_no_extra(home, name):
    done = command(home, f"{name} --help")
    assert done.stdout.startswith(f"Usage: thinkclock {name}"), done.stderr


@pytest.mark.parametrize(
    ("words", "extra"),
    [
        (f"measure {RUN} local:m", "local"),
        (f"measure {RUN} vllm:m", "openai"),
        (f"measure {RUN} anthropic:m", "anthropic"),
        (f"measure {RUN} gemini:m", "gemini"),
        (f"measure {RUN} local:m --executor ray", "ray"),
        (f"measure {RUN} local:m --grader math", "math"),
        (f"measure {RUN} local:m --tasks reasoning-gym:chain_sum", "reasoning-gym"),
        (f"serve --model vllm:m --policy {DATA / 'policy-v1.json'}", "serve"),
        (f"play gym:CartPole-v1 {PLAY}", "gymnasium"),
        (f"play booking {PLAY}", "web"),
    ],
    ids=lambda value: value.split()[0],
)
def test_a_command_names_the_extra_that_it_needs(home, words, extra):
    done = command(home, words)
    assert (done.returncode, f"thinkclock[{extra}]" in done.stderr) == (2, True), done.stderr
