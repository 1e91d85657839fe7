"""Adapters for outside benchmarks. Each runs the benchmark's own files, unmodified."""

import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

from thinkclock.core.errors import InputError


def checkout_at(path: object, repository: str, landmark: str) -> Path:
    """The folder of a clone, which is known by a file or folder that every clone has."""
    remedy = f"clone https://github.com/{repository}, and give its folder as `options` path=DIR."
    if not path:
        raise InputError(f"This benchmark runs from its own repository; {remedy}")
    folder = Path(str(path)).expanduser().resolve()
    if not (folder / landmark).exists():
        raise InputError(f"{folder} has no {landmark}; {remedy}")
    return folder


def import_from(folder: Path, name: str) -> ModuleType:
    """A module of the benchmark's, from this folder and from no other copy."""
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    module = import_module(name)
    if not Path(str(module.__file__)).is_relative_to(folder):
        raise InputError(
            f"{name} is already loaded from {module.__file__}; use {folder} in a new process."
        )
    return module
