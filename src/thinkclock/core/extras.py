"""Code that is imported only when it is asked for: an extra's, or a user's own."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from thinkclock.core.errors import InputError, quoted


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import into the command that installs it."""
    try:
        yield
    except ImportError as error:
        raise InputError(
            f'This needs the extra "{extra}" ({error}); install thinkclock[{extra}], which in a '
            f'clone is: pip install ".[{extra}]"'
        ) from None


def load_object(reference: str, flag: str) -> Any:
    """What `module:name` refers to. The module may be in the current folder."""
    module, _, name = reference.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return getattr(import_module(module.removesuffix(".py")), name)
    except Exception as error:
        raise InputError(
            f"{flag}: cannot load {quoted(reference)} ({error}); write module:name, for a module "
            "that is installed or in the current folder."
        ) from None
