"""An agent class for mini-swe-agent. Name it in a config as `agent.agent_class`, beside `agent.guardrail`."""

import inspect
import os
from collections.abc import Mapping
from typing import Any

from guardrail.errors import InputError, unknown
from guardrail.guard import Guard
from guardrail.run import Run
from guardrail.sessions.config import resolve
from guardrail.sessions.models import ReasoningAuthors
from guardrail.sessions.session import KEEPS_REASONING, chosen_model, closing_text, is_stopped
from guardrail.workspace import Remote, run_command

from ..extras import needs
from .messages import MiniMessages, last_reply, parts_of
from .switching import for_model, require_reachable, switched_config

with needs("mini-swe-agent"):
    from minisweagent.agents.default import DefaultAgent
    from minisweagent.environments.local import LocalEnvironment
    from minisweagent.exceptions import InterruptAgentFlow, Submitted

COMMAND_TIMEOUT = 900  # the environment's own limit is meant for the agent, and would cut a snapshot short


def remote(env: Any, path: str | None = None) -> Remote:
    """The workspace at `path` in the mini-swe-agent environment `env`; by default, where its commands run."""

    def execute(command: str) -> tuple[int, str]:
        output = env.execute({"command": command}, timeout=COMMAND_TIMEOUT)
        return output["returncode"], output["output"]

    return Remote(execute, path or execute("pwd")[1].strip().rpartition("\n")[2])


class DenyingEnvironment:
    """Runs one reply's actions in `env`. `denials` has, for each in turn, None or the text to give."""

    def __init__(self, env: Any, denials: list[str | None]):
        self._env, self._denials = env, iter(denials)

    def execute(self, action: Any, *args: Any, **kwargs: Any) -> Any:
        if denial := next(self._denials, None):
            return {"output": denial, "returncode": 1, "exception_info": ""}
        return self._env.execute(action, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)


