"""The symptom `wrong_file`: edits to files that neither the task nor a failure names."""

import re

from guardrail.monitor.reading import Symptom
from guardrail.monitor.symptoms.files import File, SeenFiles, paths_in
from guardrail.trajectory.step import TASK_LIMIT

MOST_NAMED = 500

_WORD = re.compile(r"\w+")
_LIBRARY = re.compile(r"site-packages|dist-packages|node_modules|/lib/python|^/usr/|/\.cargo/|^//")


class WrongFile:
    def __init__(self, files: SeenFiles):
        self._files = files
        self._task: set[str] = set()  # its words
        self._latest: set[str] = set()  # those of the latest thing that a person said
        self._names: set[str] = set()  # without folders: a traceback may come from another checkout
        self._named = ""
        self._on_target = False
        self._since = 0

    def read_prompt(self, prompt: str) -> None:
        self._latest = set(_WORD.findall(prompt[:TASK_LIMIT].lower()))
        self._task = self._task or self._latest
        self.read_paths(prompt[:TASK_LIMIT])

    def read_paths(self, text: str) -> None:
        """Take in the files that a task or a failure names."""
        for path in paths_in(text):
            if not _LIBRARY.search(path) and (file := self._files.get(path)).is_source:
                self._named, self._on_target = path, self._on_target or file.changed
                if len(self._names) < MOST_NAMED:
                    self._names.add(path.rpartition("/")[2])

    def observe(self, changed: list[File], number: int) -> Symptom | None:
        sources = [file.path for file in changed if file.is_source]
        self._on_target = self._on_target or any(map(self._is_meant, sources))
        if not sources or self._on_target or not self._named:
            return None
        self._since = self._since or number
        return Symptom(self._since, {"file": sources[-1], "named_file": self._named})

    def _is_meant(self, path: str) -> bool:
        """A task often names a module or a class, and not its file."""
        folder, _, name = path.rpartition("/")
        stem = name.partition(".")[0].lower()
        module = folder.rpartition("/")[2] if stem in ("__init__", "index", "mod") else stem
        return name in self._names or module in self._task or module in self._latest
