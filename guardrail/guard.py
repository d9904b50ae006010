"""A policy and its classifier, ready to watch any number of runs."""

import hashlib
import inspect
import os
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

from guardrail.errors import InputError, WorkspaceError
from guardrail.interventions.files import CheckRunner, Files
from guardrail.interventions.scene import Scene
from guardrail.interventions.trail import Trail
from guardrail.live import driving
from guardrail.live import state as stored
from guardrail.live.recorder import Recorder
from guardrail.monitor.classifier import Classifier, load_classifier
from guardrail.monitor.reading import Reading
from guardrail.rules.policy import Policy
from guardrail.run import Run
from guardrail.trajectory.dialects import Message, plain
from guardrail.trajectory.journal import Journal
from guardrail.trajectory.recorded import Intervention, RecordedRun
from guardrail.util.redaction import Redact, Redactor
from guardrail.util.threads import in_thread
from guardrail.workspace import Remote, Where

Callback = Callable[[Run, Reading | Intervention], object]  # False, for an intervention, vetoes it
Client = TypeVar("Client")


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Guard:
    """Immutable, and shared freely between threads. All state lives in the `Run`."""

    policy: Policy
    classifier: Classifier
    callback: Callback | None
    redact: Redact | None

    def __init__(
        self,
        policy: str | os.PathLike[str] | Mapping[str, Any] | Policy = "default",
        *,
        classifier: Any = None,
        callback: Callback | None = None,
        redact: Redact | None = None,
    ):
        if inspect.iscoroutinefunction(callback):
            raise InputError("the callback must be a plain function; in async hosts it is run in a thread")
        loaded = Policy.load(policy)
        scorer = load_classifier(loaded.classifier if classifier is None else classifier)
        vars(self).update(policy=loaded, classifier=scorer, callback=callback, redact=redact)

    def __repr__(self) -> str:
        return f"Guard({self.policy.name!r}, classifier={self.classifier.name!r})"

    def watch(
        self,
        workspace: Where | None = None,
        *,
        journal: str | os.PathLike[str] | None = None,
        run_id: str | None = None,
        task_id: str | None = None,
        tags: Mapping[str, Any] | Iterable[str] | None = None,
        model: str | None = None,
        history: Iterable[Message] = (),
        references: Iterable[RecordedRun] = (),
        check_runner: CheckRunner | None = None,
        cannot: Collection[str] = (),
    ) -> Run:
        """Begin a run. Step 0 is the files as they are now, and `history`."""
        self.require("this host", workspace=workspace)
        policy, now = self.policy, datetime.now(UTC)
        run_id = f"{now:%Y%m%d-%H%M%S}-{secrets.token_hex(4)}" if run_id is None else str(run_id)
        task_id = None if task_id is None else str(task_id)
        held_out = _share_of(run_id) < policy.holdout
        run = self._assemble(run_id, task_id, workspace, references, check_runner)
        scene, recorder = run._scene, run._recorder
        run.cannot, run._steering.held_out = tuple(cannot), held_out
        scene.trail.begin_with(list(history))
        if journal is not None:
            header = {"task_id": task_id, "model": model, "started": now.isoformat(timespec="seconds")}
            about = {
                "policy": policy.name,
                "classifier": self.classifier.identity,
                "tools": dict(policy.tools),
            }
            labels = {
                "tags": scene.redactor.json(_tags(tags)),
                "holdout": policy.holdout,
                "held_out": held_out,
            }
            recorder.journal = Journal.create(journal, run_id, {**header, **about, **labels})
        _attach(run, policy.takes_snapshots and not held_out)
        if not self.classifier.knows(model):
            why = "the false-alarm rate may not hold for this model; see `guardrail calibrate`"
            recorder.once("model", "warning", "guardrail.not_calibrated", model=model, why=why)
        return run

    def resume(
        self,
        state: Mapping[str, Any],
        *,
        workspace: Where | None = None,
        references: Iterable[RecordedRun] = (),
        check_runner: CheckRunner | None = None,
    ) -> Run:
        """Go on from `run.state()`. What JSON cannot hold, such as a `Remote`, is given again."""
        stored.check(state)
        workspace = state["where"] if workspace is None else workspace
        if not state["done"]:
            self.require("this host", workspace=workspace)
        run = self._assemble(state["run_id"], state["task_id"], workspace, references, check_runner)
        stored.load(run, state)
        run._wake()
        return run

    def run(
        self,
        step: driving.StepFunction,
        messages: Iterable[Message],
        *,
        max_steps: int | None = None,
        **options: Any,
    ) -> Run:
        """Own the loop. `step(messages, workspace)` returns the new messages of one step."""
        messages = list(messages)
        with self.watch(**{"history": messages, **options}) as run:
            run.drive(step, messages, max_steps)
        return run

    async def arun(
        self,
        step: driving.AsyncStepFunction,
        messages: Iterable[Message],
        *,
        max_steps: int | None = None,
        **options: Any,
    ) -> Run:
        messages = list(messages)
        run = await in_thread(self.watch, if_cancelled=Run.close, **{"history": messages, **options})
        await run.adrive(step, messages, max_steps)
        return run

    def wrap(self, client: Client, **options: Any) -> Client:
        """Guard every conversation that goes through an `openai` or `anthropic` client."""
        wrapped: Client = import_module("guardrail.integrations.clients").wrap(self, client, **options)
        return wrapped

    def require(self, host: str, cannot: Collection[str] = (), workspace: object = None) -> None:
        """Refuse at set-up what could not be done later."""
        policy = self.policy
        for rule, action in policy.actions():
            if action.name in cannot:
                raise InputError(f"rule {rule.name!r} asks for {action.name}, which {host} cannot do")
            if rule.sends_back and "send_back" in cannot:
                raise InputError(f"rule {rule.name!r} sends a final answer back, which {host} cannot do")
        rewinds = [f"{a.name} in rule {rule.name!r}" for rule, a in policy.actions() if a.rollback or a.fork]
        needs = rewinds + ["`check`"] * bool(policy.check) + ["`files: always`"] * (policy.files == "always")
        if needs and workspace is None and policy.files != "none":
            raise InputError(
                f"{needs[0]} needs a workspace: pass workspace=, or say `files: none` in the policy"
            )

    def _assemble(
        self,
        run_id: str,
        task_id: str | None,
        where: Where | None,
        references: Iterable[RecordedRun],
        check_runner: CheckRunner | None,
    ) -> Run:
        passing = [reference.steps(self.policy.tools) for reference in references if reference.success]
        if where is not None and not isinstance(where, Remote):
            where = Path(where).expanduser().absolute()
        if isinstance(where, Path) and not where.is_dir():
            raise InputError("the workspace is not a folder", where)
        files, redactor = Files(self.policy, where, check_runner=check_runner), Redactor(self.redact)
        scene = Scene(Trail(self.policy, self.classifier, passing), files, redactor=redactor)
        return Run(self, scene, Recorder(run_id, self.policy, redactor), task_id)


def _attach(run: Run, snapshots: bool) -> None:
    files, trail, journal = run._scene.files, run._scene.trail, run._recorder.journal
    if files.where is None or files.policy.files == "none":
        return
    own = (
        []
        if not journal
        else journal.files
        if journal.path.parent == _real(files.where)
        else [journal.path.parent]
    )
    if snapshots:
        files.attach(run.run_id, True, own)
        try:
            trail.path[0] = files.captured(trail.path[0])
        except BaseException:
            files.release(keep=False)
            raise
    elif journal:
        try:
            files.attach(run.run_id, False, own)
        except WorkspaceError as error:  # fingerprints only serve analysis, so the run goes on without
            run._recorder.once("tracker", "warning", "guardrail.no_fingerprints", error=str(error))


def _real(where: Where) -> Path | None:
    return where.resolve() if isinstance(where, Path) else None


def _share_of(run_id: str) -> float:
    return int.from_bytes(hashlib.sha256(run_id.encode(errors="replace")).digest()[:8]) / 2**64


def _tags(tags: Mapping[str, Any] | Iterable[str] | None) -> Any:
    if isinstance(tags, Mapping):
        return plain(tags)
    return dict.fromkeys([tags] if isinstance(tags, str) else map(str, tags or ()), True)
