"""One guarded run: between two steps, take the messages in, and hand back those to send next."""

from __future__ import annotations

import threading
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

from guardrail.errors import InputError
from guardrail.interventions.scene import Scene
from guardrail.interventions.trail import UNREAD
from guardrail.live import driving, state
from guardrail.live.branching import Branching
from guardrail.live.following import follow
from guardrail.live.recorder import Recorder
from guardrail.live.status import Status
from guardrail.live.steering import Steering
from guardrail.monitor.reading import Reading
from guardrail.trajectory import thinking
from guardrail.trajectory.dialects import Message, usage_of
from guardrail.trajectory.recorded import Intervention
from guardrail.trajectory.split import ends_in_answer
from guardrail.util.threads import in_thread

if TYPE_CHECKING:
    from guardrail.guard import Guard


class Run(Status):
    """All the state of one run. `Guard.watch` makes one."""

    def __init__(self, guard: Guard, scene: Scene, recorder: Recorder, task_id: str | None):
        self.guard, self.run_id, self.task_id = guard, recorder.run_id, task_id
        self.done = False
        self.outcome: str | None = None
        self.reading = UNREAD
        self.cannot: Collection[str] = ()  # actions, `send_back` or `drop_block`: what the host lacks
        self._scene, self._recorder = scene, recorder
        self._steering = Steering(scene, recorder, self._tell, lambda action: action(self))
        self._lock = threading.RLock()
        self._handed_over = self._owes_drop_block = False

    def step(
        self, messages: Iterable[Message], *, final: bool | None = None, usage: Any = None
    ) -> list[Message]:
        """Take the whole transcript so far, and return the one to send next."""
        given = list(messages)
        with self._lock:
            self._wake()
            self._scene.files.interrupted.clear()
            self._handed_over, followed = False, False
            forking, made = self.forking, len(self.interventions)
            with self._recorder.shield("step"):
                faults = self._recorder.faults
                reading = follow(self._scene, self._recorder, self._tell, given, final, usage_of(usage))
                followed = True
                self._recorder.flush()
                if reading is None:
                    self._steering.answered &= final or self._scene.trail.last.unanswered
                    return given
                if self.done:
                    return given
                self._steering.answered = self._scene.trail.last.unanswered if final is None else final
                self._steer(reading, given, faulted=self._recorder.faults > faults)
            if not followed:
                self._steering.answered = ends_in_answer(given) if final is None else final
            self._settle()
            return self.messages if followed and (forking or len(self.interventions) > made) else given

    async def astep(self, messages: Iterable[Message], **options: Any) -> list[Message]:
        """`step` in a thread, so that no snapshot, check or model call blocks the event loop."""
        return await in_thread(self.step, list(messages), interrupt=self._scene.files.interrupt, **options)

    def drive(
        self, step: driving.StepFunction, messages: Iterable[Message], max_steps: int | None = None
    ) -> None:
        """Own the loop, as `Guard.run` does, for a `step` that needs to see this run."""
        driving.drive(self, step, list(messages), max_steps)

    async def adrive(
        self, step: driving.AsyncStepFunction, messages: Iterable[Message], max_steps: int | None = None
    ) -> None:
        await driving.adrive(self, step, list(messages), max_steps)

    def fail_branch(self, error: Exception) -> list[Message]:
        """The agent raised in mid-fork: that branch loses. Outside a fork, the error is raised again."""
        with self._lock:
            self._wake()
            if not (fork := self._steering.fork) or fork.is_committed(self._scene):
                raise error
            self._recorder.once("branch", "warning", "guardrail.branch_failed", error=repr(error))
            Branching(self._steering, fork).break_off("raised")
            self._settle()
            return self.messages

    def request(self, **arguments: Any) -> dict[str, Any]:
        """Arguments for Anthropic's `create`, with what it needs once old messages have been edited."""
        self._owes_drop_block = False
        return thinking.with_drop_block(arguments) if self._scene.drop_block else arguments

    @property
    def elapsed(self) -> float:
        return time.time() - self._scene.bill.started

    def add_elapsed(self, seconds: float) -> None:
        self._scene.bill.started -= seconds

    def label(self, success: bool) -> None:
        """Record the external verdict in the journal. A later one replaces it."""
        if success not in (True, False):
            raise InputError(f"success is True or False, not {success!r}")
        with self._lock:
            if self._recorder.journal:
                self._recorder.journal.add({"type": "label", "success": bool(success)})
                self._recorder.flush()

    def state(self) -> dict[str, Any]:
        """JSON from which `Guard.resume` goes on, in this process or another."""
        with self._lock:
            self._handed_over = True
            self._recorder.flush()
            return state.dump(self)

    def suspend(self) -> None:
        """Let go of the workspace, and keep its snapshots for `Guard.resume`."""
        with self._lock:
            if not self.done:
                self._release(keep=True)

    def close(self, outcome: str = "closed") -> None:
        """End the run. In mid-fork, the best branch so far is installed: see `messages`."""
        with self._lock:
            if self.done:
                return
            try:
                self._wake()
                if fork := self._steering.fork:
                    Branching(self._steering, fork).break_off("cut", last=True)
            finally:
                self._finish(outcome)

    def __repr__(self) -> str:
        return f"<Run {self.run_id}: {self.outcome or 'live'}, step {self.steps}, risk {self.risk:.0%}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind and not issubclass(kind, Exception):  # Ctrl-C should not wait for a check
            self._scene.files.interrupt()
        if self._handed_over and not kind:
            self.suspend()
        else:
            self.close(f"raised {kind.__name__}" if kind else "closed")

    @property
    def drop_block(self) -> bool:
        self._owes_drop_block = False
        return self._scene.drop_block

    def _steer(self, reading: Reading, given: list[Message], faulted: bool) -> None:
        scene, steering, unbound = self._scene, self._steering, self._scene.drop_block
        if self._owes_drop_block:
            self._recorder.once("binding", "warning", "guardrail.thinking_unbound", fix=thinking.ADVICE)
        if steering.fork:
            scene.trail.adopt(given)
            Branching(steering, steering.fork).after_step(reading)
        else:
            steering.decide(reading, given, faulted, self.cannot)
            self._owes_drop_block |= scene.drop_block and not unbound

    def _settle(self) -> None:
        """After an intervention the reading is that of the surviving steps, and the run may be over."""
        if self.done:
            return
        if self._scene.trail.rewound:
            with self._recorder.shield("monitor"):
                self.reading = self._scene.trail.read()
        if self.stopped_by or (self.answered and self.guard.policy.turns == "one"):
            self._steering.fork = None
            self._finish("finished")
        elif self._recorder.journal:
            with suppress(OSError):  # the messages must be returned now; the next step reports it
                self._recorder.journal.flush()

    def _finish(self, outcome: str) -> None:
        self.done = True
        self.outcome = f"stopped by rule {self.stopped_by}" if self.stopped_by else outcome
        try:
            self._recorder.end(self._scene, self.outcome, self.stopped_by)
        finally:
            self._release(keep=False)

    def _release(self, keep: bool) -> None:
        with self._recorder.shield("workspace"):
            self._scene.files.release(keep)

    def _wake(self) -> None:
        if self._scene.files.suspended and not self.done:
            self._scene.files.attach(self.run_id, snapshots=True, own=())

    def _tell(self, event: Reading | Intervention) -> object:
        if isinstance(event, Reading):
            self.reading = event
        return self.guard.callback(self, event) if self.guard.callback else None
