import asyncio
import json
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import settings

from tests import llama
from tests.scripted import Direct, Script, in_virtual_time, serving
from tests.templated import template_file
from thinkclock.cli.app import main
from thinkclock.models.protocol import Control
from thinkclock.models.providers import ModelSpec

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100)
settings.load_profile("seeded")

DATA = Path(__file__).parent / "data"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
COMMAND = [sys.executable, "-m", "thinkclock"]
KEY = "sk-not-for-any-log"
PUBLIC_DATA = Path(__file__).parents[2] / "shared" / "data"


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)

    @property
    def words(self):
        """Both streams on one line, whatever their wrapping."""
        return " ".join((self.out + self.err).split())


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the command in this process, in an empty folder. The first argument is split."""
    monkeypatch.chdir(tmp_path)

    def run(words, *arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([*words.split(), *map(str, arguments)])
        return Outcome(stop.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture
def write(tmp_path):
    def write(text, name="trials.csv"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return write


@pytest.fixture
def public():
    if not PUBLIC_DATA.is_dir():
        pytest.skip("the public sample files are not redistributed with the project")
    return PUBLIC_DATA


@pytest.fixture
def smollm2():
    return DATA / "measured_smollm2.csv"


@pytest.fixture
def script(monkeypatch):
    """A scripted server. A test sets its fields."""
    for vendor in ("OPENAI", "ANTHROPIC", "GEMINI"):
        monkeypatch.setenv(f"{vendor}_API_KEY", KEY)
    script = Script()
    with serving(script.app()) as script.url:
        yield script


@pytest.fixture
def tasks(write):
    """Four tasks, which take 10, 30, 50 and 70 tokens of thinking."""
    rows = (f"t{need},need {need} say {need + 1},{need + 1}\n" for need in (10, 30, 50, 70))
    return write("id,prompt,answer\n" + "".join(rows), "tasks.csv")


@pytest.fixture
def measure(cli, script, tasks):
    """Runs `measure` on those tasks and the scripted server, into the folder `run`."""

    def measure(flags="", budgets="0,20,40,80", model="vllm:m"):
        words = f"measure --model {model} --base-url {script.url} --budgets {budgets} --out run"
        return cli(f"{words} {flags}", "--tasks", tasks)

    return measure


@pytest.fixture
def stored(cli):
    """Gives the trials in the folder `run`, as `show --json` does."""
    return lambda flags="": cli(f"show run --json --limit 999 {flags}").json["rows"]


@pytest.fixture
def virtual(monkeypatch):
    """A script that every provider calls directly, with whole commands run in virtual time."""
    script = Script()
    controls = (Control.CUT, Control.BUDGET, Control.EFFORT)
    monkeypatch.setattr(ModelSpec, "open", lambda _: Direct(script, controls))
    monkeypatch.setattr(asyncio, "run", in_virtual_time)
    return script


@pytest.fixture
def policy(write):
    """Writes a policy from {seconds left: budget}, for a server that takes 10 ms a token."""

    def policy(steps, /, **fields):
        steps = [{"from_s": from_s, "budget": budget} for from_s, budget in steps.items()]
        document = {"format": "thinkclock.policy", "version": 1, "steps": steps}
        usual = {"speed": {"latency_s": 0.01, "first_token_s": 0.02}, "answer_tokens": 2}
        return write(json.dumps(document | usual | fields), "policy.json")

    return policy


def downloaded(name):
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(name, allow_patterns=["*.json", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


@pytest.fixture(scope="session")
def small_model():
    """The folder of the embedded model that the tests use."""
    return downloaded(SMALL_MODEL)


@pytest.fixture(scope="session")
def vision_model():
    """The folder of the embedded model that sees pictures."""
    return downloaded(VISION_MODEL)


@pytest.fixture(scope="session")
def small_gguf(request, tmp_path_factory):
    if not shutil.which("llama-server") and not shutil.which("ollama"):
        pytest.skip("neither llama-server nor ollama is on the PATH")
    weights = tmp_path_factory.mktemp("llama") / "small.gguf"
    llama.convert(Path(request.getfixturevalue("small_model")), weights)
    return weights


@pytest.fixture(scope="session")
def llama_server(small_gguf):
    with llama.serve(small_gguf, small_gguf.with_suffix(".log")) as url:
        yield url


@pytest.fixture(scope="session")
def llama_with_qwen3(small_gguf):
    """A real llama-server, on the small model's weights under the chat template of Qwen3."""
    template = template_file("qwen3")
    log = small_gguf.with_name("qwen3.log")
    with llama.serve(small_gguf, log, "--chat-template-file", template) as url:
        yield url


@pytest.fixture(scope="session")
def chromium():
    return shutil.which("chromium") or pytest.skip("chromium is not on the PATH")
