"""The routes of the page: the page itself, the JSON that it polls, and what its buttons do."""

import json
import os
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from pydantic import ConfigDict, TypeAdapter, ValidationError, validate_call
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import BaseRoute, Route

from guardrail.errors import InputError
from guardrail.guard import Guard
from guardrail.report import render
from guardrail.report.run import run_json
from guardrail.server.errors import Refused
from guardrail.trajectory.journal import append_to_journal
from guardrail.trajectory.messages import Json
from guardrail.util.text import printable
from guardrail.viewer import actions
from guardrail.viewer.actions import PageLabels
from guardrail.viewer.index import RunIndex
from guardrail.viewer.summary import STATES, RunFilter, RunOverview, findings, remedy, totals

Handler = Callable[..., Json]
MAX_BODY = 100_000
MAX_FAULTS = 100
HEADERS = {
    "cache-control": "no-store",
    "x-content-type-options": "nosniff",
    "content-security-policy": "frame-ancestors 'none'",  # another page could lay a trap over Approve
}
PEEKING = (
    "This answer changes as runs arrive, and at times will look sure by chance."
    " Decide at a number of runs that you chose beforehand."
)
_OBJECT = TypeAdapter(Json)
_query = validate_call
_command = validate_call(config=ConfigDict(strict=True))


class RunsPage:
    """A request names a run by its key in the index or by its id, and never by a path.

    Args:
        index: The runs to show.
        labels: Where labels come from and go to, besides the journals.
    """

    def __init__(self, index: RunIndex, labels: PageLabels | None = None):
        self._index = index
        self._labels = labels or PageLabels()

    @property
    def routes(self) -> list[BaseRoute]:
        """They check no access of their own, so serve them with `page_server`."""
        queries: list[Handler] = [self.runs, self.run, self.holdout]
        commands: list[Handler] = [self.label, self.mark, self.nudge, self.stop, self.answer, self.pause]
        return [
            *(Route(path, lambda _: HTMLResponse(self._html, headers=HEADERS)) for path in ("/", "/view")),
            *(_route(handler, "GET") for handler in queries),
            *(_route(handler, "POST") for handler in commands),
        ]

    @_query
    def runs(self, rows: int = 100, **filters: str) -> Json:
        runs = self._refreshed()
        chosen = _filter(filters).apply(runs)
        return {
            **self._steering(runs),
            "runs": [run.to_json() for run in chosen[:rows]],
            "totals": totals(chosen),
            "findings": [{**found, "run_ids": None} for found in findings(chosen)],
            "remedy": remedy(chosen),
            "all": len(runs),
            # The holdout's answer is asked for again when this changes.
            "labelled": str(hash(frozenset((run.key, run.success, run.outcome) for run in runs))),
            "rules": sorted({decision.rule for run in runs for decision in (*run.fired, *run.held)}),
            "faults": self._index.faults[:MAX_FAULTS],
        }

    @_query
    def run(self, key: str, version: str = "") -> Json:
        """The steps are left out if the page has this `version` of them already."""
        runs = self._refreshed()
        summary = _find(runs, key)
        guard = self._index.guard
        news = {**self._steering(runs), "summary": summary.to_json(), "version": self._index.version(summary)}
        if news["version"] != version:
            news["run"] = run_json(self._index.open(summary), guard.policy, guard.classifier)
        return news

    @_query
    def holdout(self, **filters: str) -> Json:
        """The `comparisons` of `guardrail ab --journals` so far, and `notes`, which say why if none."""
        # NumPy and SciPy would delay the first page by seconds.
        from guardrail.experiments.figures import Firing, Trial
        from guardrail.experiments.journals import LiveTrial, compare_live_trials

        # A choice by rule or by state depends on what the guard did, and would bias the comparison.
        fair = {name: value for name, value in filters.items() if name in ("since", "until", "tag")}
        trials = []
        for number, run in enumerate(_filter(fair).apply(self._refreshed())):
            if run.policy is None:
                continue
            trial = Trial(
                run.policy,
                run.task_id or run.run_id,
                number,
                run.success,
                run.steps,
                run.tokens,
                run.cost,
                outcome=run.outcome or "unfinished",
                fired=tuple(Firing(made.step, made.rule, made.action) for made in (*run.fired, *run.held)),
                estimated=run.estimated,
            )
            trials.append(LiveTrial(run.holdout, run.held_out, trial))
        try:
            answer = compare_live_trials(trials)
        except InputError as error:
            return {"comparisons": [], "notes": [f"Not known yet: {error}."]}
        comparisons = [
            {"verdict": comparison.verdict, "sentence": sentence}
            for comparison, sentence in zip(answer.comparisons, answer.sentences, strict=True)
        ]
        if comparisons:
            answer.notes.append(PEEKING)
        return {"comparisons": comparisons, "notes": answer.notes}

    @_command
    def label(self, key: str, success: bool) -> Json:
        return {"message": self._labels.record(_find(self._index.refresh(), key), success)}

    @_command
    def mark(
        self, key: str, step: int, rule: str, action: str, wrong: bool, call_id: str | None = None
    ) -> Json:
        run = _find(self._index.refresh(), key)
        if not any(decision[:3] == (step, rule, action) for decision in (*run.fired, *run.held)):
            raise InputError("this run has no such intervention")
        record = {"step": step, "rule": rule, "action": action, "call_id": call_id, "wrong": wrong}
        append_to_journal(Path(run.file), {"type": "mark", **record})
        if wrong:
            return {"message": "Marked as wrong."}
        return {"message": "The mark is removed."}

    @_command
    def nudge(self, key: str, text: str) -> Json:
        return {"message": actions.nudge(_find(self._index.refresh(), key), text)}

    @_command
    def stop(self, key: str) -> Json:
        return {"message": actions.stop(_find(self._index.refresh(), key))}

    @_command
    def answer(self, key: str, question: str, approved: bool) -> Json:
        return {"message": f"{actions.answer(_find(self._index.refresh(), key), question, approved)}."}

    @_command
    def pause(self, paused: bool) -> Json:
        self._index.refresh()
        return {"message": actions.pause(self._index, paused)}

    @cached_property
    def _html(self) -> str:
        places = [str(place).removeprefix(os.path.join(Path.cwd(), "")) for place in self._index.places]
        return render("guardrail.viewer", "view.html", places=places or [self._index.project], states=STATES)

    def _refreshed(self) -> list[RunOverview]:
        return self._labels.applied(self._index.refresh())

    def _steering(self, runs: Sequence[RunOverview]) -> Json:
        return {
            "paused": bool(self._index.paused_in),
            "steerable": any(run.is_journal for run in runs),
            "waiting": [
                {"key": run.key, "run_id": run.run_id, "prompt": run.prompt, "question": question}
                for run in runs
                for question in sorted(run.questions, key=lambda question: question["deadline"])
            ],
        }


