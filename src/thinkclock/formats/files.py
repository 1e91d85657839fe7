"""Users' files: reading their text and JSON within a limit of size, and writing results safely."""

import gzip
import io
import json
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from thinkclock.core.errors import InputError

_MIB = 1024**2
MAX_BYTES = 1024 * _MIB
_MOST_PACKING = 200
_ALWAYS_UNPACKED = 64 * _MIB
OWNER_ONLY = 0o600
_GZIP = ".gz"
_FILE_NAME = re.compile(r"\S*\w\.[a-z]{2,6}")

_VALUE_START = re.compile(r"[^ \t\n\r]")
"""Anything but the four characters that JSON allows between values (RFC 8259, section 2)."""


def check_file(path: Path) -> None:
    """Refuse a path that is missing, is a folder, or holds too much to read into memory."""
    if not path.exists():
        raise InputError(f"{path}: no such file; check the path.")
    if path.is_dir():
        raise InputError(f"{path} is a folder; name a file in it.")
    _check_size(str(path), path.stat().st_size)


def read_text(path: Path) -> str:
    """The whole text of a file, as `open_text` gives it."""
    with open_text(path) as file:
        return file.read()


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """The text of a UTF-8 file, without a byte-order mark, and with every line end a newline.

    A file whose name ends in .gz is unpacked first.
    """
    check_file(path)
    with io.TextIOWrapper(_open_bytes(path), encoding="utf-8-sig") as file:
        try:
            yield file
        except UnicodeDecodeError as error:
            # The error knows only the bytes that were read last.
            byte = file.buffer.tell() - len(error.object) + error.start
            raise InputError(f"{path} is not UTF-8 text (byte {byte}); save it as UTF-8.") from None


def _open_bytes(path: Path) -> BinaryIO:
    """A file's unpacked content, in which a reader can go back to the start, even of a pipe."""
    if path.suffix.lower() == _GZIP:
        return io.BytesIO(_unpacked(path))
    return path.open("rb") if path.is_file() else io.BytesIO(path.read_bytes())


def form_of(path: Path) -> str:
    """A file's format suffix in lower case, ignoring any .gz: ".csv" for "a.CSV.gz"."""
    return Path(path.name.lower().removesuffix(_GZIP)).suffix


def _unpacked(path: Path) -> bytes:
    """A gzip file's content. Its size is not known before, so reading stops at the limit."""
    try:
        with gzip.open(path) as file:
            content = file.read(min(MAX_BYTES, _most_unpacked(path)) + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is damaged or no gzip file ({error}); save it again.") from None
    _check_size(f"{path}, unpacked,", len(content))
    check_packing(path, len(content))
    return content


def _most_unpacked(path: Path) -> int:
    return max(_ALWAYS_UNPACKED, _MOST_PACKING * path.stat().st_size)


def check_packing(path: Path, unpacked_bytes: int) -> None:
    """Refuse a small file that unpacks to far more than real data would."""
    if unpacked_bytes > _most_unpacked(path):
        raise InputError(
            f"{path} unpacks to over {_MOST_PACKING} times its size, which is the limit; if it is "
            "what you meant, unpack it or save it as CSV."
        )


def text_or_file(given: str | os.PathLike[str] | None, where: str) -> str | None:
    """The text of a setting that may be given as it is, or as the file that holds it."""
    if given is None:
        return None
    # One word that ends like a file's name is a mistyped path, and no instruction to a model.
    is_text = isinstance(given, str) and not (os.path.isfile(given) or _FILE_NAME.fullmatch(given))
    text = str(given) if is_text else read_text(Path(given))
    if not text.strip():
        raise InputError(f"{where} is empty; give a text or a file that holds one.")
    return text.strip()


@contextmanager
def open_zip(path: Path) -> Iterator[zipfile.ZipFile]:
    """The archive, once its unpacked size is known to be within the limit."""
    check_file(path)
    try:
        with zipfile.ZipFile(path) as archive:
            unpacked_bytes = sum(entry.file_size for entry in archive.infolist())
            _check_size(f"{path}, unpacked,", unpacked_bytes)
            yield archive
    except (zipfile.BadZipFile, zlib.error, NotImplementedError) as error:
        raise InputError(
            f"{path} is damaged or no {path.suffix} file ({error}); save it again."
        ) from None


def _check_size(name: str, size_bytes: int) -> None:
    if size_bytes > MAX_BYTES:
        raise InputError(
            f"{name} holds {size_bytes / _MIB:,.0f} MiB, past the limit of {MAX_BYTES // _MIB:,} "
            "MiB; drop the columns or transcripts that are not needed, or split it."
        )


def json_values(text: str, name: object) -> Iterator[tuple[int, Any]]:
    """Each JSON value in a text, with the line on which it starts.

    Args:
        text: One document, JSON Lines, or several documents one after another.
        name: The file that the text came from, for an error.
    """
    decoder = json.JSONDecoder()
    line = 1
    start = 0
    end = 0
    while True:
        following = _VALUE_START.search(text, end)
        if following is None:
            return
        line += text.count("\n", start, following.start())
        start = following.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{name}, line {error.lineno}: not valid JSON ({error.msg}); mend or remove it."
            ) from None
        except (RecursionError, ValueError):  # Valid JSON, but past one of Python's own limits.
            raise InputError(
                f"{name}, line {line}: JSON nested past 900 levels, or a number past 4,300 "
                "digits; flatten or remove it."
            ) from None
        yield line, value


