"""An agent class for mini-swe-agent. Name it in a config as `agent.agent_class`, beside `agent.guardrail`."""

import inspect
import os
from collections.abc import Mapping, Sequence
from typing import Any

from guardrail.agent.parameters import fit, without_thinking_edits
from guardrail.errors import InputError, unknown
from guardrail.guard import Guard
from guardrail.run import Answer, NextStep, Run, Stop
from guardrail.sessions.models import is_refusal, litellm_name, split_name
from guardrail.sessions.session import HostConfig, Session, closing_text, resolve
from guardrail.trajectory.messages import Json, Message, get, usage_in, with_changes
from guardrail.trajectory.reasoning import lacks_opening_thinking, with_drop_block
from guardrail.workspace import Remote, run_command

from . import needs

with needs("mini-swe-agent"):
    from minisweagent.agents.default import DefaultAgent
    from minisweagent.environments.local import LocalEnvironment
    from minisweagent.exceptions import FormatError, InterruptAgentFlow, Submitted

COMMAND_TIMEOUT = 900  # the environment's own limit is meant for the agent, and would cut a snapshot short
_THINKING_ARGUMENTS = ("thinking", "reasoning_effort")
_OF_ONE_PROVIDER = ("api_base", "base_url", "api_key", "api_version", "extra_headers", "custom_llm_provider")


def remote(env: Any, path: str | None = None) -> Remote:
    """The workspace at `path` in the mini-swe-agent environment `env`; by default, where its commands run."""

    def execute(command: str) -> tuple[int, str]:
        output = env.execute({"command": command}, timeout=COMMAND_TIMEOUT)
        return output["returncode"], output["output"]

    return Remote(execute, path or execute("pwd")[1].strip().rpartition("\n")[2])


class DenyingEnvironment:
    """Runs one reply's actions in `env`. `denials` has, for each in turn, None or the text to give."""

    def __init__(self, env: Any, denials: list[str | None]):
        self._env = env
        self._denials = iter(denials)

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
        self.guarded = None
        self._converter = MiniMessages()
        self._submissions: list[tuple[dict[str, Any], Submitted]] = []  # each with the reply that made it
        try:
            super().run(task, **kwargs)
        finally:
            self._finish()
        return dict(self.messages[-1].get("extra", {}))

    def step(self) -> list[dict[str, Any]]:
        self.guarded = self.guarded or self._watch()
        run = self.guarded
        before = len(self.messages)
        try:
            added: list[dict[str, Any]] = super().step()
        except Submitted as submitted:
            self._submissions.append((self.messages[before], submitted))
            messages = list(self.messages)
            if len(messages) == before + 1:  # a step cannot be sent back without its results
                reply = messages[before]
                output = {"output": submitted.messages[0]["content"], "returncode": 0, "exception_info": ""}
                outputs = [output for _ in reply["extra"]["actions"]]
                messages += self.model.format_observation_messages(reply, outputs, self.get_template_vars())
            self._guard(run, messages, final=True)
            return []
        except FormatError as error:
            run.add_discarded_reply(usage_in(get(error.messages[0].get("extra"), "response")))
            self._guard(run, self.messages, final=False)  # which ends the run if it is now at a limit
            raise
        except InterruptAgentFlow:
            raise
        except Exception as error:
            if is_refusal(error) and (step := run.request_refused(error)):
                self._follow(run, step)
            elif run.forking:
                self._follow(run, run.advance(run.fail_branch(error), final=run.answered))
            else:
                raise
            return []
        self._guard(run, self.messages, final=False)
        return added

    def query(self) -> dict[str, Any]:
        if not (self.guarded and self.guard.policy.agent_models):
            reply: dict[str, Any] = super().query()
            return reply
        name = self._session.chosen_model
        messages = self.messages
        config = self.model.config
        authors = self._session.reasoning
        self.messages = []  # without the reasoning that another model wrote
        for message in messages:
            if message.get("object") == "response":
                self.messages.append({**message, "output": authors.for_model(message["output"], name)})
            else:
                self.messages += authors.for_model([message], name)
        self.model.config = switched_config(config, name, self.messages, self.messages != messages)
        length = len(self.messages)
        try:
            reply = super().query()
        finally:
            messages += self.messages[length:]
            self.messages = messages
            self.model.config = config
        authors.record(parts_of(reply), name)
        return reply

    def execute_actions(self, message: dict[str, Any]) -> list[dict[str, Any]]:
        env = self.env
        actions = message.get("extra", {}).get("actions", [])
        if self.guarded:
            self._session.before_calls()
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
        names = self.guard.policy.agent_models
        if names and not hasattr(self.model.config, "model_name"):
            raise InputError(f"the policy asks for {names[0]!r}, but the agent's model has no `model_name`")
        options = dict(self._options)
        for name in options.keys() - {"check_runner"}:  # which is a function itself
            options[name] = resolve(options[name], self)
        workspace = options.pop("workspace", None)
        policy = self.guard.policy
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
        self._session = Session(HostConfig(self.guard, "mini-swe-agent", {"workspace": workspace}))
        return self._session.start_run(self._converter.read(self.messages), self, **options)

    def _guard(self, run: Run, messages: list[dict[str, Any]], final: bool) -> None:
        given = self._converter.read(messages)
        step = self._session.advance(given, final=final, usage=self._converter.usage)
        if isinstance(step, Answer) and final and step.step == step.newest_step:
            raise self._submissions[-1][1]
        self._follow(run, step)

    def _follow(self, run: Run, step: NextStep) -> None:
        self.messages = self._converter.write(step.messages)
        if step.drop_block and hasattr(config := self.model.config, "model_kwargs"):
            config.model_kwargs = with_drop_block(config.model_kwargs)
        if isinstance(step, Stop):
            extra = {"exit_status": "Stopped", "submission": "", "stopped_by": run.stopped_by}
            text = (step.reply or step.outcome) if run.stopped else closing_text(run)
            raise InterruptAgentFlow({"role": "exit", "content": text, "extra": extra})
        if isinstance(step, Answer) and (submitted := self._submission(self.messages)):
            raise submitted

    def _submission(self, messages: list[dict[str, Any]]) -> Submitted | None:
        """What the last reply in `messages` submitted."""
        last = next(filter(_is_reply, reversed(messages)), None)
        return next((submitted for reply, submitted in self._submissions if reply is last), None)

    def _finish(self) -> None:
        """Close the run. If a limit of the host's ended it in a fork or a retry, keep the best attempt."""
        if self.guarded is None:
            return
        forking = self.guarded.forking
        before = self.guarded.messages
        self._session.close()
        if forking or self.guarded.messages != before:
            best = self._converter.write(self.guarded.messages)
            ending = [message for message in self.messages[-1:] if message.get("role") == "exit"]
            if self.guarded.answered and (submitted := self._submission(best)):
                ending = list(submitted.messages)
            self.messages = [*best, *ending]
            self.save(self.config.output_path)


