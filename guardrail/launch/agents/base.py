"""What the launcher knows about a command, and how it reads a command's options."""

import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import ClassVar, NamedTuple

from guardrail.errors import InputError

OPENAI_URL = "https://api.openai.com/v1"
ANTHROPIC_URL = "https://api.anthropic.com"
# The variables from which SDKs and frameworks take a base URL. The providers' own SDKs read the first.
_VARIABLES = {
    "openai": ("OPENAI_BASE_URL", "OPENAI_API_BASE"),
    "anthropic": ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE", "ANTHROPIC_API_URL"),
}


class BaseUrls(NamedTuple):
    """A base URL for each provider's APIs, as its SDK takes it."""

    openai: str | None = None
    anthropic: str | None = None


class AgentInvocation(NamedTuple):
    """The arguments that follow a program, and the variables to set for it."""

    arguments: Sequence[str]
    variables: Mapping[str, str]
    advice: str | None = None  # for the person, once it has ended


class Option(NamedTuple):
    """One use of an option that takes a value. It is the words from `start` up to `end`."""

    value: str
    start: int
    end: int


@dataclass
class AgentCommand:
    """Any command, which is pointed at the server by the usual variables. Subclasses know one agent each.

    Args:
        program: The words that start the program, such as `npx @openai/codex`.
        arguments: The words after them.
        environment: The variables that it would have had.
        folder: The folder that it starts in.
    """

    program: Sequence[str]
    arguments: Sequence[str]
    environment: Mapping[str, str]
    folder: Path
    _temporary: list[Path] = field(default_factory=list, init=False)

    title: ClassVar[str] = ""  # if the guard knows the program
    judge: ClassVar[str | None] = None  # its name as a policy's `judge`, if it can be one
    headless_form: ClassVar[str] = ""  # how to give it one task, for a message

    @property
    def name(self) -> str:
        return self.title or Path(self.program[0]).name

    @property
    def home(self) -> Path:
        return Path(self.environment.get("HOME") or Path.home())

    @property
    def is_interactive(self) -> bool | None:
        """Whether it opens a session for a person. None for a program that the guard does not know."""
        return None

    def workspace(self) -> Path:
        """The folder that the agent works in."""
        return self.folder

    def require_headless(self) -> None:
        """Refuse a command that cannot work in a private copy."""
        if self.is_interactive:
            cause = f"this {self.name} command is interactive, and nobody could answer it in a private copy"
            raise InputError(f"{cause}; give it the task, as in `{self.headless_form}`")
        if self.workspace().resolve() != self.folder.resolve():
            cause = f"{self.name} would leave its private copy for {self.workspace()}"
            raise InputError(f"{cause}; launch it there")

    def upstreams(self, given: BaseUrls) -> BaseUrls:
        """Where its requests would have gone, unless `given` says otherwise.

        Raises `InputError` if they cannot be made to go through the server.
        """
        return BaseUrls(
            given.openai or self._from_variables("openai") or OPENAI_URL,
            given.anthropic or self._from_variables("anthropic") or ANTHROPIC_URL,
        )

    def pointed_at(self, server: str, scratch: Path) -> AgentInvocation:
        """How to start it so that it calls the URL `server`. `scratch` is a private folder for its files."""
        variables: dict[str, str] = {}
        for provider, url in (("openai", f"{server}/v1"), ("anthropic", server)):
            usual, *others = _VARIABLES[provider]
            variables |= dict.fromkeys([usual, *filter(self.environment.get, others)], url)
        return AgentInvocation(self.arguments, variables)

    def program_with_provider(self, given: BaseUrls) -> list[str]:
        """The words that start the same program for another job, with the provider that this one calls."""
        return list(self.program)

    def close(self) -> None:
        """Remove the files that it was given outside a scratch folder."""
        for path in self._temporary:
            path.unlink(missing_ok=True)

    def without(self, *names: str) -> list[str]:
        """Its arguments, without any use of the option with one of `names`."""
        arguments = list(self.arguments)
        for option in reversed(self.options(*names)):
            del arguments[option.start : option.end]
        return arguments

    def words_of(self, *names: str) -> list[str]:
        """The words of each use of the option with one of `names`."""
        return [word for option in self.options(*names) for word in self.arguments[option.start : option.end]]

    def options(self, *names: str) -> list[Option]:
        """Each use of the option with one of `names`, written `--name V`, `--name=V`, `-n V` or `-nV`."""
        found = []
        words = self._before_dashes()
        for at, word in enumerate(words):
            name, equals, value = word.partition("=")
            if word in names and at + 1 < len(words):
                found.append(Option(words[at + 1], at, at + 2))
            elif equals and name in names:
                found.append(Option(value, at, at + 1))
            elif word[:2] in names and word[2:]:
                found.append(Option(word[2:], at, at + 1))
        return found

    def option(self, *names: str) -> str | None:
        """The value that counts, the last, of the option with one of `names`."""
        return next((option.value for option in reversed(self.options(*names))), None)

    def flag(self, *names: str) -> str | None:
        """The first of `names` that is among its arguments."""
        given = (word.partition("=")[0] for word in self._before_dashes())
        return next((word for word in given if word in names), None)

    def output_of(self, *arguments: str, errors: int = subprocess.DEVNULL) -> str:
        """What the program prints when given `arguments`. `errors` is where its standard error goes."""
        words = [*self.program, *arguments]
        done = subprocess.run(
            words,
            cwd=self.workspace(),
            env=self.environment,
            input=b"",
            stdout=subprocess.PIPE,
            stderr=errors,
        )
        return done.stdout.decode(errors="replace")

    def refusal(self, cause: str, advice: str) -> InputError:
        return InputError(f"{self.name} cannot be guarded: {cause}. {advice}")

    def _before_dashes(self) -> Sequence[str]:
        return list(takewhile(lambda word: word != "--", self.arguments))

    def _from_variables(self, provider: str) -> str | None:
        names = [name for name in _VARIABLES[provider] if self.environment.get(name)]
        if len({self.environment[name].rstrip("/") for name in names}) > 1:
            cause = f"{' and '.join(names)} differ, and it is unknown which one it reads"
            raise self.refusal(cause, f"Name the right URL with --{provider}-url.")
        if names:
            return self.environment[names[0]]
        # Our variable would outrank such a file, and the file's key would then go to the provider.
        setting = re.compile(rf"^\s*(?:export\s+)?({'|'.join(_VARIABLES[provider])})\s*=\s*['\"]?\w", re.M)
        for path in filter(Path.is_file, (self.folder / ".env", self.folder / ".env.local")):
            if found := setting.search(path.read_text(encoding="utf-8-sig", errors="replace")):
                cause = f"{path} sets {found[1]}, and it is unknown whether it reads that file"
                raise self.refusal(cause, f"Name the right URL with --{provider}-url.")
        return None
