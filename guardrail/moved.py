"""Import paths of earlier releases, each served by the module that now has its contents."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "guardrail.analysis.columns": "guardrail.analysis.tasks",
    "guardrail.experiments.answer": "guardrail.experiments.results.answer",
    "guardrail.experiments.gate": "guardrail.experiments.results.gate",
    "guardrail.experiments.power": "guardrail.experiments.statistics",
    "guardrail.experiments.sandbox": "guardrail.experiments.sites.sandbox",
    "guardrail.experiments.show": "guardrail.experiments.results.sentences",
    "guardrail.experiments.show_tables": "guardrail.experiments.results.tables",
    "guardrail.experiments.trial": "guardrail.experiments.results.trial",
    "guardrail.experiments.upkeep": "guardrail.experiments.grading.task_checks",
    "guardrail.interventions.protected": "guardrail.verdicts.protected",
    "guardrail.live": "guardrail.state",
    "guardrail.live.binding": "guardrail.trajectory.thinking",
    "guardrail.monitor.bill": "guardrail.monitor.spend",
    "guardrail.trajectory.voices": "guardrail.trajectory.notes",
    "guardrail.wire": "guardrail.trajectory.wire",
    "guardrail.workspace.scanner": "guardrail.workspace.local",
}


class MovedModules:
    """A finder and its loader. It has no base classes, since `importlib.abc` is slow to import."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])


def install() -> None:
    sys.meta_path.append(MovedModules())
