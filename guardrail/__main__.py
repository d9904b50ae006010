"""The `guardrail` command. A hook event is handed on before anything slow is imported."""

import sys


def main() -> None:
    arguments = sys.argv[1:]
    if arguments[:1] == ["hook"] and {"--help", "-h"}.isdisjoint(arguments) and not sys.stdin.isatty():
        from guardrail.cli import hook_daemon

        hook_daemon.run(_run_command, arguments)
    else:
        _run_command(arguments)


def _run_command(arguments: list[str]) -> None:
    from guardrail.cli import main

    main.main(arguments)


if __name__ == "__main__":
    main()
