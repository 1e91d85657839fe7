"""Arguments of the public functions: their types and defaults, and a run's folder."""

import inspect
import os
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from numbers import Integral, Real
from pathlib import Path
from tempfile import TemporaryDirectory
from types import NoneType, UnionType
from typing import Any, TypeAlias
from uuid import uuid4

from thinkclock.core.errors import InputError

FilePath: TypeAlias = str | os.PathLike[str]

_KINDS: dict[object, tuple[Any, str]] = {
    str: (str, "a text"),
    os.PathLike: (os.PathLike, "a path"),
    int: (Integral, "a whole number"),
    float: (Real, "a number"),
    Mapping: (Mapping, "a dict"),
    Sequence: (Sequence, "a list"),
    Iterable: (Iterable, "a list"),
    Callable: (Callable, "a function"),
}
"""For an annotation, the class that a value has to be an instance of, and that class in words."""


def check_types(function: Callable[..., Any], arguments: Mapping[str, object]) -> None:
    """Refuse an argument that its annotation rules out, before it fails far from its cause.

    An argument that may be an object of another class, such as a model, is checked where it is
    used.
    """
    for name, annotation in typing.get_type_hints(function).items():
        if name not in arguments:
            continue
        value = arguments[name]
        allowed = kinds_of(annotation)
        if value is None and NoneType in allowed:
            continue
        allowed = [kind for kind in allowed if kind is not NoneType]
        if not all(kind in _KINDS for kind in allowed):
            continue
        if not any(isinstance(value, _KINDS[kind][0]) for kind in allowed):
            wanted = " or ".join(dict.fromkeys(_KINDS[kind][1] for kind in allowed))
            raise InputError(f"`{name}` is of the type {type(value).__name__}; give {wanted}.")


def kinds_of(annotation: object) -> list[object]:
    """The classes that an annotation allows, without their type arguments.

    >>> kinds_of(int | list[str] | None)
    [<class 'int'>, <class 'list'>, <class 'NoneType'>]
    """
    is_union = typing.get_origin(annotation) in (typing.Union, UnionType)
    options = typing.get_args(annotation) if is_union else [annotation]
    return [typing.get_origin(option) or option for option in options]


def defaults_of(function: Callable[..., Any]) -> dict[str, Any]:
    """The default of each argument that has one."""
    parameters = inspect.signature(function).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty}


def output_path(path: FilePath) -> Path:
    """The file that a result is to be saved to."""
    check_types(output_path, {"path": path})
    return Path(path)


def run_folder(out: FilePath | None) -> Path:
    """The folder that the user named, or else a new one that lasts until Python exits."""
    if out is not None:
        return Path(out)
    return Path(_temporary_folder().name, f"run-{uuid4().hex[:8]}")


@cache
def _temporary_folder() -> TemporaryDirectory[str]:
    # It belongs to no result, since a run's path may be kept when its result is not.
    return TemporaryDirectory(prefix="thinkclock-")
