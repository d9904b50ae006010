"""The user's own functions: calling them, and finding the code and the data that they depend on."""

import ast
import asyncio
import importlib.util
import inspect
import os
import sys
import sysconfig
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

from guardrail.util.redaction import Redactor
from guardrail.util.text import shorten
from guardrail.workspace.home import home

Function = str | Callable[..., Any]  # the function itself, or `module:function`
OpenedFiles = dict[str, bool]  # by path: whether it was only ever read

MAX_JOBS = 1024
_INSTALLED = {"site-packages", "dist-packages"}
_SYSTEM = ("/dev", "/etc", "/proc", "/run", "/sys", "/var/run", sysconfig.get_path("stdlib"))
_OPENED_BY: dict[tuple[str, str], OpenedFiles] = defaultdict(dict)  # by a function's module and name
_opened_now: ContextVar[OpenedFiles | None] = ContextVar("opened_now", default=None)
_loop: asyncio.AbstractEventLoop | None = None
_starting_loop = threading.Lock()


def users_function(function: Function) -> Callable[..., Any]:
    if callable(function):
        return function
    module, name = _names_of(function)
    with _noting_files(function):
        found: Callable[..., Any] = getattr(importlib.import_module(module), name)
    return found


def call_users(function: Function, *arguments: Any, **options: Any) -> Any:
    """Call a user's function, which may be async, and wait for its result."""
    with _noting_files(function), _exit_as_error():
        result = users_function(function)(*arguments, **options)
        if not inspect.iscoroutine(result):
            return result

        async def awaited() -> Any:
            with _exit_as_error():  # or it would end the event loop
                return await result

        return asyncio.run_coroutine_threadsafe(awaited(), _event_loop()).result()


def describe_error(error: BaseException) -> str:
    """The error, and the last place in the user's own code that it passed through."""
    text = shorten(Redactor().text(f"{type(error).__name__}: {error}"), 500)
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        file = frame.f_code.co_filename
        if not (_is_library(package) or _INSTALLED.intersection(Path(file).parts) or file.startswith("<")):
            return f"{text} (at {file}:{line}, in {frame.f_code.co_name})"
    return text


def files_opened_by(function: Function) -> OpenedFiles:
    """The data files that `function` has opened in this process, when it was imported or called."""
    system = (*_SYSTEM, str(home()))
    found = {}
    for name, only_read in _OPENED_BY[_names_of(function)].copy().items():
        path = Path(name)
        is_code = path.suffix in (".py", ".pyc") or _INSTALLED.intersection(path.parts)
        if not (is_code or any(map(path.is_relative_to, system))):
            found[name] = only_read
    return found


def sources_of(agent: Function, grader: Function | None) -> dict[str, str]:
    """The source of the agent's module and of all that it imports, by name, without installed packages.

    It reads the source and runs none, so it also finds an import inside a function that has not been called.
    """
    sources: dict[str, str] = {}
    waiting = [_names_of(agent)[0]]
    while waiting:
        name = waiting.pop()
        if not name or name in sources:
            continue
        waiting.append(name.rpartition(".")[0])
        if file := _find(name):
            source = file.read_bytes()
            sources[name] = source.decode(errors="replace").replace("\r\n", "\n")
            package = name if file.name == "__init__.py" else name.rpartition(".")[0]
            waiting += _imported(source, package)

    # The grader may share the agent's file, and a change to it needs only new grades.
    if grader and (module := _names_of(grader)[0]) in sources:
        grader_name = getattr(users_function(grader), "__name__", "")
        sources[module] = _without(sources[module], lambda node: getattr(node, "name", None) == grader_name)
    # A script may also hold the experiment's definition, in which prices and `jobs` may change.
    if "__main__" in sources:
        sources["__main__"] = _without(sources["__main__"], _calls_ab)
    return sources


def _names_of(function: Function) -> tuple[str, str]:
    if isinstance(function, str):
        module, _, name = function.partition(":")
        return module, name
    function = getattr(function, "func", function)  # of a partial
    return str(function.__module__), getattr(function, "__qualname__", "")


@contextmanager
def _exit_as_error() -> Iterator[None]:
    try:
        yield
    except SystemExit as exit:
        cause = RuntimeError(f"the function called sys.exit({exit.code!r})")
        raise cause.with_traceback(exit.__traceback__) from None


def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all trials, since a module's clients and locks belong to the loop that first used them."""
    global _loop
    with _starting_loop:
        if not _loop:
            _loop = asyncio.new_event_loop()
            _loop.set_default_executor(ThreadPoolExecutor(MAX_JOBS))  # each trial's guard may need a thread
            threading.Thread(target=_loop.run_forever, daemon=True, name="guardrail-agents").start()
        return _loop


@contextmanager
def _noting_files(function: Function) -> Iterator[None]:
    _add_audit_hook()
    token = _opened_now.set(_OPENED_BY[_names_of(function)])
    try:
        yield
    finally:
        _opened_now.reset(token)


@cache  # Python cannot remove such a hook, so it is added once
def _add_audit_hook() -> None:
    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or (opened := _opened_now.get()) is None:
            return
        file, mode, flags = arguments
        if mode and not isinstance(file, int):  # `os.open` gives no mode, and its path may be relative
            path = os.path.abspath(os.fsdecode(file))
            opened[path] = opened.get(path, True) and not flags & (os.O_WRONLY | os.O_RDWR)

    sys.addaudithook(note)


def _is_library(package: str) -> bool:
    return package == "guardrail" or package in sys.stdlib_module_names


def _without(source: str, is_dropped: Callable[[ast.stmt], bool]) -> str:
    module = ast.parse(source)
    module.body = [node for node in module.body if not is_dropped(node)]
    return ast.unparse(module)


def _calls_ab(statement: ast.stmt) -> bool:
    called = (ast.unparse(node.func) for node in ast.walk(statement) if isinstance(node, ast.Call))
    return any(name.rpartition(".")[2] == "ab" for name in called)


def _find(name: str) -> Path | None:
    top, *rest = name.split(".")
    if _is_library(top):
        return None
    if top == "__main__":
        files = [Path(getattr(sys.modules[top], "__file__", ""))]
    else:
        try:
            spec = importlib.util.find_spec(top)
        except ValueError:  # a module that was made in memory
            return None
        if not spec:
            return None
        files = []
        for folder in spec.submodule_search_locations or ():
            place = Path(folder, *rest)
            files += [place / "__init__.py", place.with_name(f"{place.name}.py")]
        if not files and not rest and spec.origin:
            files = [Path(spec.origin)]
    own = (file for file in files if file.suffix == ".py" and not _INSTALLED.intersection(file.parts))
    return next((file for file in own if file.is_file()), None)


def _imported(source: bytes, package: str) -> Iterator[str]:
    """Names that may be modules. `from a import b` gives a.b, whether or not b is one."""
    try:
        nodes = ast.walk(ast.parse(source))
    except SyntaxError:  # importing it will report that
        return
    for node in nodes:
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module, names, level):
                above = package.rsplit(".", level - 1)[0] if level else ""
                yield from (".".join(filter(None, (above, module, alias.name))) for alias in names)
            case ast.Call(
                ast.Name("import_module") | ast.Attribute(attr="import_module"), [ast.Constant(str(name))]
            ):
                yield name.lstrip(".")