def page_routes(journal: Path | None, guard: Guard) -> list[BaseRoute]:
    """The page for a server whose `guard` writes in the folder `journal`. With None, it says why not."""
    if journal is None:
        refusal = PlainTextResponse("This page needs journals: start with --journal FOLDER.", 404)
        return [Route("/view", refusal)]
    return RunsPage(RunIndex([journal], guard)).routes


def _filter(query: dict[str, str]) -> RunFilter:
    names = ("since", "until", "rule", "state", "text", "problem", "model")
    texts = {name: query.get(name) for name in names}
    tags = [query["tag"]] if query.get("tag") else []
    return RunFilter(tags=tags, held=bool(query.get("held")), **texts)


def _find(runs: Sequence[RunOverview], key: str) -> RunOverview:
    """One journal names another by its id, which also serves if no other run has it."""
    found = [run for run in runs if key in (run.key, run.run_id)]
    if len(found) == 1:
        return found[0]
    if found:
        raise Refused(404, "Several runs have this id. Choose one from the list.")
    raise Refused(404, "There is no such run. Its file may have been moved or pruned.")


def _route(handler: Handler, method: str) -> Route:
    def respond(arguments: Json) -> Response:
        # NaN, which a call's arguments may hold, is not JSON to a browser.
        answer = json.loads(json.dumps(handler(**arguments)), parse_constant=str)
        return Response(json.dumps(answer), media_type="application/json", headers=HEADERS)

    async def endpoint(request: Request) -> Response:
        try:
            if method == "GET":
                return await run_in_threadpool(respond, dict(request.query_params))
            # Only JSON is taken, which a form on another site cannot send.
            if request.headers.get("content-type", "").partition(";")[0].strip() != "application/json":
                raise Refused(415, "the body must be JSON")
            content = b""
            async for chunk in request.stream():
                content += chunk
                if len(content) > MAX_BODY:
                    raise Refused(413, f"the body is over {MAX_BODY:,} bytes")
            return await run_in_threadpool(respond, _OBJECT.validate_json(content))
        except Refused as refusal:
            return refusal.response
        except ValidationError as error:
            first = error.errors()[0]
            return Refused(400, printable(": ".join(map(str, (*first["loc"], first["msg"]))))).response
        except (InputError, OSError) as error:
            return Refused(400, printable(str(error))).response

    return Route(f"/view/{handler.__name__}", endpoint, methods=[method])
