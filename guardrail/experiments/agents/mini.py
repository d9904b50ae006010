"""mini-swe-agent's own agent, prompts and models, one step at a time."""

import platform
from typing import Any

from jinja2 import StrictUndefined, Template

from guardrail import Stepped
from guardrail.agent.model import ContextFull, Json, ModelError, same_provider
from guardrail.experiments.agents.base import TrialContext
from guardrail.experiments.sites.environment import mini_config
from guardrail.trajectory.content import to_json

_SUBMITS = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


class MiniSweAgent:
    """Also serves as the agent's environment, so that its commands run at the trial's site."""

    def __init__(self, instruction: str, trial: TrialContext):
        settings, fenced = trial.settings, trial.settings.calls == "fenced"
        config = mini_config("mini_textbased.yaml" if fenced else "mini.yaml")
        from minisweagent.agents.default import DefaultAgent
        from minisweagent.models import get_model
        from minisweagent.utils.serialize import recursive_merge

        arguments = {**settings.sampling, **({"api_base": settings.base_url} if settings.base_url else {})}
        model = {"model_name": str(settings.model).replace(":", "/", 1), "model_kwargs": arguments}
        model |= {
            "model_class": "litellm_textbased" if fenced else "litellm",
            "cost_tracking": "ignore_errors",
        }
        prompt = {"system_template": "{{prompt}}"} if settings.prompt else {}
        config = recursive_merge(config, {"model": model, "agent": prompt}, dict(settings.options))
        self.trial, self.submitted = trial, False
        environment: Any = self
        self.agent = DefaultAgent(get_model(config=config["model"]), environment, **config["agent"])
        self.agent.extra_template_vars = {"task": instruction, "prompt": settings.prompt}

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
        problem = "The command timed out." if ran.code is None else ""
        return {"output": ran.output, "returncode": -1 if problem else ran.code, "exception_info": problem}

    def get_template_vars(self) -> Json:
        return {"system": platform.system(), "machine": platform.machine(), "release": "", "version": ""}

    def _query(self, messages: list[Json]) -> Json:
        """The model's reply, or mini's format error if it cannot parse the reply."""
        from litellm.exceptions import ContextWindowExceededError
        from minisweagent.exceptions import FormatError

        name = same_provider(str(self.trial.model), str(self.trial.settings.model))
        self.agent.model.config.model_name = name.replace(":", "/", 1)
        seeded: dict[str, Any] = {} if self.trial.api_seed is None else {"seed": self.trial.api_seed}
        try:
            reply = self.agent.model.query([_without(message, "usage") for message in messages], **seeded)
        except FormatError as error:
            reply = error.messages[0]
        except ContextWindowExceededError as error:
            raise ContextFull(str(error)) from error
        except Exception as error:  # mini's models have already retried
            raise ModelError(str(error)) from error
        extra = reply.get("extra", {})
        usage = extra["response"].get("usage") if isinstance(extra.get("response"), dict) else None
        return dict(to_json({**reply, "usage": usage, "extra": {"actions": extra.get("actions", [])}}))


def _without(message: Json, key: str) -> Json:
    return {name: value for name, value in message.items() if name != key}
