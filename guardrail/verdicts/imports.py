"""Find imports that the tests do not show to be broken: of what is removed, ignored or not installed."""

import ast
import posixpath
import re
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import filterfalse, product
from pathlib import Path, PurePosixPath

from guardrail.trajectory.acts.paths import is_code_path, is_source_path
from guardrail.verdicts.detect import Project
from guardrail.verdicts.narrow import CODE, PACKAGE_FILES, Reach
from guardrail.verdicts.projects import (
    Files,
    Member,
    dependencies,
    installed_modules,
    installed_version,
)
from guardrail.verdicts.syntax import is_free_form
from guardrail.workspace.ignore import RULE_FILE, IgnoreRules
from guardrail.workspace.tree import parents

_BUILT = re.compile(r"(?:^|/)(?:dist|build|out|target|\.?venv)(?:/|$)|generated|_version\.py$|_pb2|\.pb\.")
_NOT_WRITTEN = re.compile(rf"{_BUILT.pattern}|(?:^|/)(?:\.[^/]*|node_modules|deps|vendor|gen)(?:/|$)")
_BUILD_SETTINGS = re.compile(r"(?:^|/)(?:package\.json|tsconfig[^/]*\.json|[Mm]akefile|buf\.gen\.yaml)$")
_PYTHON_IMPORT = re.compile(r"(?m)^[ \t]*(?:from[ \t]+(\.*)([\w.]*)[ \t]+)?import[ \t]+(\([^)]*\)|[^#\n]*)")
# A relative path, or one after an alias for a folder of the project, as in "@/lib/cart" and "$lib/cart".
_NODE_IMPORT = re.compile(r"""\b(?:from|require|import)[ (]*["'](?:([@~]/|\$)|(?=\.\.?/))([^"'\n]+)["']""")
_DEFINITION = re.compile(r"(?m)^(?:(?:async def|def|class) +(?=\w)|(?=\w+ *(?::.*)?=))(\w+)")
_COMPUTES_NAMES = re.compile(r"import \*|(?m:^def __getattr__)|\b(?:globals|locals|vars|exec)\(|sys\.modules")
# Only at the top of a file, since one further in may be optional, or part of a comment or a string.
_NODE_TOP_IMPORT = re.compile(
    r"""(?m)^(?:(?:import|export)\b[\w\s{},*$]*?(?:from)? *|(?:const|let|var) [\w\s{},:$]+= *require\()"""
    r"""["']([^"'\n]+)["']"""
)
# As Python, Node, the test runners and the type checkers say it.
_NOT_FOUND = re.compile(
    r"(?:[Mm]odule named|find (?:module|package)|(?:file for|path to) module|load url"
    r"""|resolve import|effect import of|not installed for|^Import) ["']?([\w@][\w./@-]*)"""
)
_IN_NODE = "assert buffer crypto events fs http https os path process punycode querystring stream url util"
# Code may have these without declaring them.
_BUILT_IN = {"python": [*sys.stdlib_module_names, "setuptools"], "node": _IN_NODE.split()}


def broken_imports(changed: Collection[str], old: Files, new: Files) -> dict[str, str]:
    """Each file that still imports a module or a name that the work removed, and what that is.

    It errs towards finding nothing: an import that is guarded, or a name that may be computed, is left alone.
    """
    ignores_more = _changes_ignore_rules(changed)  # a file that has left Git may be generated from now on
    required_by = cache(lambda importer: set(_required_by(importer, new)))
    found: dict[str, str] = {}
    for path in changed:
        is_removed = path not in new.paths
        if path not in old.paths or (is_removed and (ignores_more or _has_successor(path, new))):
            continue
        if CODE["python"].search(path):
            found.update(_python_importers(path, old, new, required_by))
        elif CODE["node"].search(path) and is_removed:
            module = _module(path)
            users = (each for each in new.paths if CODE["node"].search(each))
            near = (each for each in users if posixpath.basename(module) in new.text(each))
            found.update((each, path) for each in near if module in required_by(each))
    return {path: lost for path, lost in found.items() if not is_free_form(path)}


def _has_successor(path: str, files: Files) -> bool:
    """Whether its module is still there in another form, such as a folder, or a file in another language."""
    module = _module(path)
    return any(each.startswith((f"{module}.", f"{module}/")) for each in files.paths)


def _module(path: str) -> str:
    return re.sub(r"/__init__\.py$|/index\.(?!py)\w+$|\.\w+$", "", path)


