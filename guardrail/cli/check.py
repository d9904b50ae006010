"""guardrail check, and what `launch` and `run` share with it: options, messages and the report."""

import logging
import os
import signal
import warnings
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import structlog
import typer

from guardrail.cli.common import Json, print_json, replacing, require_output, say
from guardrail.errors import InputError
from guardrail.launch.checker import DEFAULT_POLICY, EXIT_CODES, changed_policy, open_checker, with_verdicts
from guardrail.launch.report import Outcome
from guardrail.monitor.spend import SharedSpend
from guardrail.rules.policy import Policy, require_price
from guardrail.util.text import dollars
from guardrail.verdicts.projects import MANIFESTS
from guardrail.workspace.home import keep_patch
from guardrail.workspace.sandbox import ask_once

Check = Annotated[
    str | None, typer.Option("--check", metavar="COMMAND", help="The test command, or `auto` to find it.")
]
Task = Annotated[
    str | None,
    typer.Option("--task", metavar="TEXT", help="The request, for a judge, a reviewer or a report."),
]
JudgeName = Annotated[
    str | None, typer.Option("--judge", help="claude, codex, or a model such as openai:gpt-5.")
]
ReviewerName = Annotated[
    str | None, typer.Option("--reviewer", help="As for --judge. It must prove each finding with a test.")
]
MaxCost = Annotated[
    float | None, typer.Option("--max-cost", metavar="DOLLARS", help="A limit on all spending.")
]
ReportFile = Annotated[
    Path | None, typer.Option("--report", metavar="FILE.md", help="Write the evidence, for a pull request.")
]

# The opening lines and the summary say what these would.
_NOT_SHOWN = {"no_check", "check_unknown", "judge_unknown", "review_unknown", "tools_block_rollback"}
_NOT_SHOWN |= {"not_calibrated", "branches_in_turn"}  # these are advice for those who write policies


def command(
    attempts: Annotated[
        list[str] | None,
        typer.Argument(help="Git refs, folders or patch files to rank. By default, the working tree."),
    ] = None,
    since: Annotated[str, typer.Option(metavar="REF", help="The commit or branch to start from.")] = "HEAD",
    policy: Annotated[str, typer.Option(help="A preset's name or a YAML file.")] = DEFAULT_POLICY,
    check: Check = None,
    task: Task = None,
    judge: JudgeName = None,
    reviewer: ReviewerName = None,
    max_cost: MaxCost = None,
    report: ReportFile = None,
    json: Json = False,
) -> None:
    """Check the changes in this folder, or rank several attempts. It needs no agent, proxy or key.

    It exits with 0 if the work is accepted or unchanged, 1 if it is rejected, and 3 if it is unchecked.
    """
    names = list(dict.fromkeys(attempts or ()))
    chosen = Policy.load(policy)
    chosen = with_verdicts(
        chosen,
        check=check or chosen.check or "auto",
        judge=judge or chosen.judge,
        reviewer=reviewer or chosen.reviewer,
    )
    chosen = with_max_cost(chosen, max_cost)
    require_task(chosen, task)
    require_output(report, [policy, *names])
    folder = Path.cwd()
    if chosen.check == "auto":  # go up to the nearest manifest, or else to the top of the repository
        marks = [".git", *(name for group in MANIFESTS.values() for name in group)]
        places = (folder, *folder.parents)
        folder = next((place for place in places if any((place / name).exists() for name in marks)), folder)
    settle_sandbox(chosen, folder)

    shared = SharedSpend()
    with (
        messages_for_a_person(tell, early=False),
        interruptible(),
        open_checker(folder, chosen, shared, task or "", since, [report], attempts=names) as checker,
    ):
        checker.verifiers.begin(checker.start)
        workspace = checker.workspace
        start = str(checker.start.snapshot)
        works = [checker.attempt(workspace.snapshot_of(name, start), name) for name in names]
        ranked, why = checker.choose(works or [checker.attempt(workspace.start)], chosen.judge)
        ranked[0] = checker.verify(ranked[0])
        outcome = Outcome(ranked, why, workspace.diff(start, str(ranked[0].snapshot)))

    status = outcome.verdict.status
    spent = shared.total
    cost = f"{spent.tokens:,} tokens, {dollars(spent.cost)} at API prices."
    if not spent.tokens:
        cost = "No model call was counted."
    write_report(report, outcome, cost)
    if json:
        print_json({"status": status, **outcome.as_json(), "cost": spent.cost})
    else:
        for line in outcome.lines():
            say(line)
        review = outcome.verdict.findings.get("review_passes")  # which the lines have shown
        for reason in outcome.verdict.reasons:
            if reason not in outcome.verdict.summary and reason != review:
                say(f"\n{reason}")
        if spent.tokens:
            say(cost)
    if status == "unchanged":
        hint = f"Nothing differs from {since}. To check commits, name an earlier one, as in `--since main`."
        say(hint, stderr=json)
    raise typer.Exit(EXIT_CODES[status])


