"""guardrail launch"""

import os
import shlex
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

import typer
from rich.live import Live
from rich.text import Text

from guardrail.cli.check import (
    Check,
    JudgeName,
    MaxCost,
    ReportFile,
    ReviewerName,
    Task,
    interruptible,
    messages_for_a_person,
    require_task,
    settle_sandbox,
    tell,
    with_max_cost,
    write_patch,
    write_report,
)
from guardrail.cli.common import ClassifierName, MaxBody, Port, console, print_json, require_output
from guardrail.cli.serve import AnthropicUrl, JournalFolder, OpenAIUrl, Workspace
from guardrail.errors import InputError, WorkspaceError
from guardrail.guard import Guard
from guardrail.launch.agents import recognise
from guardrail.launch.agents.base import AgentCommand, BaseUrls
from guardrail.launch.attempts import Contest, Worker, asks_for_review, parallel_forks
from guardrail.launch.checker import (
    DEFAULT_POLICY,
    EXIT_CODES,
    Checker,
    changed_policy,
    has_verdict_on,
    open_checker,
    with_verdicts,
)
from guardrail.launch.process import exit_as, run_in_foreground
from guardrail.launch.report import Outcome, record_outcome
from guardrail.launch.session import Launch, totals_of
from guardrail.monitor.spend import SharedSpend
from guardrail.rules.policy import Judge, Policy
from guardrail.server import Server
from guardrail.server.settings import require_url
from guardrail.util.text import count, dollars
from guardrail.verdicts.check import Tests
from guardrail.verdicts.linters import Linter
from guardrail.viewer.page import page_routes
from guardrail.workspace.home import private

EARLY_SECONDS = 3.0  # for which an interactive session waits to hear whether the check works


def command(
    context: typer.Context,
    words: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="Such as `claude` or `codex`.")],
    policy: Annotated[
        str | None, typer.Option(help=f"A preset's name or a YAML file. Default: {DEFAULT_POLICY}.")
    ] = None,
    check: Check = None,
    attempts: Annotated[
        int | None, typer.Option(min=1, max=64, help="Run this many copies at once, and install the best.")
    ] = None,
    judge: JudgeName = None,
    reviewer: ReviewerName = None,
    task: Task = None,
    max_cost: MaxCost = None,
    report: ReportFile = None,
    patch: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write the best change here, and leave the folder alone."),
    ] = None,
    no_proxy: Annotated[
        bool,
        typer.Option("--no-proxy", help="Let the agent call its provider directly, and check it at exit."),
    ] = False,
    json: Annotated[
        bool, typer.Option("--json", help="Print only JSON. The agent's output goes to standard error.")
    ] = False,
    journal: JournalFolder = None,
    workspace: Workspace = None,
    port: Port = 0,
    openai_url: OpenAIUrl = None,
    anthropic_url: AnthropicUrl = None,
    classifier: ClassifierName = None,
    store: Annotated[
        str | None,
        typer.Option(envvar="GUARDRAIL_STORE", help="Where sessions' edits are kept for a resume."),
    ] = None,
    max_body: MaxBody = 32,
) -> None:
    """Run Claude Code, Codex or another agent under the guard, in the present folder.

    If a headless agent exits with 0, this exits with 1 for rejected work, a stop or a limit, and with 3 for
    work that could not be checked.
    """
    agent = recognise(words, os.environ, Path.cwd())
    context.call_on_close(agent.close)
    folder = (workspace or agent.workspace()).resolve()
    if not folder.is_dir():
        raise InputError("the workspace is not a folder", folder)
    require_output(report, [policy, patch])
    require_output(patch, [policy])
    if patch:
        attempts = attempts or 1
    is_plain = not (policy or check or judge or reviewer or attempts or report or no_proxy)

    # `rules` guards the agent's steps, and `verdicts` gives the verdict on what it leaves.
    usual = "review" if reviewer else DEFAULT_POLICY
    rules = Policy.load(policy or usual)
    if not rules.check and (rules.reviewer or attempts or report or no_proxy or reviewer):
        rules = changed_policy(rules, check="auto")
    rules = with_verdicts(rules, check=check, judge=judge, reviewer=reviewer or rules.reviewer)
    rules = with_max_cost(rules, max_cost)
    urls = BaseUrls(openai_url, anthropic_url)
    rules = _with_same_program(rules, agent, urls)
    verdicts = rules
    if rules.files != "none":
        verdicts = with_verdicts(rules, check=rules.check)

    is_interactive = agent.is_interactive
    if is_interactive is None:
        is_interactive = not (attempts or json) and os.isatty(0) and os.isatty(1)
    in_copies = bool(attempts or (parallel_forks(rules) and not is_interactive and not no_proxy))
    if in_copies:
        agent.require_headless()
        others = [rule for rule in rules.rules if not asks_for_review(rule)]  # only the best is reviewed
        rules = changed_policy(rules, rules=others, reviewer=None)
    upstreams = None
    if no_proxy:
        _require_no_proxy(verdicts, task, journal, in_copies)
    else:
        upstreams = agent.upstreams(urls)
        for url in filter(None, upstreams):
            require_url(url)
    settle_sandbox(verdicts, folder)

    screen = _Screen()
    shared = SharedSpend(rules.limits.cost if in_copies else max_cost)
    settings: dict[str, Any] = {"journal": journal, "max_body": max_body * 2**20, "shared": shared}
    with messages_for_a_person(screen.show), ExitStack() as stack:
        checker = None
        about_check = "No check runs."
        try:
            if in_copies or (verdicts.counted_verdicts and verdicts.files != "none"):
                own = [report, patch, journal]
                opened = open_checker(folder, verdicts, shared, task or "", own=own, is_idle=in_copies)
                checker = stack.enter_context(opened)
                about_check = checker.describe()
        except WorkspaceError as error:
            if not is_plain:
                raise
            about_check = f"No check can run: {error}."
        has_tests = bool(checker and checker.commands(Tests))
        if is_plain and not (has_tests or (checker and checker.commands(Linter))):
            rules = with_max_cost(Policy.load("default"), max_cost)
            about_check += " It only nudges."

        launch = Launch(agent, Guard(rules, classifier=classifier), upstreams)
        _introduce(launch, folder, about_check)
        if checker and not is_interactive:  # later in a session, the start's result may be out of date
            settings["cache"] = checker.context.cache
        if checker and in_copies:
            comparing = verdicts.judge
            if not comparing and agent.judge and attempts != 1 and (upstreams or task):
                judged = _with_same_program(with_verdicts(verdicts, judge=agent.judge), agent, urls)
                comparing = judged.judge
            if comparing and not has_tests:  # otherwise it only compares, and the tests give the verdict
                checker.use(with_verdicts(verdicts, judge=comparing))
            ending = _run_in_copies(launch, checker, comparing, settings, attempts, patch, json)
        else:
            settings.update(workspace=folder, store=store or private("server"), port=port)
            ending = _run_in_folder(launch, checker, settings, screen, is_interactive, json)

    agent.close()  # a signal may end this process below
    _summarise(ending, rules, report, json)
    if ending.status or is_interactive:
        exit_as(ending.status)
    if ending.was_stopped:
        exit_as(1)
    outcome = ending.outcome
    if not outcome or (is_plain and not has_tests):
        exit_as(0)
    if outcome.not_installed:
        exit_as(2)
    if attempts and outcome.verdict.status == "unchanged":
        exit_as(3)
    exit_as(EXIT_CODES[outcome.verdict.status])


