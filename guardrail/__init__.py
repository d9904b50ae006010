"""Watch an LLM agent's live run, and step in when it heads for failure."""

from importlib.metadata import version

from guardrail import moved, register
from guardrail.errors import GuardrailError, InputError, Stopped, WorkspaceError
from guardrail.guard import Guard
from guardrail.monitor.reading import Reading
from guardrail.rules.policy import Policy
from guardrail.run import Run
from guardrail.trajectory.recorded import Intervention, Verdict
from guardrail.trajectory.step import Step
from guardrail.trajectory.step_function import Stepped
from guardrail.workspace import Remote

moved.install()

__version__ = version("guardrail-monitor")
__all__ = [
    "Guard",
    "GuardrailError",
    "InputError",
    "Intervention",
    "Policy",
    "Reading",
    "Remote",
    "Run",
    "Step",
    "Stepped",
    "Stopped",
    "Verdict",
    "WorkspaceError",
    "register",
]
