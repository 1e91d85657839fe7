"""Bytes, text and JSON from a user's file, within stated limits."""

import json
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import polars as pl

from thinkclock.core.errors import InputError

MAX_BYTES = 1024**3
MAX_ROWS = 20_000_000


def check_size(name: object, size: int, limit: int = MAX_BYTES) -> None:
    if size > limit:
        raise InputError(
            f"{name} holds {size / 1024**2:,.0f} MiB, past the limit of {limit / 1024**2:,.0f} "
            "MiB; drop the columns or transcripts that are not needed, or split it."
        )


def check_file(path: Path) -> None:
    if not path.exists():
        raise InputError(f"{path}: no such file; check the path.")
    if path.is_dir():
        raise InputError(f"{path} is a folder; name a file in it.")
    check_size(path, path.stat().st_size)


def read_text(path: Path) -> str:
    check_file(path)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8."
        ) from None


@contextmanager
def open_zip(path: Path) -> Iterator[zipfile.ZipFile]:
    """The archive, once its unpacked size is known to be within the limit."""
    check_file(path)
    try:
        with zipfile.ZipFile(path) as archive:
            check_size(f"{path}, unpacked,", sum(entry.file_size for entry in archive.infolist()))
            yield archive
    except (zipfile.BadZipFile, zlib.error, NotImplementedError) as error:
        raise InputError(
            f"{path} is damaged or no {path.suffix} file ({error}); save it again."
        ) from None


def json_values(text: str, name: object) -> Iterator[tuple[int, Any]]:
    """Each JSON value in a text, with its line: one document, or JSON Lines."""
    decoder, at, line = json.JSONDecoder(), 0, 1
    skip_space = json.decoder.WHITESPACE.match  # type: ignore[attr-defined]
    while (start := skip_space(text, at).end()) < len(text):
        line += text.count("\n", at, start)
        try:
            value, at = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{name}, line {error.lineno}: not valid JSON ({error.msg}); mend or remove it."
            ) from None
        except (RecursionError, ValueError):
            raise InputError(
                f"{name}, line {line}: JSON nested past 900 levels, or a number past 4,300 "
                "digits; flatten or remove it."
            ) from None
        yield line, value
        line += text.count("\n", start, at)


def write_file(path: Path, content: str | bytes) -> None:
    """Write a whole file, and its folder. A failed write leaves the old file as it was."""
    draft = path.with_name(f".{path.name}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(content.encode() if isinstance(content, str) else content)
        draft.replace(path)
    except OSError as error:
        if draft.is_file():
            draft.unlink()
        raise InputError(f"Cannot write {path}: {error.strerror}; choose another place.") from None


def read_versioned(path: Path, kind: str, version: int) -> dict[str, Any]:
    """A JSON document that thinkclock wrote, in this version of its format or an earlier one."""
    document = next((value for _, value in json_values(read_text(path), path)), None)
    if not isinstance(document, dict) or document.get("format") != kind:
        raise InputError(f'{path} lacks "format": "{kind}"; name a file that thinkclock wrote.')
    if document.get("version") not in range(1, version + 1):
        raise InputError(
            f"{path} has format version {document.get('version')}, and this release reads up to "
            f"{version}; upgrade thinkclock."
        )
    return document


@contextmanager
def laid_out_as(kind: str, path: Path) -> Iterator[None]:
    """Read another program's JSON by its known keys; one that is missing or odd is bad input."""
    try:
        yield
    except InputError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError, ArithmeticError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"{path} cannot be read as {kind} ({cause}); supply the file as it was written."
        ) from None


def csv_text(frame: pl.DataFrame) -> str:
    """A spreadsheet would run a cell that starts like a formula, so it gets a leading quote."""
    return frame.with_columns(pl.col(pl.String).str.replace(r"^([=+\-@\t\r])", "'$1")).write_csv()
