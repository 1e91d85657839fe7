"""Every example in the docs runs, in order, with the scripted server standing in for the model.

A block marked `output` has to be what the commands before it print, with `...` for any text.
"""

import re
import shlex
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from docs.reference import generate
from tests.real_servers import serve_command
from tests.scripted import solve
from thinkclock.tasks.chains import chains

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)
GOLDS = {task.request.prompt: task.answer for task in chains(8, 0, recheck=True)}
"""The scripted model gets these right, since no policy is saved from a run that passed nothing."""


def with_scripted_model(text, url):
    """A page's text, with the scripted server in place of every model that it calls."""
    text = text.replace("\\\n", "").replace("http://127.0.0.1:8000/v1", url)
    text = re.sub(r"--model local:\S+", f"--model vllm:m --base-url {url}", text)
    text = re.sub(r"--model openai:\S+", rf"\g<0> --base-url {url}", text)
    return re.sub(r'Governor\("openai:.*"', rf'\g<0>, base_url="{url}"', text)


def commands_in(code):
    for line in re.findall("^thinkclock (.*)", code, re.MULTILINE):
        yield shlex.split(line.replace("--port 8400", ""), comments=True)


def assert_shows(excerpt, printed):
    for piece in excerpt.split("...\n"):
        assert piece.strip() in printed
        printed = printed[printed.index(piece.strip()) + len(piece.strip()) :]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```sh" in page.read_text()], ids=lambda page: page.name
)
def test_its_examples_run(page, cli, script, write, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    script.answer = lambda prompt, thought: GOLDS.get(prompt) or solve(prompt, thought)
    text = with_scripted_model(page.read_text(), script.url)

    proxy_url = ""
    printed = None
    with ExitStack() as stack:
        for language, title, code in BLOCK.findall(text):
            if title:
                write(code, title)
            elif language == "python":
                exec(code.replace("http://127.0.0.1:8400", proxy_url), {})
            elif language == "output" and printed is not None:
                assert_shows(code, printed)
            elif language == "sh":
                printed = ""
                for words in commands_in(code):
                    if words[0] == "serve":
                        proxy_url, _ = stack.enter_context(serve_command(*words[1:]))
                        continue
                    outcome = cli("", *words)
                    assert outcome.code == 0, outcome.err
                    printed += outcome.out


def test_the_reference_is_that_of_the_source():
    stale = [path.name for path, text in generate.pages().items() if path.read_text() != text]
    assert not stale, "Run `make reference`."


def test_the_readme_leads_to_the_index_and_that_to_every_page():
    readme, *manual = PAGES
    assert "(docs/index.md)" in readme.read_text()
    index = ROOT / "docs" / "index.md"
    names = [page.relative_to(index.parent).as_posix() for page in manual if page != index]
    assert [name for name in names if f"({name})" not in index.read_text()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_its_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = (page.parent / (name or page.name)).read_bytes().decode(errors="replace").lower()
        headings = (
            re.sub(r"[^\w -]", "", each) for each in re.findall("^#+ (.*)", target, re.MULTILINE)
        )
        assert anchor in ["", *(each.replace(" ", "-") for each in headings)]