@dataclass
class _Ending:
    """How the agent's work ended."""

    status: int  # its exit code, or minus the signal that ended it
    launches: list[Launch]
    was_stopped: bool
    outcome: Outcome | None = None
    own_spend: SharedSpend = field(default_factory=SharedSpend)  # on a judge or reviewer outside the runs
    in_copies: bool = False
    advice: str | None = None


class _Screen:
    """Shows the guard's messages at once, or while an agent has the terminal, after it has ended."""

    def __init__(self) -> None:
        self.told_of_check = threading.Event()
        self._kept: list[str] | None = None
        self._server: Server | None = None

    def show(self, text: str) -> None:
        if self._kept is None:
            tell(text)
        elif text.startswith("The check") and self._server:
            if not self.told_of_check.is_set():  # it was too slow to be heard before the session began
                self._server.notify(text)
        elif text.startswith("Warning"):
            self._kept.append(text)
        if text.startswith("The check"):
            self.told_of_check.set()

    @contextmanager
    def given_to_agent(self, server: Server | None) -> Iterator[None]:
        self._server = server
        kept: list[str] = []
        self._kept = kept
        try:
            yield
        finally:
            self._kept = None
            for text in kept:
                tell(text)


def _require_no_proxy(policy: Policy, task: str | None, journal: Path | None, in_copies: bool) -> None:
    """Refuse what cannot work when the guard does not see the agent's requests."""
    limits = policy.limits
    needs = {
        "a limit on cost": limits.cost,
        "a limit on steps or tokens": limits.steps or limits.tokens,
        "a limit on time": limits.minutes and not in_copies,
        "a `before` rule": policy.reviews_calls,
        "the policy's `model`": policy.model,
        "--journal": journal,
    }
    for name, is_used in needs.items():
        if is_used:
            raise InputError(f"{name} needs the proxy, since the guard sees no request under --no-proxy")
    require_task(policy, task)