def __getattr__(name: str) -> type:
    """`GuardedInteractiveAgent` is made on demand, since importing its base opens a terminal prompt."""
    if name != "GuardedInteractiveAgent":
        raise AttributeError(name)
    from minisweagent.agents.interactive import InteractiveAgent

    made = globals()[name] = type(name, (GuardedAgent, InteractiveAgent), {"__module__": __name__})
    return made


class MiniMessages:
    """The guard never sees `extra`, so an output that it masks does not live on in `extra.raw_output`."""

    def __init__(self) -> None:
        self._cache: dict[int, tuple[Json, list[Message]]] = {}  # an original and its parts, by its identity
        self.usage: Any = None  # of the latest reply

    def read(self, messages: Sequence[Json]) -> list[Message]:
        """The parts of the agent's `messages`."""
        for message in messages:
            if id(message) not in self._cache:
                self._cache[id(message)] = message, parts_of(message)
                if _is_reply(message):
                    self.usage = usage_in(message) or usage_in(get(message.get("extra"), "response"))
        return [part for message in messages for part in self._cache[id(message)][1]]

    def write(self, messages: Sequence[Message]) -> list[Json]:
        """The guard's `messages` in the agent's form."""
        originals = {id(part): original for original, parts in self._cache.values() for part in parts}
        written: list[Json] = []
        for part in messages:
            message: Json = originals.get(id(part)) or part
            self._cache.setdefault(id(message), (message, [part]))
            if not written or written[-1] is not message:  # a response holds several items
                written.append(message)
        return written


def parts_of(message: Json) -> list[Message]:
    """One of the agent's messages without `extra`, or the items of `message` if it is a whole response."""
    items = message["output"] if message.get("object") == "response" else [message]
    return [{key: value for key, value in item.items() if key != "extra"} for item in items]


def _is_reply(message: Json) -> bool:
    return "actions" in message.get("extra", {})


def switched_config(config: Any, name: str | None, messages: list[Json], dropped_reasoning: bool) -> Any:
    """The model's `config`, changed to send `messages` to the model `name`, or with None to its own.

    `dropped_reasoning` says that another model's reasoning was taken out of them.
    """
    changes = {}
    arguments = dict(getattr(config, "model_kwargs", {}))
    if name and hasattr(config, "litellm_model_registry"):
        changes["model_name"], same_provider = litellm_name(name, config.model_name)
        arguments["drop_params"] = True  # LiteLLM leaves out what the model does not take
        if not same_provider:
            for key in (*_OF_ONE_PROVIDER, "allowed_openai_params"):
                arguments.pop(key, None)
    elif name:
        changes["model_name"] = split_name(name)[1]
    if name:
        arguments = with_changes(arguments, fit(name, arguments))
    if (name or dropped_reasoning) and _has_thinking_budget(
        changes.get("model_name", config.model_name), arguments
    ):
        parts = [part for message in messages for part in parts_of(message)]
        if lacks_opening_thinking(parts):
            arguments = {key: value for key, value in arguments.items() if key not in _THINKING_ARGUMENTS}
            arguments = with_changes(arguments, without_thinking_edits(arguments))
    return config.model_copy(update={**changes, "model_kwargs": arguments})


def _has_thinking_budget(name: str, arguments: Json) -> bool:
    """LiteLLM turns any request for thinking into a fixed budget, unless the model thinks adaptively."""
    import litellm  # slow to import, and not every model class uses it

    bare = name.rpartition("/")[2]
    adaptive = litellm.model_cost.get(bare, {}).get("supports_adaptive_thinking")
    is_anthropic = name.startswith("anthropic/") or "claude" in bare
    return get(arguments.get("thinking"), "type") == "enabled" or (is_anthropic and not adaptive)
