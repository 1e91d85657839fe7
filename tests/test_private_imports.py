"""No dependency can break us by changing what it never promised to keep."""

import ast
import importlib
from functools import partial
from pathlib import Path
from threading import Thread

import httpx
import pytest
import uvicorn
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route

import thinkclock
from thinkclock.proxy.server import listen, run_until_interrupted, url_of

SOURCE = Path(thinkclock.__file__).parent
UNDOCUMENTED = ("uvicorn.protocols", "uvicorn.lifespan", "uvicorn.loops", "openai.lib")
"""Modules that are their packages' own business, though no underscore says so."""
CATCHES_A_FAILED_IMPORT = {"ImportError", "Exception"}


def is_private(path):
    parts = path.split(".")
    has_underscore = any(part.startswith("_") and not part.endswith("__") for part in parts)
    return parts[0] != "thinkclock" and (has_underscore or path.startswith(UNDOCUMENTED))


def imported_by(node):
    """The dotted paths that a node imports."""
    match node:
        case ast.Import(names):
            return [each.name for each in names]
        case ast.ImportFrom(module, names, level=0):
            return [f"{module}.{each.name}" for each in names]
        case ast.Call(function, [ast.Constant(str(path)), *_]):
            return [path] if ast.unparse(function).endswith("import_module") else []
    return []


def has_fallback(node):
    """Whether it is a `try` that goes on after a failed import, and does not raise."""
    for handler in node.handlers if isinstance(node, ast.Try) else ():
        caught = {each.id for each in ast.walk(handler.type) if isinstance(each, ast.Name)}
        if caught & CATCHES_A_FAILED_IMPORT:
            return not any(isinstance(each, ast.Raise) for each in ast.walk(handler))
    return False


def bare_private_imports(code):
    nodes = list(ast.walk(ast.parse(code)))
    guarded = {statement for node in filter(has_fallback, nodes) for statement in node.body}
    guarded |= {inner for statement in guarded for inner in ast.walk(statement)}
    paths = [path for node in nodes if node not in guarded for path in imported_by(node)]
    return list(filter(is_private, paths))


def test_every_private_import_has_a_fallback():
    found = {path: bare_private_imports(path.read_text()) for path in SOURCE.rglob("*.py")}
    assert {path: imports for path, imports in found.items() if imports} == {}


@pytest.mark.parametrize(
    ("code", "is_refused"),
    [
        ("import a._b", True),
        ("def f():\n from a import _b", True),
        ("importlib.import_module('a._b')", True),
        ("from uvicorn.protocols.http import h11_impl", True),
        ("try:\n import a._b\nexcept KeyError:\n pass", True),
        ("try:\n import a._b\nexcept ImportError:\n raise InputError()", True),
        ("try:\n import a\nexcept ImportError:\n import _a", True),
        ("try:\n import a._b\nexcept (ImportError, KeyError):\n b = None", False),
        ("from a import __version__, b as _b", False),
    ],
)
def test_the_scan_tells_them_apart(code, is_refused):
    assert bool(bare_private_imports(code)) == is_refused


def test_the_proxy_serves_when_uvicorn_has_moved_its_protocol(monkeypatch, caplog):
    importlib.import_module("uvicorn.protocols.http.auto")  # so that uvicorn itself still finds it
    monkeypatch.delattr("uvicorn.protocols.http.httptools_impl.HttpToolsProtocol")
    # No signal reaches a server in a thread, so it is told to end after one request.
    monkeypatch.setattr(uvicorn, "Config", partial(uvicorn.Config, limit_max_requests=1))
    app = Starlette(routes=[Route("/v1", PlainTextResponse("served"))])
    with listen("127.0.0.1", 0, api_key=None) as listener:
        url = url_of("127.0.0.1", listener)
        server = Thread(target=run_until_interrupted, args=(app, listener, 30), daemon=True)
        server.start()
        assert httpx.get(url, timeout=30).text == "served"
        server.join()
    assert "cannot be dropped" in caplog.text
