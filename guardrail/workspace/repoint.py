"""Makes what leads to the original lead to the copy: editable installs, scripts and links.

These are shell scripts, because they serve a `Remote` too.
"""

import re
from collections.abc import Iterable, Iterator
from shlex import join, quote

# Only files that tools write the project's path in. In any other, `/app` may well mean something else.
_NAMES = "*.pth *.egg-link *editable*.py direct_url.json pyvenv.cfg .modules.yaml .git"
_NAMES += " CMakeCache.txt *.cmake *.make *.ninja Makefile Makefile2 config.status *.d"
_REPOINT = r"""find "$@" -type f -size -2000 \( -path '*/bin/*' -o -path '*/.bin/*' {names} \) \
  -exec grep -lIF -e "$old" {{}} + | while IFS= read -r file; do
  sed -E -i.moved -e "$edit" -e "$edit" "$file" && rm -f "$file.moved" || echo failed
done
absolute='-lname /*'; find . -prune -lname x || absolute=
set -f; find "$@" -type l $absolute | while IFS= read -r link; do
  target=$(readlink "$link")
  case $target in "$old" | "$old"/*)
    rm "$link" && ln -s "$new${{target#"$old"}}" "$link" || echo failed ;;
  esac
done"""

# pytest's bytecode names the test's file, and Cargo builds the project's path into tests.
DROP_BUILT_PATHS = r"""find . -name .git -prune -o -name node_modules -prune -o -type f \
  \( -name '*-pytest-*.pyc' -exec rm {} + -o -name '*.rs' -exec touch {} + \)"""

# Loaded by every Python that a command starts. It also serves an environment outside the project, which the
# guard cannot edit, and any kind of editable install. It must run on old versions of Python.
_PYTHON_HOOK = """import os
import sys

OLD, NEW = {old!a}, {new!a}


def moved(path):
    real = os.path.realpath(path) if os.path.isabs(path) else path
    for old in OLD:
        if (real + "/").startswith(old + "/") and not (real + "/").startswith(NEW + "/"):
            return NEW + real[len(old):]
    return path


class FromTheCopy(object):
    @staticmethod
    def find_spec(name, path=None, target=None):
        for finder in sys.meta_path[sys.meta_path.index(FromTheCopy) + 1:]:
            spec = "editable" in repr(finder).lower() and finder.find_spec(name, path, target)
            if spec and spec.has_location and moved(spec.origin) != spec.origin:
                from importlib.machinery import PathFinder
                from importlib.util import spec_from_file_location
                found = PathFinder.find_spec(name, path)
                return found if found and found.loader else spec_from_file_location(name, moved(spec.origin))

    @staticmethod
    def find_module(name, path=None):
        return None


sys.path[:] = [moved(path) for path in sys.path if path != os.path.dirname(__file__)]
for module in list(sys.modules.values()):
    for name, paths in getattr(module, "NAMESPACES", {{}}).items() if "editable" in repr(module) else ():
        paths[:] = map(moved, paths)
sys.meta_path.insert(0, FromTheCopy)
this = sys.modules.pop("sitecustomize")
try:
    import sitecustomize
except ImportError:
    sys.modules["sitecustomize"] = this
"""


def scripts(old: str, new: str, paths: list[str]) -> Iterator[str]:
    """Scripts that repoint the left-out `paths`. Each is short enough for a `Remote`, and prints nothing."""
    edit = _edit(old, new)
    body = _REPOINT.format(names=" ".join(f"-o -name {quote(name)}" for name in _NAMES.split()))
    for first in range(0, len(paths), 20):
        some = join(f"./{path}" for path in paths[first : first + 20])
        yield f"{_variables({'old': old, 'new': new, 'edit': edit})}export LC_ALL=C; set -- {some}\n{body}"


def copy_folder(old: str, new: str, with_git: bool) -> str:
    """A script that copies a folder, and prints a line if that worked."""
    skips_git = str(not with_git).lower()
    return f"""{_variables({"old": old, "new": new})}rm -rf "$new"; mkdir -p "$new" && cd "$old" || exit
echo 'gitdir: /guardrail/this-copy-has-no-repository' > "$new/../.git"
for part in * .[!.]* ..?*; do
  [ "$part" = .git ] && {skips_git} && continue
  if [ -e "$part" ] || [ -L "$part" ]; then cp -a "./$part" "$new/" || exit; fi
done; echo"""


def shell_variables(old: Iterable[str], new: str, hook: str) -> str:
    """Shell lines that point the variables of a `Remote` at the copy."""
    edits = join(word for path in old for word in ("-e", _edit(path, new)))
    return f"""PATH=$(printf %s "$PATH" | sed -E {edits})
export PYTHONPATH={quote(hook)}${{PYTHONPATH:+:$PYTHONPATH}}"""


def python_hook(old: Iterable[str], new: str) -> str:
    """A `sitecustomize.py` under which Python imports from `new` what it would from one of `old`."""
    return _PYTHON_HOOK.format(old=list(old), new=new)


def in_text(text: str, old: str, new: str, keep: str) -> str:
    """A command or a variable's value with the path `old` replaced, except as a part of the path `keep`."""
    pattern = rf"({re.escape(new)}|{re.escape(keep)}/)|(?<![\w.-]){re.escape(old)}(?![\w.-])"
    return re.sub(pattern, lambda found: found[1] or new, text)


def _edit(old: str, new: str) -> str:
    """The `sed -E` command that does the same."""
    pattern = re.sub(r"[][\\.^$*+?(){}|#]", r"\\\g<0>", old)
    replacement = re.sub(r"[\\&#]", r"\\\g<0>", new)
    return rf"s#(^|[^[:alnum:]._-]|-[IL]){pattern}($|[^[:alnum:]._-])#\1{replacement}\2#g"


def _variables(values: dict[str, str]) -> str:
    return "".join(f"{name}={quote(value)}\n" for name, value in values.items())