def json_records(text: str, name: object) -> Iterator[tuple[int, Any]]:
    """The records of JSON Lines, numbered by line, or those of a JSON list, numbered from 1."""
    for line, value in json_values(text, name):
        if isinstance(value, list):
            yield from enumerate(value, start=1)
        else:
            yield line, value


def read_versioned(path: Path, kind: str, version: int) -> dict[str, Any]:
    """A JSON document that thinkclock wrote.

    Args:
        path: The file.
        kind: The "format" that it has to state, such as "thinkclock.policy".
        version: The newest version of that format. Earlier ones are accepted too.
    """
    values = json_values(read_text(path), path)
    _, first = next(values, (1, None))
    document = check_version(first, kind, version, str(path))
    for line, _ in values:
        raise InputError(f"{path}, line {line}: more follows its one JSON document; remove that.")
    return document


def check_version(document: object, kind: str, version: int, where: str) -> dict[str, Any]:
    """The document, if it states this format and a version that can be read."""
    if not isinstance(document, dict) or document.get("format") != kind:
        raise InputError(
            f'{where} lacks "format": "{kind}"; name a file that thinkclock wrote, or add that '
            'and a "version" to your own.'
        )
    if document.get("version") not in range(1, version + 1):
        raise InputError(
            f"{where} has format version {document.get('version')}, and this release reads up to "
            f"{version}; upgrade thinkclock."
        )
    return document


@contextmanager
def laid_out_as(kind: str, path: Path) -> Iterator[None]:
    """Turn lookup and type errors from parsing a tool's JSON in the block into InputError.

    Args:
        kind: What the file is taken to be, such as "an Inspect log", for an error.
        path: The file.
    """
    try:
        yield
    except InputError:  # It is a ValueError too, but already says what is wrong.
        raise
    except (LookupError, TypeError, AttributeError, ValueError, ArithmeticError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise InputError(
            f"{path} cannot be read as {kind} ({cause}); supply the file as it was written."
        ) from None


def write_file(path: Path, content: str | bytes, *, private: bool = False) -> None:
    """Write a whole file, and its folder. A failed write leaves the old file as it was.

    Only its owner can read a file that is `private`.
    """
    if isinstance(content, str):
        content = content.encode()
    draft = path.with_name(f".{path.name}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if private:
            draft.touch(OWNER_ONLY)
        draft.write_bytes(content)
        draft.replace(path)
    except OSError as error:
        if draft.is_file():
            draft.unlink()
        raise InputError(f"Cannot write {path}: {error.strerror}; choose another place.") from None