def with_max_cost(policy: Policy, max_cost: float | None) -> Policy:
    """`policy` with the limit of `--max-cost`. A judge or reviewer whose cost is unknown is refused."""
    if max_cost is not None:
        if not 0 < max_cost < float("inf"):
            raise InputError("--max-cost takes a number of dollars above 0")
        policy = changed_policy(policy, limits=policy.limits.model_copy(update={"cost": max_cost}))
    for model in policy.guard_models:
        require_price(policy, model)
    return policy


def require_task(policy: Policy, task: str | None) -> None:
    for role, agent in (("judge", policy.judge), ("reviewer", policy.reviewer)):
        if agent and not (task and task.strip()):
            raise InputError(f"the {role} must know what was asked for; give the request as --task TEXT")


def settle_sandbox(policy: Policy, folder: Path) -> None:
    """Where no sandbox can be had, ask once for each project whether checks may run without one."""
    if not (policy.check and policy.check_sandbox):
        return
    ask = partial(typer.confirm, err=True) if has_person() else None
    if line := ask_once(folder, ask):
        tell(line)


def has_person() -> bool:
    return os.isatty(0) and os.isatty(2)


def write_report(path: Path | None, outcome: Outcome, cost: str) -> None:
    if not path:
        return
    report = outcome.markdown(cost)
    _keep_if_different(path, report)
    with replacing(path, ()) as file:
        if file:
            file.write(report)


def write_patch(path: Path, patch: str) -> None:
    _keep_if_different(path, patch)
    path.write_bytes(patch.encode(errors="surrogateescape"))
    if patch:
        tell(f"Wrote the best change to {path}.")
    else:
        tell(f"No change was kept: {path} is empty.")


def _keep_if_different(path: Path, text: str) -> None:
    """Save the file that `text` will replace. Even an earlier output may hold a person's additions."""
    if not path.is_file():
        return
    held = path.read_bytes().decode(errors="surrogateescape")
    if held and held != text:
        tell(f"What {path} held is kept in {keep_patch(held)}")


@contextmanager
def interruptible(cancel: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Treat any request to end as Ctrl-C, and let no second one cut the cleaning up short."""
    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
    numbers = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]

    def interrupt(*_: object) -> None:
        for number in numbers:
            signal.signal(number, lambda *_: None)
        cancel()
        raise KeyboardInterrupt

    before = {number: signal.signal(number, interrupt) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def messages_for_a_person(show: Callable[[str], None], early: bool = True) -> Iterator[None]:
    """Give `show` each log event and warning once, as a sentence. `early` includes the start's result."""
    seen: set[str] = set()

    def show_once(text: str) -> None:
        if text not in seen:
            seen.add(text)
            show(text)

    def take(_: object, level: str, event: MutableMapping[str, Any]) -> MutableMapping[str, Any]:
        name = event["event"].removeprefix("guardrail.")
        if name == "check_ready":
            if early:
                verdict = "works" if event["works"] else "cannot find a break"
                show_once(f"The check `{event['command']}` {verdict}: {event['summary'].rstrip('.')}.")
        elif name == "reviewing":
            show_once(f"The reviewer, {event['reviewer']}, is looking for faults that it can prove.")
        elif name == "check_running":
            if 5 <= event["seconds"] % 30 < 10:  # it is logged every five seconds
                show_once(f"{event['summary']}.")
        elif level != "info" and name not in _NOT_SHOWN:
            show_once(f"Warning: {_sentence(name, event)}")
        raise structlog.DropEvent

    before = structlog.get_config()
    structlog.configure(processors=[take], wrapper_class=structlog.make_filtering_bound_logger(logging.INFO))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda text, *_, **__: show_once(
                f"Warning: {str(text).removeprefix('guardrail: ')}"
            )
            yield
    finally:
        structlog.configure(**before)


def _sentence(name: str, event: MutableMapping[str, Any]) -> str:
    if name == "fault":
        return f"The guard's {event['part']} failed, and the agent went on without it ({event['error']})."
    subject = event.get("why") or name.replace("_", " ")
    details = [event.get(key) for key in ("error", "reason", "model", "parameter", "paths", "fix", "add")]
    shown = [", ".join(each) if isinstance(each, list) else str(each) for each in details if each]
    text = ": ".join([subject.rstrip("."), *shown]).rstrip(".") + "."
    if "recover" in event:
        text += f" To get them back: {event['recover']}"
    return text


def tell(text: str) -> None:
    """Print a line of the guard's own on standard error."""
    if not text.startswith(" "):  # which continues an earlier line
        text = f"guardrail: {text}"
    with suppress(OSError):  # the terminal may be gone, and the exit status is still the agent's
        say(text, stderr=True)
