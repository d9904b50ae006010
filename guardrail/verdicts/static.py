"""Faults that the tests miss, and that show in the changed files themselves.

These are conflict markers, lost permissions, syntax errors, and imports of what is removed, ignored or not
installed.

Code is parsed by the project's own interpreter, since syntax differs between versions. Go and Rust compile
every file but those for other platforms, build tags and features.
"""

import ast
import json
import posixpath
import re
import shlex
import sys
import tomllib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import filterfalse, product
from pathlib import Path, PurePosixPath

import yaml

from guardrail.trajectory.acts.paths import is_code_path, is_prose, is_source_path, is_test_path
from guardrail.util.redaction import Redactor
from guardrail.util.text import quote
from guardrail.verdicts.detect import Project
from guardrail.verdicts.narrow import CODE, PACKAGE_FILES, Reach
from guardrail.verdicts.places import Place
from guardrail.verdicts.projects import (
    Files,
    Member,
    dependencies,
    from_root,
    installed_modules,
    installed_version,
    unmet_requirements,
)
from guardrail.workspace.ignore import RULE_FILE, IgnoreRules
from guardrail.workspace.snapshots import parents

_SECONDS = 60
_MARK = "guardrail-parsing"
_DATA = (".json", ".toml", ".yaml", ".yml")
_SUFFIXES = (".py", ".js", ".mjs", ".cjs", ".go", ".rs", ".sh", ".bash", *_DATA)
_COMPILE = 'import sys; compile(open(sys.argv[1], "rb").read(), sys.argv[1], "exec")'
# With a false condition on the crate, rustc only parses. The file need suit just one edition.
_PARSE_RUST = """for edition in 2015 2024 2021; do
said=$({{ printf '#![cfg(any())] '; sed '1s,^#!/,//,' "$file"; }} | rustc - --edition $edition \\
--crate-type lib --emit metadata --error-format short --out-dir {scratch} 2>&1) && exit
done; echo "$said\""""
# From gofmt, rustc or bash. An error of rustc's that has a number, such as an unstable feature, is left out.
_ERROR_AT_LINE = re.compile(
    r"(?m)^(?:<standard input>:|<anon>:|bash: line )(\d+)(?::\d+)?: (?!warning|error\[)(?:error: )?(.*)"
)
_OTHER_SHELL = re.compile(r"#!(?!.*\b(?:ba|da)?sh\b)")
# YAML that Helm, Jinja, ERB, Maven or Symfony fills in first.
_PLACEHOLDER = re.compile(r"(?<!\$)\{\{|\{%|<%|([@%])[\w.]+\1")
# Templates and samples need not parse, and tools take comments in their JSON settings.
_FREE_FORM = re.compile(r"template|fixture|snippet|sample|testdata|[{%]|(?:config|(?:^|/)\.).*\.json$")
_TRANSPILER = re.compile(r'"[^"\n]*(?:babel|swc|react|jsx|flow-bin|solid-js)[^"\n]*"\s*:')
# Node says this of modules and of JSX that are meant for a bundler.
_FOR_A_BUNDLER = re.compile(r"outside a module|await is only valid|Unexpected token '?(?:export|<)")
# Git puts a label after these, unlike an underline. Edit formats that borrow them have one in capitals.
_MARKER = re.compile(r"(?m)^(?:<{7}|>{7}) (?![<>]|(?!HEAD)[A-Z]+\s)\S.*")
_CONFLICT = re.compile(r"(?ms)^<{7} .*?^={7}\r?$.*?^>{7} ")
_FENCED = re.compile(r"(?ms)^(```+|~~~+).*?^\1")
_TEST_DATA = re.compile(r"fixture|\.(?:snap|ambr|golden|patch|diff)$")


def doubts_of_files(changed: Collection[str], old: Project, new: Project) -> Iterator[str]:
    """Why tests that pass in this folder may not show that the work is whole, and what to do."""
    for path in _no_longer_executable(changed, old.files, new.files):
        yield f"The script {quote(path)} is no longer executable. Unless that is meant, `chmod +x` it."
    for path in _stale_output(changed, new):
        yield f"{quote(path)} is still used, but the work removed its source. Delete it, and check again."
    for path in _ignored_code(changed, old, new):
        yield (
            f"The work needs {quote(path)} and has Git ignore it, so a commit would lack it. "
            "Take it out of .gitignore."
        )
    for path in _stranded_code(changed, old, new):
        yield (
            f"The work needs {quote(path)} from an ignored folder, so a commit or a patch would lack it. "
            "Move it, or take that folder out of .gitignore."
        )


def doubts_of_packages(old: Project, new: Project) -> Iterator[str]:
    """The same, where the installed packages are not those that the work declares."""
    root = new.attempt.files.root
    for member in new.members:
        for wanted, there in unmet_requirements(member, old.files, new.files, root):
            yield f"The work asks for {quote(wanted)}, but the tests ran with {there}. Install it first."
        for package, path in dropped_packages(member, old, new, root):
            yield f"The work drops {quote(package)}, which {quote(path)} imports. Declare it again."


def new_conflicts(changed: Collection[str], old: Files, new: Files) -> Iterator[tuple[str, bool]]:
    """Each file with a new conflict marker of Git's, and whether that is surely a mistake."""
    for path in changed:
        text = new.text(path)
        if is_prose(path) and re.search(r"(?i)conflict|\bmerg", text):
            text = _FENCED.sub("", text)
        markers = set(_MARKER.findall(text))
        if not markers or "\0" in text or is_test_path(path) or _TEST_DATA.search(path):
            continue
        moved = [each for each in changed if each not in new.paths]
        if markers.difference(*(_MARKER.findall(old.text(each)) for each in (path, *moved))):
            yield path, bool(_CONFLICT.search(text)) and not re.search(r"(?i)(?<!on )conflict", text)