def _with_same_program(policy: Policy, agent: AgentCommand, urls: BaseUrls) -> Policy:
    """A judge or reviewer that is the agent's own program is started as the agent is."""
    for key, helper in (("judge", policy.judge), ("reviewer", policy.reviewer)):
        if helper and agent.judge and helper.program == agent.judge and not helper.executable:
            same = {"model": helper.name, "executable": shlex.join(agent.program_with_provider(urls))}
            policy = changed_policy(policy, **{key: helper.model_copy(update=same)})
    return policy


def _introduce(launch: Launch, folder: Path, about_check: str) -> None:
    if launch.upstreams is None:
        tell(f"Running {launch.command.name} in {folder} with no proxy. Its work is checked when it exits.")
        if any(action.goes_back for _, action in launch.guard.policy.actions()):
            tell("Warning: with no proxy, the policy undoes and retries nothing. Use --attempts.")
        tell(about_check)
        return
    hosts = dict.fromkeys(urlsplit(url).netloc.rpartition("@")[2] for url in launch.upstreams if url)
    tell(f"Guarding {launch.command.name} in {folder} with the policy {launch.guard.policy.name}.")
    tell(f"Its requests go on to {' and '.join(hosts)}. {about_check}")


def _run_in_folder(
    launch: Launch,
    checker: Checker | None,
    settings: dict[str, Any],
    screen: _Screen,
    is_interactive: bool,
    json: bool,
) -> _Ending:
    if launch.upstreams and launch.guard.policy.needs_workspace and not checker:
        # What cannot work is refused now, and not in mid-session. Only a request will name the model.
        launch.guard.watch(settings["workspace"], model="").close()
    if checker:
        checker.verifiers.begin(checker.start)
    if checker and checker.commands(Tests) and is_interactive:
        screen.told_of_check.wait(EARLY_SECONDS)

    if not is_interactive:  # its answer may be piped
        settings["on_notice"] = lambda notice: _tell_notice(launch, notice)
    routes = page_routes(settings["journal"], launch.guard)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="guardrail-")))
        guarded = stack.enter_context(launch.serving(scratch, routes=routes, **settings))
        if settings["journal"] and guarded.server:
            tell(f"See and steer it at {guarded.server.page_url}/view")
        if is_interactive and sys.stderr.isatty():
            stack.enter_context(screen.given_to_agent(guarded.server))
        stdout = sys.stderr.fileno() if json else None
        status, was_interrupted = run_in_foreground(guarded.words, guarded.environment, stdout)

    ending = _Ending(status, [launch], launch.was_stopped or was_interrupted)
    if was_interrupted and not (status or is_interactive):
        tell("The agent was interrupted, so its work may be unfinished.")
    if launch.runs:
        ending.advice = guarded.advice
    if checker and status >= 0:  # whoever killed the agent does not want to wait for its tests
        ending.own_spend = checker.spend
        try:
            with interruptible():
                ending.outcome = _check_at_exit(launch, checker, is_interactive)
            if not is_interactive:  # there, each request has its own verdict
                runs = {ending.outcome.attempts[0].name: launch.main_runs[-1:]}
                record_outcome(ending.outcome, checker, runs, settings["journal"])
        except KeyboardInterrupt:
            if not is_interactive:
                raise
            tell("The last changes were not checked. `guardrail check` does that.")
    elif launch.main_runs and launch.main_runs[-1].evidence:
        ending.outcome = Outcome([launch.main_runs[-1].attempt])
    return ending


def _tell_notice(launch: Launch, notice: str) -> None:
    """A verdict is left to the summary, which would repeat it."""
    verdicts = [line.strip() for run in launch.main_runs[-1:] for line in Outcome([run.attempt]).lines()]
    if notice.strip() not in verdicts:
        tell(notice)


def _check_at_exit(launch: Launch, checker: Checker, is_interactive: bool) -> Outcome:
    """The verdict on the files as they are now. Nothing is checked again that the guard has just checked."""
    runs = launch.main_runs
    work = checker.as_seen_by(runs, checker.left_by_agent())
    if is_interactive and runs and runs[-1].evidence:
        # A person also works in the folder, so each request has its own verdict. The last change counts.
        verdicts = [run.evidence for run in runs if run.evidence]
        changed = [verdict for verdict in verdicts if verdict.status != "unchanged"]
        work = replace(work, verdict=replace((changed or verdicts)[-1], name=work.name))
    elif launch.was_stopped or (is_interactive and runs) or has_verdict_on(runs, work):
        # A rule may spend the judge or reviewer only on some work, such as risky work.
        work = checker.verify(work, ["check"])
    else:
        work = checker.verify(work)
    return Outcome([work], patch=checker.workspace.diff(str(checker.start.snapshot), str(work.snapshot)))


