"""The environment in which a Ray that thinkclock starts keeps to this machine."""

import os
import site
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory


@contextmanager
def private_ray() -> Iterator[None]:
    """Import and start Ray inside this. It then listens on loopback, and reports to no one."""
    settings = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, on any system
        "RAY_USAGE_STATS_ENABLED": "0",
        "PYTHONUSERBASE": site.getuserbase(),
        "HOME": _home().name,
    }
    before = {name: os.environ[name] for name in settings.keys() & os.environ.keys()}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)


@cache
def _home() -> TemporaryDirectory[str]:
    """Without this file at home, Ray calls the clouds' metadata addresses, reporting or not."""
    home = TemporaryDirectory(prefix="thinkclock-ray-")
    Path(home.name, "ray_bootstrap_config.yaml").write_text("{}")
    return home
