"""Find the user's own modules that an agent imports, so that a change to one is noticed."""

import ast
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path

_INSTALLED = {"site-packages", "dist-packages"}


def sources_of(module: str) -> dict[str, str]:
    """The source of `module` and of all that it imports, by name, without installed packages.

    It reads the source and runs none, so it also finds an import inside a function that has not been called.
    """
    sources: dict[str, str] = {}
    waiting = [module]
    while waiting:
        name = waiting.pop()
        if not name or name in sources:
            continue
        waiting.append(name.rpartition(".")[0])
        if file := _find(name):
            source = file.read_bytes()
            sources[name] = source.decode(errors="replace").replace("\r\n", "\n")
            waiting += _imported(source, name if file.name == "__init__.py" else name.rpartition(".")[0])
    return sources


def _find(name: str) -> Path | None:
    top, *rest = name.split(".")
    if top == "guardrail" or top in sys.stdlib_module_names:
        return None
    try:
        spec = importlib.util.find_spec(top)
    except ValueError:  # a script that is running, which has no spec
        return None
    if not spec:
        return None
    places = [Path(folder, *rest) for folder in spec.submodule_search_locations or ()]
    files = [
        file for place in places for file in (place / "__init__.py", place.with_name(f"{place.name}.py"))
    ]
    if not places and not rest and spec.origin:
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
