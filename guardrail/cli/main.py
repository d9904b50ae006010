"""The entry point. It imports only the command that was asked for, so that each starts quickly."""

import importlib
import sys
from collections.abc import Collection, Sequence
from typing import Annotated

import structlog
import typer

from guardrail import __version__
from guardrail.errors import GuardrailError
from guardrail.util.text import printable

# Each command's line in `guardrail --help`. The module of the same name in this package holds `command`:
# a function, or a Typer of subcommands.
COMMANDS = {
    "demo": "Watch a scripted agent being guarded, with no key or network.",
    "run": "Guard the built-in shell agent on your own task.",
    "launch": "Run Claude Code, Codex or another agent under the guard.",
    "serve": "Guard any agent that calls OpenAI's or Anthropic's API through it.",
    "runs": "List what ran, what fired and what it cost.",
    "view": "The same in a browser, live.",
    "steer": "Nudge or stop a live run, answer its question, or pause all rules.",
    "replay": "Show where each rule would fire in recorded runs.",
    "label": "Record whether runs passed or failed.",
    "train": "Fit a classifier to your agent's labelled runs.",
    "calibrate": "Set a classifier's alarm thresholds from your agent's runs.",
    "evaluate": "Measure a classifier on tasks that it has not seen.",
    "ab": "Find out whether a policy helps your agent.",
    "tune": "Find the best policy from your own results.",
    "analyze": "Show where runs of a task diverge, and whether it matters.",
    "diff": "Show the first difference between two runs.",
    "export": "Write training data from recorded runs.",
    "policy": "Validate a policy, print its schema, or list presets.",
    "undo": "Bring back the files that a rollback or fork replaced.",
    "prune": "Remove old journals, snapshots and undo saves.",
    "hook": "Guard Claude Code, as a hook in its settings.",
}


def build(names: Collection[str] = COMMANDS) -> typer.Typer:
    """The application. Only the commands in `names` are imported; the others are just listed in the help."""
    app = typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # the boxed help prints a type, <bool>, after every flag
    )
    app.callback()(_options)
    for name, summary in COMMANDS.items():
        command = importlib.import_module(f"guardrail.cli.{name}").command if name in names else lambda: None
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name, short_help=summary, no_args_is_help=True)
        else:
            app.command(name, short_help=summary)(command)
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
    """Watch an LLM agent, and step in when a run heads for failure."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. `arguments` are the words after `guardrail`, by default those of this process."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    structlog.configure(
        wrapper_class=structlog.make_filtering_bound_logger("warning"),
        logger_factory=lambda *_: structlog.PrintLogger(sys.stderr),
    )
    words = [word for word in arguments if not word.startswith("-")]
    try:
        build(words[:1])(arguments, "guardrail")
    except SystemExit as end:
        # For Claude Code, exit code 2 blocks the agent. A mistyped flag must not.
        is_hook = next((word for word in words if word in COMMANDS), None) == "hook"
        sys.exit(1 if is_hook and end.code == 2 else end.code)
    except (GuardrailError, OSError) as error:
        message = str(error)
        if isinstance(error, OSError) and error.filename:
            message = f"{error.filename}: {error.strerror}"
        print(printable(message), file=sys.stderr)
        sys.exit(2)