def _python_importers(
    path: str, old: Files, new: Files, required_by: Callable[[str], set[str]]
) -> Iterator[tuple[str, str]]:
    module = _module(path)
    package, name = posixpath.split(module)
    if path in new.paths:
        text = new.text(path)
        lost = set(_DEFINITION.findall(old.text(path))).difference(re.findall(r"\w+", text))
        if not lost or _COMPUTES_NAMES.search(text):
            return
        targets = {f"{module}/{each}" for each in lost if not _has_successor(f"{module}/{each}.py", new)}
    else:
        # Without a package around it, an installed module of that name may take its place.
        parent = f"{package}/__init__.py"
        if parent not in new.paths or _COMPUTES_NAMES.search(new.text(parent)):
            return
        lost = {name}
        targets = {module}
    for importer in new.paths:
        if importer.endswith(".py") and any(each in new.text(importer) for each in lost):
            for target in targets & required_by(importer):
                what = f"{posixpath.basename(target)} from {path}" if path in new.paths else path
                yield importer, what


def _required_by(path: str, files: Files) -> Iterator[str]:
    """What a file cannot do without, each as a path with no suffix: a module, or a name inside one."""
    if CODE["node"].search(path):
        for name in _NODE_TOP_IMPORT.findall(files.text(path)):
            if name.startswith("."):
                target = posixpath.normpath(posixpath.join(posixpath.dirname(path), name))
                yield CODE["node"].sub("", target).removesuffix("/index")
            else:
                yield from parents(f"/{name}/")
        return
    waiting: list[ast.AST] = []
    with suppress(SyntaxError, ValueError, RecursionError):  # it may be for a later Python
        waiting.append(ast.parse(files.text(path)))
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.Import):
            for alias in node.names:
                module = _resolve(alias.name, 0, path, files)
                yield from (module, *parents(module))
        elif isinstance(node, ast.ImportFrom):
            module = _resolve(node.module or "", node.level, path, files)
            yield from (module, *parents(module))
            # A name that a package defines need not be a module of it.
            defined = re.findall(r"\w+", files.text(f"{module}/__init__.py"))
            yield from (f"{module}/{alias.name}" for alias in node.names if alias.name not in defined)
        elif not isinstance(node, ast.Try | ast.If | ast.With):
            waiting += ast.iter_child_nodes(node)


def _resolve(name: str, level: int, importer: str, files: Files) -> str:
    """The path, with no suffix, of the module that an import names. Absolute if it is not the project's."""
    parts = name.split(".")
    if level:
        return posixpath.normpath(posixpath.join(importer, "../" * level, *parts))
    for root in (*parents(importer), "", "src"):
        top = posixpath.join(root, parts[0])
        is_there = f"{top}.py" in files.paths or f"{top}/__init__.py" in files.paths
        if is_there and f"{root}/__init__.py" not in files.paths:
            return posixpath.join(root, *parts)
    return posixpath.join("/", *parts)


def package_to_install(error: str, members: Sequence[Member], old: Files, new: Files, root: Path) -> str:
    """A package that the work declares and did not install, if that may be why an import has this error."""
    for module, member in product(_NOT_FOUND.findall(error), members):
        is_own = any(_resolve(module, 0, member.path("src/"), files)[0] != "/" for files in (old, new))
        # Until a Python package is installed, nothing says which modules it has.
        may_be_any = member.kind == "python" and not is_own
        for package, _ in sorted(dependencies(member, new).items() - dependencies(member, old).items()):
            is_named = f"{module}/".startswith(f"{package.removeprefix('@types/')}/")
            if (is_named or may_be_any) and not installed_version(member, package, root):
                return package
    return ""


def dropped_packages(member: Member, old: Project, new: Project, root: Path) -> Iterator[tuple[str, str]]:
    """Each package that a member no longer declares, with a file of its code that cannot do without it."""
    files = new.files
    kept = dependencies(member, files)
    for package, is_needed in dependencies(member, old.files).items():
        if not is_needed or package in kept or package in _BUILT_IN[member.kind]:
            continue
        sources = filter(is_source_path, filter(CODE[member.kind].search, filter(member.holds, files.paths)))
        for module, path in product(installed_modules(member, package, root), sources):
            if module in files.text(path) and f"/{module}" in _required_by(path, files):
                holders = [each for each in new.members if each.kind == member.kind and each.holds(path)]
                others = ((each, name) for each in holders for name in dependencies(each, files))
                if not any(module in installed_modules(*other, root, depth=2) for other in others):
                    yield package, path


def stale_output(changed: Collection[str], new: Project) -> list[str]:
    """The ignored files that were compiled from TypeScript that the work removed, and that are still used."""
    files = new.files
    workspace = new.attempt.files.workspace
    removed = [path for path in changed if path not in files.paths and re.search(r"\.[cm]?tsx?$", path)]
    if not (workspace and removed):
        return []
    folders = [path for path, is_folder in workspace.left_out.items() if is_folder]

    def outputs(source: str) -> set[str]:
        module = posixpath.splitext(source)[0]
        places = [module]
        for folder in folders:
            inside = posixpath.relpath(module, posixpath.dirname(folder) or ".")
            tails = () if inside.startswith("../") else (inside, inside.partition("/")[2])
            places += [posixpath.join(folder, form, tail) for form in ("", "cjs", "esm") for tail in tails]
        return {place + suffix for place in places for suffix in (".js", ".cjs", ".mjs")}

    code = list(filter(CODE["node"].search, files.paths))
    used = {file for path in code for file in _imported_files(path, files)}
    for member in new.members:
        named = re.findall(r"[\w./-]+\.[cm]?js\b", files.text(member.path("package.json")))
        used.update(posixpath.normpath(member.path(name)) for name in named)
    wanted = {file for path in removed for file in outputs(path) if path in used or file in used}
    wanted = wanted.difference(files.paths, *map(outputs, set(code).intersection(changed)))
    return workspace.stranded(wanted) if wanted else []