def _run_in_copies(
    launch: Launch,
    checker: Checker,
    judge: Judge | None,
    settings: dict[str, Any],
    attempts: int | None,
    patch: Path | None,
    json: bool,
) -> _Ending:
    contest = Contest(launch, checker, judge, settings)
    terminal = console(stderr=True)
    if journal := settings["journal"]:
        tell(f"To see and steer the attempts: guardrail view {shlex.quote(str(journal))}")

    def on_end(worker: Worker) -> None:
        if not terminal.is_terminal:
            tell(_row(worker))

    def progress() -> Text:
        return Text("\n".join([*map(_row, contest.workers), contest.stage]))

    live = Live(console=terminal, get_renderable=progress, transient=True, redirect_stdout=False)
    live.auto_refresh = terminal.is_terminal
    with interruptible(), live:
        checker.verifiers.begin(checker.start)
        outcome = contest.run(attempts, not patch, on_end)
    winner = contest.winner
    assert winner
    if patch:
        write_patch(patch, outcome.patch)
    for notice in winner.notices:
        _tell_notice(winner.launches[0], notice)
    output = sys.stderr if json else sys.stdout
    with suppress(OSError):
        for stream, data in ((sys.stderr, winner.errors), (output, winner.output)):
            stream.buffer.write(data)
            stream.flush()
    was_stopped = winner.launches[0].was_stopped
    return _Ending(winner.exit_code, contest.launches, was_stopped, outcome, checker.spend, in_copies=True)


def _row(worker: Worker) -> str:
    seconds = worker.seconds if worker.work.done() else time.monotonic() - worker.began
    parts = [f"Attempt {worker.name}: {worker.state}", f"{seconds:.0f} s"]
    if runs := worker.launches[-1].main_runs:
        spent = totals_of(*worker.launches)
        parts += [count(spent["steps"], "step"), f"risk {runs[-1].risk:.0%}"]
        parts.append("cost unknown" if spent["cost"] is None else dollars(spent["cost"]))
    return ", ".join(parts)


def _summarise(ending: _Ending, policy: Policy, report: Path | None, json: bool) -> None:
    outcome = ending.outcome
    spent = totals_of(*ending.launches)
    own = ending.own_spend.total
    spent["tokens"] += own.tokens
    if spent["cost"] is not None:
        spent["cost"] += own.cost
    if outcome and outcome.installed and outcome.installed.save:
        spent["saves"].append(outcome.installed.save)

    first = ending.launches[0]
    tokens = f"{spent['tokens']:,} tokens"
    if spent["estimated"]:
        tokens = f"About {tokens}"
    if first.upstreams is None:
        cost = "The agent's cost is unknown, since it ran with no proxy."
    elif spent["cost"] is None:
        cost = f"{tokens}, cost unknown (a policy can give `prices`)."
    else:
        cost = f"{tokens}, {dollars(spent['cost'])} at API prices."
    if outcome:
        write_report(report, outcome, cost)

    if first.upstreams and not spent["runs"]:
        tell(
            f"Nothing was guarded: {first.command.name} began no run through the guard."
            " If a model did answer it, it takes its base URL from somewhere else."
        )
    if json:
        shown = {"status": ending.status, "verdict": None, "policy": policy.name, **spent, "evidence": None}
        if outcome:
            shown.update(verdict=outcome.verdict.status, evidence=outcome.verdict.as_json())
        if outcome and ending.in_copies:
            shown.update(outcome.as_json())
            shown["patches"] = {name: str(path) for name, path in outcome.patches.items()}
        print_json(shown)
    else:
        for line in _lines(ending, spent, cost):
            tell(line)
    if ending.advice:
        tell(ending.advice)


def _lines(ending: _Ending, spent: dict[str, Any], cost: str) -> Iterator[str]:
    if runs := spent["runs"]:
        interventions = count(sum(len(run["interventions"]) for run in runs), "intervention")
        yield f"{count(len(runs), 'run')}, {count(spent['steps'], 'step')}, {interventions}. {cost}"
    if not ending.in_copies:
        yield from (f"  {line}" for line in ending.launches[0].events())
    elif ending.was_stopped:
        yield "A rule or a limit stopped the best attempt before it had finished."
    if ending.outcome:
        yield from ending.outcome.lines()
    if saves := spent["saves"]:
        yield f"To bring back the files that were replaced: guardrail undo {shlex.quote(saves[-1])}"
        if saves[1:]:
            yield f"That is the latest of {len(saves)} saves. `guardrail undo --list` shows them all."