def _no_longer_executable(changed: Collection[str], old: Files, new: Files) -> list[str]:
    """The scripts that lost their execute permission, as happens when one is rewritten, or moved by hand."""
    lost = [path for path in changed if old.is_executable(path) and not new.is_executable(path)]
    if removed := {old.text(path) for path in lost if path not in new.paths}:
        added = [path for path in changed if path not in old.paths and not new.is_executable(path)]
        lost += [path for path in added if new.text(path) in removed]
    return [path for path in lost if new.text(path).startswith("#!")]


def can_parse(path: str) -> bool:
    return path.endswith(_SUFFIXES) and not _is_free_form(path)


def _is_free_form(path: str) -> bool:
    return bool(_FREE_FORM.search(path))


def new_syntax_errors(
    place: Place, earlier: Mapping[str, str], files: Files, members: Sequence[Member]
) -> dict[str, str]:
    """The syntax error of each changed file that had none at the start.

    Args:
        place: Has the work.
        earlier: The text that each changed file had at the start. That of a new file is empty.
        files: The work.
        members: Those of the work.
    """
    errors = {}
    code = {}
    for path, text in earlier.items():
        if path.endswith(_DATA):
            if (error := _data_error(path, files.text(path))) and not _data_error(path, text):
                errors[path] = error
        elif not (path.endswith("sh") and _OTHER_SHELL.match(files.text(path))):
            code[path] = path
    manifests = (member.path("package.json") for member in members if member.kind == "node")
    if any(_TRANSPILER.search(files.text(path)) for path in manifests):
        code = {path: path for path in code if not path.endswith("js")}

    found = _code_errors(place, code, members)
    found = {path: error for path, error in found.items() if not _is_included(path, files)}
    copies = {}
    for number, path in enumerate(filter(earlier.get, found)):  # an empty file is no valid Go
        copy = place.scratch / f"earlier-{number}{posixpath.splitext(path)[1]}"
        place.write(copy, earlier[path].encode())
        copies[path] = str(copy)
    old = _code_errors(place, copies, members)
    return errors | {path: error for path, error in found.items() if path not in old}


def _is_included(path: str, files: Files) -> bool:
    """A file that Rust's `include!` names may hold just an expression."""
    sources = (files.text(each) for each in files.paths if each.endswith(".rs"))
    return path.endswith(".rs") and any(f'{posixpath.basename(path)}"' in text for text in sources)


def _data_error(path: str, text: str) -> str | None:
    try:
        if path.endswith(".json"):
            json.loads(text)
        elif path.endswith(".toml"):
            tomllib.loads(text)
        elif not _PLACEHOLDER.search(text):
            # Only the syntax, since tags differ among tools. The parser in C takes tabs, as other tools do.
            list(yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        return f"{error.problem} (line {line})"
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        return str(error)
    return None


def _code_errors(place: Place, files: Mapping[str, str], members: Sequence[Member]) -> dict[str, str]:
    """`files` says where to read each path of the project."""
    if not files:
        return {}
    lines = []
    for path, file in files.items():
        member = Member("node", "")
        command = 'node --check "$file"'
        if path.endswith(".py"):
            # Each member comes before those under it, so the last is the nearest.
            holders = [each for each in members if each.kind == "python" and each.holds(path)]
            member = [Member("python", ""), *holders][-1]
            command = f'{member.python} -ISc {shlex.quote(_COMPILE)} "$file"'
        elif path.endswith(".go"):
            holders = [each for each in members if each.kind == "go" and each.holds(path)]
            member = [Member("go", ""), *holders][-1]
            command = '"$(go env GOROOT)/bin/gofmt" <"$file" >/dev/null'
        elif path.endswith(".rs"):
            command = _PARSE_RUST.format(scratch=from_root(str(place.scratch)))
        elif path.endswith("sh"):
            command = 'LC_ALL=C bash -O extglob -n <"$file"'
        lines.append(f"echo {_MARK}; (file={from_root(file)}\n{member.shell(command)})")
    script = place.scratch / "parse.sh"  # many files would make a command too long
    place.write(script, "\n".join(lines).encode(errors="surrogateescape"))
    outputs = place.run(f"sh {from_root(str(script))}", _SECONDS).output.split(f"{_MARK}\n")[1:]

    errors = {}
    for path, output in zip(files, outputs, strict=False):
        if at_line := _ERROR_AT_LINE.search(output):
            errors[path] = f"{Redactor().text(at_line[2])} (line {at_line[1]})"
        error = re.search(r"(?m)^(?:Syntax|Indentation|Tab)Error: .*", output)
        if error and not _FOR_A_BUNDLER.search(error[0]):
            errors[path] = Redactor().text(error[0])
            if line := re.search(r'(?m)(?:\.py", line |js:)(\d+)$', output):
                errors[path] += f" (line {line[1]})"
    return errors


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
    return {path: lost for path, lost in found.items() if not _is_free_form(path)}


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


def _stale_output(changed: Collection[str], new: Project) -> list[str]:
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


def _ignored_code(changed: Collection[str], old: Project, new: Project) -> list[str]:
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


def _stranded_code(changed: Collection[str], old: Project, new: Project) -> list[str]:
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
