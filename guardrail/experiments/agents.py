"""The agents that an experiment runs one step at a time: those that are built in, and a user's own."""

import copy
import inspect
import math
import os
import platform
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jinja2 import StrictUndefined, Template

from guardrail import Stepped
from guardrail.agent import shell
from guardrail.agent.model import ContextFull, Model, ModelError, same_provider
from guardrail.experiments import packed
from guardrail.experiments.definition import AgentSettings, Experiment, digest
from guardrail.experiments.functions import call_users, users_function
from guardrail.experiments.sites import Site, mini_config
from guardrail.experiments.tasks import ExperimentTask
from guardrail.trajectory.messages import Json, dig, parse_message, to_json
from guardrail.trajectory.scrub import scrub
from guardrail.util.redaction import Redactor
from guardrail.workspace import Ran, Where

_FUNCTION_PROMPT = "You write Python. Reply with the whole function in one ```python block."
# A small model spends most of its tokens on copying the docstring.
_BRIEFLY = "Write the whole function, without the docstring. Give only code."
_OUTPUT_LIMIT = 1200
_NO_CODE = "No python code block was found. Reply with the whole function in one ```python block."
_SUBMITS = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


@dataclass
class TrialContext:
    """The `trial` that a user's own step function may ask for."""

    task_id: str
    number: int
    settings: AgentSettings
    _experiment: Experiment
    _site: Site
    _stream: Sequence[object]  # names this attempt's sequence of seeds
    _playback: Mapping[str, Json] | None
    model: str | None = None  # to call for this step: the arm's, unless the policy has chosen another
    step: int = 0  # the one being made; abandoned ones count
    request: Callable[..., Json] = dict  # Run.request
    deadline: float = math.inf
    retried: int = 0
    replies: dict[str, Json] = field(default_factory=dict)

    @property
    def seed(self) -> int:
        """Differs at each step, so that a retry from the same messages does not repeat itself."""
        parts = [self._experiment.seed, self.task_id, self.number, *self._stream, self.step]
        return int(digest(parts)[:7], 16)

    @property
    def api_seed(self) -> int | None:
        return self.seed if self._experiment.reproducible else None

    def run(self, command: str) -> Ran:
        """Run the shell `command` in the sandbox."""
        left = max(0, self.deadline - time.time()) + 1
        ran = self._site.run(command, min(self._experiment.limits.command_seconds, left), self.step)
        if self._experiment.reproducible:
            return Ran(ran.code, scrub(ran.output))
        return ran

    def ask(self, messages: Sequence[Json], *, bash: bool = False) -> Json:
        """The reply of this step's model to `messages`. `bash` offers it that tool."""
        if not self.settings.model:
            raise ModelError("trial.ask needs a `model` under `agent`")
        name = same_provider(self.model or self.settings.model, self.settings.model)
        model = Model(name, self.settings.base_url, self.settings.sampling)
        try:
            options: Json = {"bash": bash, "seed": self.api_seed, "amend": self.request}
            return self.recorded(messages, lambda: model.ask(messages, **options))
        finally:
            self.retried += model.retried

    def recorded(self, request: Sequence[Json], ask: Callable[[], Json]) -> Json:
        """Record the reply that `ask` gets to `request`. In playback, return the recorded one instead."""
        key = digest([self.seed, request])[:32]
        if key not in (self._playback or ()):  # a recording has no API keys, so match without them
            key = digest([self.seed, Redactor().json(request)])[:32]
        if self._playback is None:
            self.replies[key] = ask()
        elif key in self._playback:
            self.replies[key] = self._playback[key]
        else:
            cause = f"the request at step {self.step} is not in the recording"
            raise ModelError(f"{cause}; `guardrail diff` on the two journals shows where they differ")
        return self.replies[key]


@dataclass
class TrialAgent:
    """The built-in shell agent, from which the other kinds derive.

    A step may depend only on the messages and the files, so that any arm can go on from another's.
    """

    task: ExperimentTask
    where: Where
    trial: TrialContext

    def opening(self) -> list[Json]:
        return shell.opening(self.task.instruction, self.trial.settings.calls, self.trial.settings.prompt)

    def step(self, messages: list[Json]) -> Stepped:
        calls = self.trial.settings.calls
        reply = self.trial.ask(messages, bash=calls == "native")
        results = shell.results(reply, calls, self.trial.run)
        return Stepped([reply, *results], final=not results)


class _WriteFunctionAgent(TrialAgent):
    """For models too small to drive a shell: each reply is the whole function, and is checked at once."""

    def opening(self) -> list[Json]:
        system = {"role": "system", "content": self.trial.settings.prompt or _FUNCTION_PROMPT}
        return [system, {"role": "user", "content": f"{self.task.instruction}\n\n{_BRIEFLY}"}]

    def step(self, messages: list[Json]) -> Stepped:
        assert self.task.file and self.task.check and isinstance(self.where, os.PathLike)
        reply = self.trial.ask(messages)
        # A small model may close its fence on the last line of code.
        blocks = re.split(r"(?m)^[ \t]{0,8}```.{0,40}$|```[ \t]{0,8}$", parse_message(reply).text)[1::2]
        if not blocks:
            return Stepped([reply, {"role": "user", "content": _NO_CODE}], final=False)
        code = next((block for block in blocks if "def " in block), blocks[0])
        path = os.path.normpath(self.task.file)
        start = self.task.files.get(path, packed.PackedFile())  # its imports and helpers stay
        packed.write(Path(self.where), {path: packed.PackedFile(text=start.text + code)})
        ran = self.trial.run(self.task.check)
        if ran.code is None:
            ran = Ran(124, "It timed out.")
        # In words, since a small model answers tags with tags.
        result = f"Test output:\n{ran.output[-_OUTPUT_LIMIT:].strip()}\nexit code: {ran.code}"
        if ran.code:
            result += f"\n\nThat is wrong. {_BRIEFLY}"
        return Stepped([reply, {"role": "user", "content": result}], final=ran.code == 0)


