"""A policy and its classifier, ready to watch any number of runs."""

import hashlib
import inspect
import os
import secrets
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

from guardrail import loop
from guardrail.attempts import Cache, Context, Verifiers
from guardrail.attempts.attempt import CheckRunner, SetUp
from guardrail.errors import InputError, WorkspaceError
from guardrail.loop import AsyncStepFunction, StepFunction, takes_model
from guardrail.monitor.classifier import load_classifier
from guardrail.monitor.spend import SharedSpend
from guardrail.rules.policy import STRONGER, Policy, require_price
from guardrail.rules.rule import Ability
from guardrail.run import Callback, GuardSettings, Run
from guardrail.state import steering, stored
from guardrail.state.recorder import Recorder
from guardrail.state.run_state import History, RunState
from guardrail.trajectory.journal import Journal
from guardrail.trajectory.messages import Message, to_json
from guardrail.trajectory.recorded import RecordedRun
from guardrail.util.files import project_of
from guardrail.util.log import RunLog, logger
from guardrail.util.redaction import Redact, Redactor
from guardrail.util.threads import in_thread
from guardrail.verdicts import check, judge, reviewer
from guardrail.workspace import Remote, RunFiles, Where, Workspace

Client = TypeVar("Client")


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Guard(GuardSettings):
    """Starts guarded runs. It is immutable, so threads can share it.

    Args:
        policy: A preset's name, a YAML file's path, a mapping with the keys of one, or a `Policy`.
        classifier: A name, a path or a callable, in place of the policy's classifier.
        callback: Called with the run and each `Reading` and `Intervention`. False vetoes an intervention.
        redact: Cleans each text before it is journaled, logged or sent to one of the guard's own models.
    """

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
        policy = Policy.load(policy)
        if classifier is None:
            classifier = policy.classifier
        classifier = load_classifier(classifier)
        for model in (*policy.agent_models, *policy.guard_models):
            require_price(policy, model)
        super().__init__(policy, classifier, callback, redact, set())

    def __repr__(self) -> str:
        return f"Guard({self.policy.name!r}, classifier={self.classifier.name!r})"

    def watch(
        self,
        workspace: Where | Workspace | None = None,
        *,
        journal: str | os.PathLike[str] | None = None,
        run_id: str | None = None,
        task_id: str | None = None,
        tags: Mapping[str, Any] | Iterable[str] | None = None,
        model: str | None = None,
        history: Iterable[Message] = (),
        references: Iterable[RecordedRun] = (),
        check_runner: CheckRunner | None = None,
        cannot: Collection[Ability] = (),
        shared: SharedSpend | None = None,
        parent: Run | None = None,
        cache: Cache | None = None,
    ) -> Run:
        """Begin a run. Step 0 is the files as they are now, and `history`.

        Args:
            workspace: The agent's folder, or a `Remote` for files in a container.
            journal: A folder to write the run's journal in.
            run_id: The run's name. By default, the time and a random suffix.
            task_id: The task's name, for the journal.
            tags: Names, or a mapping, for the journal.
            model: The agent's model, for `run.model` and `run.cost`. A host that learns it only from the
                first reply passes "", and then sets `run.host_model`.
            history: Messages of earlier turns.
            references: Labelled runs of the same task, for the `divergence` signal.
            check_runner: Runs `check` your own way: `(command, workspace, timeout) -> Ran`.
            cannot: For adapters: the actions, `send_back`, `review` or `drop_block` that the host lacks.
                With `workspace`, the run has none: the check is unknown, and what needs files is held.
            shared: What other runs on the same request draw on too. The limits apply to their total.
            parent: For a subagent, the run that started it. They share the limits and the holdout.
            cache: Results of checks that other runs in this workspace may have found already.
        """
        has_files = "workspace" not in cannot
        if has_files:
            self.require("this host", workspace=workspace)
        policy = self.policy
        now = datetime.now(UTC)
        run_id = f"{now:%Y%m%d-%H%M%S}-{secrets.token_hex(4)}" if run_id is None else str(run_id)
        state, recorder = self._new_state(run_id, workspace, references, has_files)
        state.task_id = None if task_id is None else str(task_id)
        state.host_model = model
        state.cannot = tuple(cannot)
        state.draw_on(_shared_spend(shared, parent))
        if state.shared.held_out is None:
            state.shared.held_out = _holdout_draw(run_id) < policy.holdout
        state.held_out = state.shared.held_out
        if state.held_out and model is not None:  # it shows what the agent does without the policy
            state.chosen_model = None
        if state.model != "":
            require_price(policy, state.model, state.limits_cost)
        state.history.begin_with(list(history))
        _set_up_verifiers(state, cache or Cache(), check_runner)
        if journal is not None:
            folder = state.files.where if isinstance(state.files.where, Path) else "."
            header = {
                "task_id": state.task_id,
                "model": state.model or None,
                "started": now.isoformat(timespec="seconds"),
                "policy": policy.name,
                "classifier": self.classifier.identity,
                "tools": dict(policy.tools),
                "tags": state.log.redactor.json(_tags(tags)),
                "project": project_of(folder),
                "holdout": policy.holdout,
                "held_out": state.held_out,
            }
            recorder.journal = Journal.create(journal, run_id, header)
        _open_workspace(state, recorder.journal)
        state.verifiers.begin(state.start)
        if not policy.stronger_model and any(STRONGER in action.models for _, action in policy.actions()):
            why = f"no stronger model is named; write a policy with `extends: ladder` and `{STRONGER}: NAME`"
            state.log.warn_once(STRONGER, "guardrail.no_stronger_model", why=why)
        return Run(self, state, recorder, parent)

    def resume(
        self,
        state: Mapping[str, Any],
        *,
        workspace: Where | None = None,
        references: Iterable[RecordedRun] = (),
        check_runner: CheckRunner | None = None,
        shared: SharedSpend | None = None,
        parent: Run | None = None,
        cache: Cache | None = None,
    ) -> Run:
        """Go on with a run, in this process or another. Pass again what JSON cannot hold.

        Args:
            state: What `run.state()` returned.
            workspace: The run's `Remote`. A local folder is remembered.
            references: As given to `watch`.
            check_runner: As given to `watch`.
            shared: As given to `watch`.
            parent: As given to `watch`.
            cache: As given to `watch`.
        """
        state = stored.upgraded(state)
        if workspace is None:
            workspace = state["where"]
        has_files = "workspace" not in state["cannot"]
        if has_files and not state["done"]:
            self.require("this host", workspace=workspace)
        resumed, recorder = self._new_state(state["run_id"], workspace, references, has_files)
        stored.load(state, resumed, recorder)
        resumed.draw_on(_shared_spend(shared, parent))
        resumed.shared.held_out = resumed.held_out
        if not state["done"]:
            _set_up_verifiers(resumed, cache or Cache(state["results"]), check_runner)
            resumed.files.reopen(state["run_id"])
        return Run(self, resumed, recorder, parent)

    def run(
        self, step: StepFunction, messages: Iterable[Message], *, max_steps: int | None = None, **options: Any
    ) -> Run:
        """Run the agent's loop to its end, and return the finished run.

        Args:
            step: Given the messages and the workspace, it returns one step's new messages, or a `Stepped`.
                If it has a third argument, `model`, it is also given the model to call.
            messages: The transcript to start from.
            max_steps: A limit on executed steps, abandoned ones included.
            options: The arguments of `watch`.
        """
        messages = list(messages)
        self._require_step_function(step)
        with self.watch(**{"history": messages, **options}) as run:
            loop.drive(run, step, messages, max_steps)
        return run

    async def arun(
        self,
        step: AsyncStepFunction,
        messages: Iterable[Message],
        *,
        max_steps: int | None = None,
        **options: Any,
    ) -> Run:
        """`run` for asyncio.

        Args:
            step: As for `run`. It may be async; a plain function runs in a thread.
            messages: The transcript to start from.
            max_steps: A limit on executed steps, abandoned ones included.
            options: The arguments of `watch`.
        """
        messages = list(messages)
        self._require_step_function(step)
        run = await in_thread(self.watch, if_cancelled=Run.close, **{"history": messages, **options})
        await loop.adrive(run, step, messages, max_steps)
        return run

    def wrap(self, client: Client, **options: Any) -> Client:
        """Return a copy of an SDK client that guards every conversation that goes through it.

        Args:
            client: An `openai` or `anthropic` client, sync or async.
            options: `workspace`, `journal`, `run_id`, `task_id`, `tags`, `conversation` and `store`.
        """
        # Adapters are built on `Guard`, so this one is loaded only when it is asked for.
        wrapped: Client = import_module("guardrail.integrations.clients").wrap(self, client, **options)
        return wrapped

    def require(self, host: str, cannot: Collection[str] = (), workspace: object = None) -> None:
        """Raise `InputError` at set-up if the policy needs something that will be missing later.

        Args:
            host: The host's name, for the message.
            cannot: The actions, `send_back`, `review` or `workspace`: what the host lacks.
            workspace: The run's workspace, or None if it has none.
        """
        policy = self.policy
        for rule, action in policy.actions():
            for need in action.host_needs:
                if need in cannot:
                    what = "another model" if need == "switch_model" != action.name else action.name
                    raise InputError(f"rule {rule.name!r} asks for {what}, which {host} cannot do")
            if rule.sends_back and "send_back" in cannot:
                raise InputError(f"rule {rule.name!r} sends a final answer back, which {host} cannot do")
        if policy.reviews_calls and "review" in cannot:
            raise InputError(f"the policy has `before` rules, and {host} cannot see a call before it runs")
        if policy.model and "switch_model" in cannot:
            raise InputError(f"the policy sets `model`, which {host} cannot change")
        if workspace is None and "workspace" not in cannot and (needs := policy.needs_workspace):
            raise InputError(
                f"{needs} needs a workspace: pass workspace=, or say `files: none` in the policy"
            )

    def check_tools(self, names: Iterable[str]) -> list[str]:
        """Return the tools that would block a rollback, retry or fork, and warn once of any with no kind.

        Args:
            names: The names of the agent's tools.
        """
        blocking = self.policy.blocking_tools(names)
        if unknown := ", ".join(name for name in blocking if not self.policy.is_irreversible(name)):
            why = "no rollback, retry or fork crosses a call to these; give the safe ones a kind in `tools`"
            self.warn_once("guardrail.tools_block_rollback", unknown, tools=unknown, why=why)
        return blocking

    def _require_step_function(self, step: AsyncStepFunction) -> None:
        self.require("`guard.run` (use `run.drive`, and call `run.review` in the step)", ["review"], ".")
        if self.policy.agent_models and not takes_model(step):
            why = "the policy chooses the model, but the step function has no `model` argument to receive it"
            logger().warning("guardrail.model_not_passed", why=why)

    def _new_state(
        self,
        run_id: str,
        where: Where | Workspace | None,
        references: Iterable[RecordedRun],
        has_files: bool,
    ) -> tuple[RunState, Recorder]:
        policy = self.policy
        borrowed = where if isinstance(where, Workspace) else None
        if isinstance(where, Workspace):
            where = where.where
        if where is not None and not isinstance(where, Remote):
            where = Path(where).expanduser().absolute()
            if not where.is_dir():
                raise InputError("the workspace is not a folder", where)
        passing = [reference.steps(policy.tools) for reference in references if reference.success]
        log = RunLog(run_id, Redactor(self.redact), raise_faults=policy.on_error == "raise")
        files = RunFiles(where if has_files else None, policy.ignore, policy.max_file_size, run_id=run_id)
        if borrowed and has_files:
            files.workspace = borrowed
            files.borrowed = True
        elif isinstance(where, Path):
            files.folder = where
        state = RunState.new(History(policy, self.classifier, passing), files, log)
        return state, Recorder(log, policy.journal_text)


