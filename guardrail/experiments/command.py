"""One run of an agent that is a program of its own, such as Claude Code, under `launch`."""

import json
import os
import re
import secrets
import shlex
import shutil
import socket
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from guardrail.agent.model import ModelError
from guardrail.errors import InputError
from guardrail.experiments import relay
from guardrail.experiments.store import Recording, SharedStep
from guardrail.experiments.trials import Ending, RunningTrial
from guardrail.launch.agents import recognise
from guardrail.launch.agents.base import AgentCommand, BaseUrls
from guardrail.launch.session import GuardedCommand, Launch, totals_of
from guardrail.util.text import shorten
from guardrail.workspace import Ran

_KEYS = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN", "OPENAI_API_KEY")


def run_command(trial: RunningTrial) -> Ending:
    """The program keeps its own transcript, so it shares no steps with another arm."""
    began = time.time()
    with tempfile.TemporaryDirectory(prefix="guardrail-") as scratch:
        launch, keys = _launch(trial, Path(scratch))
        settings = {"workspace": trial.site.where, "keys": keys, **trial.guard.options}
        with launch.serving(Path(scratch), **settings) as started:
            ran = _run_in_sandbox(trial, Path(scratch), started)
    totals = totals_of(launch)
    spent = {name: totals[name] for name in ("steps", "tokens", "cost", "estimated")}
    # Plain retries take the attempt's files from its recording.
    whole = SharedStep([], True, None, time.time() - began, trial.site.effects())
    spent["seconds"] = round(whole.seconds, 3)
    runs = [run for run in launch.runs.values() if run.workspace is not None]
    if not runs or (ran.code and not runs[-1].stopped):  # this is an error, and not a failed trial
        did = f"exited with {ran.code}" if ran.code else "asked no model for a step"
        raise ModelError(f"{launch.command.name} {did}: {shorten(ran.output[-400:], 400)}")
    outcome = "time limit" if ran.code is None else None
    return Ending(outcome, runs[-1], spent, Recording(steps=[whole]))


def _launch(trial: RunningTrial, scratch: Path) -> tuple[Launch, dict[str, str]]:
    """Also gives the user's API keys, by the stand-ins that the program gets in their place."""
    job = trial.job
    agent = trial.job.experiment.agent_of(trial.arm)
    values = {"{task}": job.task.instruction, "{model}": (agent.model or "").partition(":")[2]}
    words = [re.sub(r"\{task\}|\{model\}", lambda found: values[found[0]], word) for word in agent.command]
    if trial.sandbox.isolated and not trial.sandbox.has_namespaces:
        raise InputError("an agent program's sandbox needs Linux's user namespaces; or pass --no-sandbox")
    # An empty home folder, so that the user's own settings do not shape the result.
    (scratch / "home").mkdir()
    environment = {"HOME": str(scratch / "home"), "PATH": trial.sandbox.variables["PATH"]}
    environment |= {name: os.environ[name] for name in _KEYS if name in os.environ} | dict(agent.env)
    keys = {}
    for name in filter(environment.get, (*_KEYS, "CODEX_API_KEY")):
        # Some programs tell the kind of a key by how it starts.
        kind = "".join(re.findall(r"^sk-(?:ant-[a-z]+\d+-)?", environment[name]))
        stand_in = f"{kind}stand-in-{secrets.token_hex(16)}"
        keys[stand_in] = environment[name]
        environment[name] = stand_in
    if "OPENAI_API_KEY" in environment:
        environment.setdefault("CODEX_API_KEY", environment["OPENAI_API_KEY"])
    if not shutil.which(words[0], path=environment["PATH"]) and (found := shutil.which(words[0])):
        advice = f"add `mounts: [{Path(found).parent.parent}]` to the experiment"
        raise InputError(f"the sandbox cannot see {found}; {advice}")
    command = recognise(words, environment, trial.workspace)
    # The URL is never one that a task's files name, since the key goes there.
    urls = AgentCommand(words, (), os.environ, scratch).upstreams(BaseUrls(agent.base_url, agent.base_url))
    return Launch(command, trial.guard, command.upstreams(urls)), keys


def _run_in_sandbox(trial: RunningTrial, scratch: Path, command: GuardedCommand) -> Ran:
    words, variables, server, _ = command
    assert server
    port = server.port
    # The variables are in a file, since a command line can be read by anyone.
    described = {"words": words, "variables": variables, "port": port, "isolated": trial.sandbox.isolated}
    (scratch / "command.json").write_text(json.dumps(described), encoding="utf-8")
    line = shlex.join([sys.executable, "-I", shutil.copy(relay.__file__, str(scratch))])
    with socket.create_server(str(scratch / "socket"), family=socket.AF_UNIX) as listener:
        relay.forward(listener, lambda: socket.create_connection(("127.0.0.1", port)))
        try:
            seconds = trial.job.experiment.limits.seconds
            return trial.sandbox.run(line, trial.workspace, seconds, also={str(scratch): scratch})
        finally:
            with suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)
