"""The entry point. It imports only the command that was asked for, so that each starts quickly."""

import pkgutil
import re
import sys
from collections.abc import Collection, Sequence
from typing import Annotated, Any

import structlog
import typer
from typer.core import TyperGroup

from guardrail import __version__
from guardrail.errors import GuardrailError
from guardrail.util.text import printable

# Where each command is, as `module:name` in this package: a function, or a Typer of subcommands.
COMMANDS = {
    "launch": "launch:command",
    "check": "check:command",
    "undo": "undo:command",
    "demo": "demo:command",
    "policy": "policy:command",
    "run": "run:command",
    "serve": "serve:command",
    "hook": "hook:command",
    "runs": "runs:list_runs",
    "view": "view:view",
    "steer": "view:steer",
    "label": "runs:label",
    "prune": "runs:prune",
    "ab": "ab:command",
    "tune": "tune:command",
    "replay": "replay:command",
    "analyze": "analysis:analyze",
    "diff": "analysis:diff",
    "export": "analysis:export",
    "train": "learning:train",
    "calibrate": "learning:calibrate",
    "evaluate": "learning:evaluate",
}
# What `guardrail --help` describes. It only names the other commands.
HELP = {
    "Guard an agent": {
        "launch": "Run Claude Code, Codex or another agent, and check its work.",
        "check": "Check changes, or rank several attempts, with no agent.",
        "undo": "Bring back the files that the guard replaced.",
        "serve": "Guard your own agents through a proxy.",
        "demo": "Watch a scripted agent being guarded, with no key or network.",
    },
    "See what happened": {
        "runs": "List what ran, what the guard did and what it cost.",
        "view": "The same in a browser, live.",
        "analyze": "Show where runs of a task diverge, and whether it matters.",
    },
    "Choose a policy": {
        "ab": "Find out whether a policy helps your agent.",
        "tune": "Find the best policy from your own results.",
    },
}


class _GroupedHelp(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for title, commands in HELP.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(len("--version")), text) for name, text in commands.items()])
        others = [name for name in COMMANDS if not any(name in group for group in HELP.values())]
        with formatter.section("More, each with its own --help"):
            formatter.write_text(", ".join(others))


def build(names: Collection[str] = COMMANDS) -> typer.Typer:
    """The application. Only the commands in `names` are imported."""
    app = typer.Typer(
        cls=_GroupedHelp,
        no_args_is_help=True,
        context_settings={"help_option_names": ["--help", "-h"]},
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # the boxed help prints a type, <bool>, after every flag
    )
    app.callback()(_options)
    for name, place in COMMANDS.items():
        if name not in names:
            app.command(name)(lambda: None)  # so that a misspelt command gets a suggestion
            continue
        command = pkgutil.resolve_name(f"guardrail.cli.{place}")
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name, no_args_is_help=True)
        else:
            app.command(name)(command)
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"guardrail {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Watch an LLM agent, check its work, and step in when it goes wrong."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. `arguments` are the words after `guardrail`, by default those of this process."""
    if arguments is None:
        arguments = sys.argv[1:]
    structlog.configure(
        wrapper_class=structlog.make_filtering_bound_logger("warning"),
        logger_factory=lambda *_: structlog.PrintLogger(sys.stderr),
    )
    words = [word for word in arguments if not word.startswith("-")]
    try:
        build(words[:1])(list(arguments), "guardrail")
    except SystemExit as end:
        if words[:1] == ["launch"] and "--" not in arguments and hasattr(end.__context__, "option_name"):
            print("Put -- before the agent's command: guardrail launch -- claude -p hi", file=sys.stderr)
        is_hook = next((word for word in words if word in COMMANDS), None) == "hook"
        if is_hook and end.code == 2 and not sys.stdin.isatty():
            # After a mistyped flag, this code blocks a prompt or a call. At a Stop it would loop the agent.
            blocks = re.search(r'"hook_event_name":\s*"(UserPromptSubmit|PreToolUse)"', sys.stdin.read())
            sys.exit(2 if blocks else 1)
        raise
    except (GuardrailError, OSError) as error:
        message = str(error)
        if isinstance(error, OSError) and error.filename:
            message = f"{error.filename}: {error.strerror}"
        print(printable(message), file=sys.stderr)
        sys.exit(2)
