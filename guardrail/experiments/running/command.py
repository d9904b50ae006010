"""One run of an agent that is a program of its own, such as Claude Code, under `launch`."""

import json
import os
import re
import shlex
import shutil
import socket
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from guardrail import Guard, Policy, Run
from guardrail.agent.model import ModelError
from guardrail.errors import InputError
from guardrail.experiments.agents import relay
from guardrail.experiments.running.attempt import AgentRun
from guardrail.experiments.sites.folder import open_site
from guardrail.experiments.store import Recording, SharedStep, TrialResult
from guardrail.launch import AgentCommand, BaseUrls, Launch, recognise, summary
from guardrail.launch.session import Pointed
from guardrail.util.text import shorten
from guardrail.workspace import Ran, prune

_KEYS = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN", "OPENAI_API_KEY")


@dataclass
class CommandRun(AgentRun):
    """The program keeps its own transcript, so it shares no steps with another arm."""

    def run(self) -> TrialResult:
        job, began = self.job, time.time()
        with (
            open_site(job.experiment, job.task, self.sandbox, self.folder / "workspace") as site,
            tempfile.TemporaryDirectory(prefix="guardrail-") as scratch,
        ):
            launch = self._launch(Path(scratch))
            journals = Path(tempfile.mkdtemp(dir=self.folder))
            names: dict[str, Any] = {"task_id": job.task.id, "tags": {"arm": self.arm, "trial": job.number}}
            try:
                with launch.serving(
                    Path(scratch), workspace=site.where, journal=journals, **names
                ) as started:
                    ran = self._run_in_sandbox(Path(scratch), started)
            finally:
                for run_id in launch.runs:  # nobody will want to undo a rollback in a folder that is gone
                    prune(None, None, run_id)
            run = _main_run(launch, ran)
            self.journal = next((file.read_bytes() for file in journals.glob(f"{run.run_id}.*")), None)
            # Plain retries take the attempt's files from its recording.
            whole = SharedStep([], True, None, time.time() - began, site.effects())
            result = self._result(
                run, site, "time limit" if ran.code is None else None, Recording(steps=[whole])
            )
        totals = summary.as_json(launch)
        spent = {name: totals[name] for name in ("steps", "tokens", "cost", "estimated")}
        trial = replace(result.row.trial, seconds=round(whole.seconds, 3), **spent)
        return replace(result, row=replace(result.row, trial=trial))

    def _launch(self, scratch: Path) -> Launch:
        job, agent = self.job, self.job.experiment.agent_of(self.arm)
        values = {"{task}": job.task.instruction, "{model}": (agent.model or "").partition(":")[2]}
        words = [
            re.sub(r"\{task\}|\{model\}", lambda found: values[found[0]], word) for word in agent.command
        ]
        # An empty home folder, so that the user's own settings do not shape the result.
        (scratch / "home").mkdir()
        environment = {"HOME": str(scratch / "home"), "PATH": self.sandbox.variables["PATH"]}
        environment |= {name: os.environ[name] for name in _KEYS if name in os.environ}
        if "OPENAI_API_KEY" in environment:
            environment["CODEX_API_KEY"] = environment["OPENAI_API_KEY"]
        environment |= agent.env
        if not shutil.which(words[0], path=environment["PATH"]) and (found := shutil.which(words[0])):
            advice = f"add `mounts: [{Path(found).parent.parent}]` to the experiment"
            raise InputError(f"the sandbox cannot see {found}; {advice}")
        command = recognise(words, environment, self.folder / "workspace")
        # The URL is never one that a task's files name, since the key goes there.
        urls = AgentCommand(words, (), os.environ, scratch).upstreams(
            BaseUrls(agent.base_url, agent.base_url)
        )
        policy = self._policy()
        guard = Guard(policy, classifier=job.classifiers[policy.classifier], callback=self._notice)
        return Launch(command, guard, command.upstreams(urls))

    def _policy(self) -> Policy:
        """The arm's policy, which also keeps the experiment's limits and runs its check in the sandbox."""
        experiment = self.job.experiment
        policy, limits = self.job.policy_of(self.arm, self.folder / "workspace"), experiment.limits
        lowest = {
            name: min(filter(None, (getattr(policy.limits, name), getattr(limits, name))), default=None)
            for name in ("steps", "tokens")
        }
        changes: dict[str, Any] = {"limits": policy.limits.model_copy(update=lowest)}
        if self.sandbox.isolated:
            mounts = (*policy.check_mounts, *map(str, experiment.mounts))
            changes |= {"check_sandbox": True, "check_mounts": mounts}
        return policy.model_copy(update=changes)

    def _run_in_sandbox(self, scratch: Path, command: Pointed) -> Ran:
        words, variables, port, _ = command
        # The keys are in a file, since a command line can be read by anyone.
        described = {"words": words, "variables": variables, "port": port if self.sandbox.isolated else None}
        (scratch / "command.json").write_text(json.dumps(described), encoding="utf-8")
        line = shlex.join([sys.executable, "-I", shutil.copy(relay.__file__, str(scratch))])
        with socket.create_server(str(scratch / "socket"), family=socket.AF_UNIX) as listener:
            relay.forward(listener, lambda: socket.create_connection(("127.0.0.1", port)))
            try:
                seconds = self.job.experiment.limits.seconds
                return self.sandbox.run(line, self.folder / "workspace", seconds, also=[scratch])
            finally:
                with suppress(OSError):
                    listener.shutdown(socket.SHUT_RDWR)


def _main_run(launch: Launch, ran: Ran) -> Run:
    """The run that worked in the workspace. A program that failed is an error, and not a failed trial."""
    runs = [run for run in launch.runs.values() if run.workspace is not None]
    if not runs or (ran.code and not runs[-1].stopped):
        did = f"exited with {ran.code}" if ran.code else "asked no model for a step"
        raise ModelError(f"{launch.command.name} {did}: {shorten(ran.output[-400:], 400)}")
    return runs[-1]