class UserAgent(TrialAgent):
    """`step(messages, workspace)`, as for `Guard.run`. It also gets `trial` and `model`, if it takes them."""

    def opening(self) -> list[Json]:
        texts = {"system": self.trial.settings.prompt, "user": self.task.instruction}
        return [{"role": role, "content": text} for role, text in texts.items() if text]

    def step(self, messages: list[Json]) -> Stepped:
        trial = self.trial
        taken = inspect.signature(users_function(trial.settings.kind)).parameters
        extra: dict[str, Any] = {}
        if "trial" in taken:
            extra["trial"] = trial
        # The function's own default for `model` stands until a policy chooses another.
        model = taken.get("model")
        if model and (model.default is model.empty or trial.model != trial.settings.model):
            extra["model"] = trial.model
        stepped = call_users(trial.settings.kind, copy.deepcopy(messages), self.where, **extra)
        if not isinstance(stepped, Stepped):
            stepped = Stepped(stepped)
        new = stepped.messages
        if not isinstance(new, list) or not new or new[: len(messages)] == messages:
            raise TypeError("a step function must return a list of the new messages alone")
        return stepped._replace(messages=to_json(new))


class _MiniSweAgent(TrialAgent):
    """Also serves as the agent's environment, so that its commands run at the trial's site."""

    def __init__(self, task: ExperimentTask, where: Where, trial: TrialContext):
        super().__init__(task, where, trial)
        settings = trial.settings
        if settings.calls == "fenced":
            config = mini_config("mini_textbased.yaml")
            model_class = "litellm_textbased"
        else:
            config = mini_config("mini.yaml")
            model_class = "litellm"
        from minisweagent.agents.default import DefaultAgent
        from minisweagent.models import get_model
        from minisweagent.utils.serialize import recursive_merge

        arguments = dict(settings.sampling)
        if settings.base_url:
            arguments["api_base"] = settings.base_url
        model = {
            "model_name": str(settings.model).replace(":", "/", 1),
            "model_kwargs": arguments,
            "model_class": model_class,
            "cost_tracking": "ignore_errors",
        }
        config = recursive_merge(copy.deepcopy(dict(config)), {"model": model})
        if settings.prompt:
            config["agent"]["system_template"] = "{{prompt}}"
        config = recursive_merge(config, dict(settings.options))
        self.submitted = False
        environment: Any = self
        self.agent = DefaultAgent(get_model(config=config["model"]), environment, **config["agent"])
        self.agent.extra_template_vars = {"task": task.instruction, "prompt": settings.prompt}

    def opening(self) -> list[Json]:
        templates = {"system": self.agent.config.system_template, "user": self.agent.config.instance_template}
        values = self.agent.get_template_vars()
        return [
            {"role": role, "content": Template(template, undefined=StrictUndefined).render(**values)}
            for role, template in templates.items()
        ]

    def step(self, messages: list[Json]) -> Stepped:
        reply = self.trial.recorded(messages, lambda: self._query(messages))
        self.submitted = False
        results = self.agent.execute_actions(reply) if reply["role"] == "assistant" else []
        return Stepped([_without(message, "extra") for message in (reply, *results)], final=self.submitted)

    def execute(self, action: Json) -> Json:
        """A submission gets its result like any command, since a rule may send the agent back to work."""
        ran = self.trial.run(action.get("command", ""))
        self.submitted |= ran.code == 0 and ran.output.lstrip().partition("\n")[0].strip() == _SUBMITS
        if ran.code is None:
            return {"output": ran.output, "returncode": -1, "exception_info": "The command timed out."}
        return {"output": ran.output, "returncode": ran.code, "exception_info": ""}

    def get_template_vars(self) -> Json:
        return {"system": platform.system(), "machine": platform.machine(), "release": "", "version": ""}

    def _query(self, messages: list[Json]) -> Json:
        """The model's reply, or mini's format error if it cannot parse the reply."""
        from litellm.exceptions import ContextWindowExceededError
        from minisweagent.exceptions import FormatError

        name = same_provider(str(self.trial.model), str(self.trial.settings.model))
        self.agent.model.config.model_name = name.replace(":", "/", 1)
        seeded: Json = {}
        if self.trial.api_seed is not None:
            seeded["seed"] = self.trial.api_seed
        try:
            reply = self.agent.model.query([_without(message, "usage") for message in messages], **seeded)
        except FormatError as error:
            reply = error.messages[0]
        except ContextWindowExceededError as error:
            raise ContextFull(str(error)) from error
        except Exception as error:  # mini's models have already retried
            raise ModelError(str(error)) from error
        usage = dig(reply, "extra", "response", "usage")
        actions = dig(reply, "extra", "actions") or []
        return dict(to_json({**reply, "usage": usage, "extra": {"actions": actions}}))


BUILT_IN = {"shell": TrialAgent, "write-function": _WriteFunctionAgent, "mini-swe-agent": _MiniSweAgent}


def _without(message: Json, key: str) -> Json:
    return {name: value for name, value in message.items() if name != key}