def ignored_code(changed: Collection[str], old: Project, new: Project) -> list[str]:
    """The code that the work needs, and that its own change to a .gitignore would keep out of a commit."""
    workspace = new.attempt.files.workspace
    if not workspace or not _changes_ignore_rules(changed):
        return []
    before = _ignore_rules(old.files)
    now = _ignore_rules(new.files)
    # Under `guardrail check` the new rules are already in force, so the snapshot lacks those files.
    added = {path: False for path in changed if path in new.files.paths and path not in old.files.paths}
    candidates = [
        path
        for path, is_folder in (added | workspace.left_out).items()
        if (is_folder or is_code_path(path))
        and now.covers(path, is_folder)
        and not before.covers(path, is_folder)
        and not _BUILT.search(path)
    ]
    kept = [path for path in new.files.paths if is_code_path(path) and path not in candidates]
    kept_names = {PurePosixPath(path).stem for path in kept}
    users = set(kept).intersection(changed)
    reach = Reach(new.files)
    return sorted(
        path
        for path in candidates
        if PurePosixPath(path).stem not in kept_names - set(PACKAGE_FILES)  # an import may mean the other
        and (path.endswith(".go") or any(reach.imports(user, path) for user in users))
    )


def stranded_code(changed: Collection[str], old: Project, new: Project) -> list[str]:
    """The code that the work begins to import from a folder that was ignored already, as `lib` often is."""
    workspace = new.attempt.files.workspace
    if not workspace:
        return []
    left_out = (path for path, is_folder in workspace.left_out.items() if is_folder)
    folders = list(filterfalse(_NOT_WRITTEN.search, left_out))
    if not folders:
        return []
    imported = {file for path in changed for file in _imported_files(path, new.files)}
    wanted: list[str] = []
    for folder in folders:
        inside = [file for file in imported if file.startswith(f"{folder}/")]
        if inside and not _is_provided(folder, old.files, new.files):
            wanted += inside
    return workspace.stranded(wanted) if wanted else []


def _is_provided(folder: str, old: Files, new: Files) -> bool:
    """Whether a project has a way to fill an ignored folder: a build names it, or the start used it too."""
    name = posixpath.basename(folder)
    names_it = re.compile(rf"""(?m)[\s"'/=]{re.escape(name)}(?:[\s/]|["'](?!\s*:)|$)""")
    builds = (path for path in new.paths if _BUILD_SETTINGS.search(path))
    if any(names_it.search(new.text(path)) for path in builds):
        return True
    users = (path for path in old.paths if is_code_path(path) and name in old.text(path))
    return any(file.startswith(f"{folder}/") for path in users for file in _imported_files(path, old))


def _imported_files(path: str, files: Files) -> set[str]:
    """The paths that the imports of a Python or JavaScript file may stand for."""
    here = posixpath.dirname(path)
    roots = {"", "src", *parents(path)}
    modules = []
    endings: Sequence[str] = ()
    if CODE["python"].search(path):
        endings = (".py", "/__init__.py")
        for dots, package, names in _PYTHON_IMPORT.findall(files.text(path)):
            bases = [posixpath.join(here, "../" * (len(dots) - 1))] if dots else roots
            dotted = [package, *(f"{package}.{name}" for name in re.findall(r"[\w.]+", names))]
            modules += [(base, each.strip(".").replace(".", "/")) for base in bases for each in dotted]
    elif CODE["node"].search(path):
        suffixes = (".js", ".jsx", ".mjs", ".cjs", ".ts", ".tsx", ".mts", ".vue", ".svelte")
        endings = [index + suffix for index in ("", "/index") for suffix in suffixes]
        for alias, name in _NODE_IMPORT.findall(files.text(path)):
            module = name.removesuffix(posixpath.splitext(name)[1]) if CODE["node"].search(name) else name
            modules += [(base, module) for base in (roots if alias else [here])]
    return {posixpath.normpath(posixpath.join(*module)) + ending for module in modules for ending in endings}


def _changes_ignore_rules(changed: Collection[str]) -> bool:
    return any(posixpath.basename(path) == RULE_FILE for path in changed)


def _ignore_rules(files: Files) -> IgnoreRules:
    paths = [path for path in files.paths if posixpath.basename(path) == RULE_FILE]
    return IgnoreRules(files={posixpath.dirname(path): files.text(path) for path in paths})
