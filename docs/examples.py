"""The examples of python.md as files, which the tests run and `make lint` gives to mypy."""

import re
import shutil
import sys
from pathlib import Path

PAGE = Path(__file__).with_name("python.md")
EXAMPLE = re.compile(r'^```python title="(.+?)"\n(.*?)^```', re.MULTILINE | re.DOTALL)


def examples() -> dict[str, str]:
    """The code of each example, by its file's name."""
    return dict(EXAMPLE.findall(PAGE.read_text()))


if __name__ == "__main__":
    folder = Path(sys.argv[1], "examples")
    shutil.rmtree(folder, ignore_errors=True)  # it may hold an example that has left the page
    folder.mkdir(parents=True)
    for name, code in examples().items():
        (folder / name).write_text(code)
