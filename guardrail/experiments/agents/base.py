"""The interface between a trial and its agent."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from guardrail import Stepped
from guardrail.agent.model import Json, Model, ModelError, same_provider
from guardrail.experiments.definition import AgentSettings, Experiment, digest
from guardrail.experiments.sites.folder import Site
from guardrail.trajectory.scrub import scrub
from guardrail.util.redaction import Redactor
from guardrail.workspace import Ran


class TrialAgent(Protocol):
    """A step may depend only on the messages and the files, so that any arm can go on from another's."""

    def opening(self) -> list[Json]: ...
    def step(self, messages: list[Json]) -> Stepped: ...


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
        return Ran(ran.code, scrub(ran.output)) if self._experiment.reproducible else ran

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
        if self._playback is not None and key not in self._playback:
            cause = f"the request at step {self.step} is not in the recording"
            raise ModelError(f"{cause}; `guardrail diff` on the two journals shows where they differ")
        self.replies[key] = ask() if self._playback is None else self._playback[key]
        return self.replies[key]