def verifiers_for(context: Context, has_files: bool = True) -> Verifiers:
    """The verifiers of `context.policy`. A run that has no files of its own gets no check.

    A new kind of verifier is a file in `verdicts`, and a line here.
    """
    by_key: dict[str, SetUp] = {}
    if context.policy.check and has_files:
        by_key["check"] = partial(check.verifiers, context)
    if context.policy.judge:
        by_key["judge"] = lambda _: judge.verifiers(context)
    if context.policy.reviewer and has_files:
        by_key["reviewer"] = lambda _: reviewer.verifiers(context)
    return Verifiers(context.policy, by_key, context.log, context.cache, context.progress)


def _set_up_verifiers(state: RunState, cache: Cache, check_runner: CheckRunner | None) -> None:
    if state.computes_verdicts:
        context = Context(state.policy, state.files, state.log, state.ask, cache, check_runner)
        state.verifiers = verifiers_for(context, has_files="workspace" not in state.cannot)


def _shared_spend(given: SharedSpend | None, parent: Run | None) -> SharedSpend:
    if given:
        return given
    if parent:
        return parent.shared
    return SharedSpend()


def _open_workspace(state: RunState, journal: Journal | None) -> None:
    files = state.files
    policy = state.policy
    if files.where is None or policy.files == "none":
        return
    journal_paths = []  # left out of snapshots
    if journal and isinstance(files.where, Path) and journal.path.parent == files.where.resolve():
        journal_paths = [*journal.files, journal.path.with_name(steering.FOLDER)]
    elif journal:
        journal_paths = [journal.path.parent]
    if policy.takes_snapshots and state.computes_verdicts:
        files.attach(state.log.run_id, snapshots=True, own=journal_paths)
        try:
            state.history.path[0] = files.captured(state.history.path)
        except BaseException:
            files.release(keep=False)
            raise
    elif journal or (policy.verdict_names and state.computes_verdicts):  # a file's change voids a verdict
        try:
            files.attach(state.log.run_id, snapshots=False, own=journal_paths)
        except WorkspaceError as error:  # the run can go on without fingerprints
            state.log.warn_once("tracker", "guardrail.no_fingerprints", error=str(error))


def _holdout_draw(run_id: str) -> float:
    """A number from 0 to 1 that is the same for the same id, and spread evenly over ids."""
    return int.from_bytes(hashlib.sha256(run_id.encode(errors="replace")).digest()[:8]) / 2**64


def _tags(tags: Mapping[str, Any] | Iterable[str] | None) -> Any:
    if isinstance(tags, Mapping):
        return to_json(tags)
    if isinstance(tags, str):
        return {tags: True}
    return dict.fromkeys(map(str, tags or ()), True)
