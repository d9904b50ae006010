"""Watch an LLM agent's live run, and step in when it heads for failure.

The public names are imported on first use, since Claude Code starts `guardrail hook` at every event.
"""

from importlib import import_module

TYPE_CHECKING = False  # type checkers take this name as true, and `typing` is slow to import
if TYPE_CHECKING:
    from guardrail import register
    from guardrail.errors import GuardrailError, InputError, Stopped, WorkspaceError
    from guardrail.guard import Guard
    from guardrail.loop import Stepped
    from guardrail.monitor.monitor import Reading
    from guardrail.rules.policy import Policy
    from guardrail.run import Run
    from guardrail.trajectory.recorded import Intervention
    from guardrail.trajectory.step import Step
    from guardrail.trajectory.verdict import Verdict
    from guardrail.workspace import Remote

    __version__: str

_MODULES = {
    "errors": ("GuardrailError", "InputError", "Stopped", "WorkspaceError"),
    "guard": ("Guard",),
    "monitor.monitor": ("Reading",),
    "rules.policy": ("Policy",),
    "run": ("Run",),
    "trajectory.recorded": ("Intervention",),
    "trajectory.verdict": ("Verdict",),
    "trajectory.step": ("Step",),
    "loop": ("Stepped",),
    "workspace": ("Remote",),
}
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


def __getattr__(name: str) -> object:
    if name == "__version__":
        return import_module("importlib.metadata").version("guardrail-monitor")
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"guardrail.{module}"), name)
    if name.startswith("_") or not import_module("importlib.util").find_spec(f"guardrail.{name}"):
        raise AttributeError(f"module 'guardrail' has no attribute {name!r}")
    return import_module(f"guardrail.{name}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
