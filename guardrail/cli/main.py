"""The entry point. It imports only the command that was asked for, so that each starts quickly."""

import importlib
import sys
from collections.abc import Sequence

import structlog
import typer

from guardrail.errors import GuardrailError
from guardrail.util.text import printable

# Each is a module of this package that holds `command`: a function, or a Typer of subcommands.
COMMANDS = (
    "demo",
    "run",
    "replay",
    "label",
    "train",
    "calibrate",
    "evaluate",
    "ab",
    "analyze",
    "diff",
    "export",
    "policy",
    "undo",
    "prune",
    "hook",
)


def build(names: Sequence[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback(help="Watch an LLM agent, and step in when a run heads for failure.")(lambda: None)
    for name in names:
        command = importlib.import_module(f"guardrail.cli.{name}").command
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name, no_args_is_help=True)
        else:
            app.command(name)(command)
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    structlog.configure(
        wrapper_class=structlog.make_filtering_bound_logger("warning"),
        logger_factory=lambda *_: structlog.PrintLogger(sys.stderr),
    )
    try:
        build([name for name in arguments[:1] if name in COMMANDS] or COMMANDS)(arguments, "guardrail")
    except (GuardrailError, OSError) as error:
        named = isinstance(error, OSError) and error.filename
        message = f"{error.filename}: {error.strerror}" if named and isinstance(error, OSError) else error
        print(printable(str(message)), file=sys.stderr)
        sys.exit(2)
