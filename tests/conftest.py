import json
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import settings

from thinkclock.cli.app import main

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100)
settings.load_profile("seeded")

DATA = Path(__file__).parent / "data"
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