class GuardedAgent(DefaultAgent):
    """A `DefaultAgent` under a guard. Its attribute `guarded` is the latest Run.

    Args:
        guardrail: A Guard, a policy's name or path, or a mapping of `policy` and the arguments of
            `Guard.watch`. Those that are functions are given the agent.
        args, kwargs: As for `DefaultAgent`.
    """

    def __init__(self, *args: Any, guardrail: Any = "default", **kwargs: Any):
        super().__init__(*args, **kwargs)
        self._options = dict(guardrail) if isinstance(guardrail, Mapping) else {"policy": guardrail}
        policy = self._options.pop("policy", None) or "default"
        valid = inspect.signature(Guard.watch).parameters
        for name in self._options.keys() - valid.keys():
            raise InputError(unknown("key of agent.guardrail", name, {"policy", *valid} - {"self"}))
        self.guard = policy if isinstance(policy, Guard) else Guard(policy)
        self.guarded: Run | None = None

    def run(self, task: str = "", **kwargs: Any) -> dict[str, Any]:
        self.guarded, self._converter, self._reasoning = None, MiniMessages(), ReasoningAuthors()
        self._submissions: list[tuple[dict[str, Any], Submitted]] = []  # each with the reply that made it
        try:
            super().run(task, **kwargs)
        finally:
            self._finish()
        return dict(self.messages[-1].get("extra", {}))

    def step(self) -> list[dict[str, Any]]:
        run = self.guarded = self.guarded or self._watch()
        before = len(self.messages)
        try:
            added: list[dict[str, Any]] = super().step()
        except Submitted as submitted:
            self._submissions.append((self.messages[before], submitted))
            self._guard(run, self._with_results(before, submitted), final=True)
            return []
        except InterruptAgentFlow:
            raise
        except Exception as error:
            if not run.forking:
                raise
            self._follow(run, run.fail_branch(error))
            return []
        self._guard(run, self.messages, final=False)
        return added

    def query(self) -> dict[str, Any]:
        if not (self.guarded and self.guard.policy.agent_models):
            reply: dict[str, Any] = super().query()
            return reply
        name, messages, config = chosen_model(self.guarded), self.messages, self.model.config
        self.messages = sent = for_model(messages, name, self._reasoning)
        self.model.config, length = switched_config(config, name, sent, sent != messages), len(sent)
        try:
            reply = super().query()
        finally:
            messages += self.messages[length:]
            self.messages, self.model.config = messages, config
        self._reasoning.record(parts_of(reply), name)
        return reply

    def execute_actions(self, message: dict[str, Any]) -> list[dict[str, Any]]:
        env, actions = self.env, message.get("extra", {}).get("actions", [])
        if self.guarded and self.guard.policy.reviews_calls and message.get("role") != "user":
            # A fenced command is no call, so the rules are shown each action as one.
            ids = [action.get("tool_call_id") or f"action_{at}" for at, action in enumerate(actions)]
            calls = [
                {"id": call_id, "function": {"name": "bash", "arguments": {"command": action["command"]}}}
                for call_id, action in zip(ids, actions, strict=True)
            ]
            reply = {"role": "assistant", "tool_calls": calls}
            denied = self.guarded.review([*self._converter.read(self.messages[:-1]), reply])
            self.env = DenyingEnvironment(env, [denied.get(call_id) for call_id in ids])
        try:
            results: list[dict[str, Any]] = super().execute_actions(message)
        finally:
            self.env = env
        return results

    def _watch(self) -> Run:
        require_reachable(self.guard.policy.agent_models, self.model.config)
        options = {
            name: given if name == "check_runner" else resolve(given, self)
            for name, given in self._options.items()
        }
        workspace, policy = options.pop("workspace", None), self.guard.policy
        uses_files = (
            workspace is not None or policy.takes_snapshots or (policy.check and policy.files != "none")
        )
        if uses_files and type(self.env) is LocalEnvironment:
            workspace = workspace or self.env.config.cwd or os.getcwd()
            there = remote(self.env, str(workspace))  # a check needs the environment's variables
            options.setdefault(
                "check_runner", lambda command, _, timeout: run_command(there, command, timeout)
            )
        elif uses_files and not isinstance(workspace, Remote):
            workspace = remote(self.env, workspace and str(workspace))
        options.setdefault("model", getattr(self.model.config, "model_name", None))
        options["cannot"] = (*options.get("cannot", ()), KEEPS_REASONING)
        return self.guard.watch(workspace, history=self._converter.read(self.messages), **options)

    def _guard(self, run: Run, messages: list[dict[str, Any]], final: bool) -> None:
        given = self._converter.read(messages)
        wanted = run.step(given, final=final, usage=self._converter.usage)
        if wanted == given and final and not is_stopped(run):
            raise self._submissions[-1][1]
        self._follow(run, wanted)

    def _follow(self, run: Run, wanted: list[Any]) -> None:
        self.messages = self._converter.write(wanted)
        if run.drop_block and hasattr(config := self.model.config, "model_kwargs"):
            config.model_kwargs = run.request(**config.model_kwargs)
        if is_stopped(run) or (run.done and not run.answered):
            extra = {"exit_status": "Stopped", "submission": "", "stopped_by": run.stopped_by}
            text = (run.reply or run.outcome) if run.stopped else closing_text(run)
            raise InterruptAgentFlow({"role": "exit", "content": text, "extra": extra})
        if run.answered and (submitted := self._submission(self.messages)):
            raise submitted

    def _submission(self, messages: list[dict[str, Any]]) -> Submitted | None:
        """What the last reply in `messages` submitted."""
        last = last_reply(messages)
        return next((submitted for reply, submitted in self._submissions if reply is last), None)

    def _with_results(self, reply_at: int, submitted: Submitted) -> list[dict[str, Any]]:
        """A submission leaves its step with no results, and a step cannot be sent back without them."""
        if len(self.messages) > reply_at + 1:
            return list(self.messages)
        reply = self.messages[reply_at]
        output = {"output": submitted.messages[0]["content"], "returncode": 0, "exception_info": ""}
        outputs = [output for _ in reply["extra"]["actions"]]
        results = self.model.format_observation_messages(reply, outputs, self.get_template_vars())
        return [*self.messages, *results]

    def _finish(self) -> None:
        """Close the run. If a limit of the host's ended it in a fork or a retry, keep the best attempt."""
        if self.guarded is None:
            return
        forking, before = self.guarded.forking, self.guarded.messages
        self.guarded.close()
        if forking or self.guarded.messages != before:
            best = self._converter.write(self.guarded.messages)
            submitted = self._submission(best) if self.guarded.answered else None
            ending = [message for message in self.messages[-1:] if message.get("role") == "exit"]
            self.messages = [*best, *(submitted.messages if submitted else ending)]
            self.save(self.config.output_path)


def __getattr__(name: str) -> type:
    """`GuardedInteractiveAgent` is made on demand, since importing its base opens a terminal prompt."""
    if name != "GuardedInteractiveAgent":
        raise AttributeError(name)
    from minisweagent.agents.interactive import InteractiveAgent

    made = globals()[name] = type(name, (GuardedAgent, InteractiveAgent), {"__module__": __name__})
    return made
