"""The commands that list, label and prune recorded runs."""

import json
import os
import re
import shlex
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from guardrail import workspace
from guardrail.cli.common import ClassifierName, Json, Labels, SkipBroken, print_json, progress, say
from guardrail.cli.reports import PolicyToRead, show
from guardrail.errors import InputError, unknown
from guardrail.guard import Guard
from guardrail.report import UNKNOWN, Part, Report, Sentence, Table
from guardrail.sessions import stores
from guardrail.trajectory.journal import find_journals
from guardrail.trajectory.readers.fields import warn
from guardrail.trajectory.readers.labels import Labeller
from guardrail.util.files import project_of
from guardrail.util.text import count, dollars, quote, shorten
from guardrail.viewer.actions import label_journal
from guardrail.viewer.index import RunIndex, forget_removed_logs
from guardrail.viewer.project import session_folders
from guardrail.viewer.summary import (
    PROBLEMS,
    SECONDS,
    STATES,
    RunFilter,
    RunOverview,
    findings,
    remedy,
    totals,
)

MANY_BYTES = 50_000_000
MOST_NAMED = 3  # runs that are named under a finding
LABELS = {"pass": True, "fail": False}
LIVE_FOR = 86400  # an unfinished journal written this recently may belong to a live run
_BYTES = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}
ProjectRuns = Annotated[
    list[Path] | None,
    typer.Argument(
        metavar="[RUNS]...",
        help="Files or folders of runs. By default, this project's journals and agent sessions.",
    ),
]


def list_runs(
    runs: ProjectRuns = None,
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="Started since then: 2h, 7d, yesterday or 2026-01-31.")
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="Started before then.")] = None,
    tag: Annotated[
        list[str] | None, typer.Option(metavar="NAME[=VALUE]", help="With this tag. May be repeated.")
    ] = None,
    rule: Annotated[str | None, typer.Option(metavar="NAME", help="In which this rule acted.")] = None,
    held: Annotated[
        bool, typer.Option("--held", help="With --rule: also where it was held back, as a shadow rule is.")
    ] = False,
    state: Annotated[str | None, typer.Option(help=f"One of {', '.join(STATES)}.")] = None,
    problem: Annotated[str | None, typer.Option(help=f"One of {', '.join(PROBLEMS)}.")] = None,
    model: Annotated[str | None, typer.Option(help="In which this model took a step.")] = None,
    limit: Annotated[int, typer.Option(min=1, help="Rows to show. Totals and --json cover all.")] = 100,
    labels: Labels = None,
    policy: PolicyToRead = "observe",
    classifier: ClassifierName = None,
    skip_broken: SkipBroken = False,
    as_json: Json = False,
) -> None:
    """Say which runs need a look and where the money went, and list them with what fired."""
    wanted = RunFilter(since, until, tag or (), rule, held, state, problem=problem, model=model)
    wanted.apply([])  # a mistyped filter should not wait for the runs to be read
    labeller = Labeller(labels) if labels else None
    index, found = read_index(runs, skip_broken, Guard(policy, classifier=classifier))
    if labeller:
        for run in found:
            run.success = labeller.verdict(run.run_id, run.task_id, run.trial, run.success)
        labeller.report()
    chosen = wanted.apply(found)
    sums = totals(chosen)
    paused = list(map(str, index.paused_in))

    def data() -> dict[str, Any]:
        advice = {"findings": findings(chosen), "remedy": remedy(chosen)}
        return {"runs": [run.to_json() for run in chosen], "totals": sums, "paused": paused, **advice}

    parts: list[Part] = []
    for run in chosen:
        for call in map(describe_question, run.questions):
            text = f"{run.run_id} waits for `guardrail steer approve` or `deny`: {call}"
            parts.append(Sentence(text, "finding"))
    for folder in paused:
        text = f"Interventions are paused in {folder}. `guardrail steer resume` allows them again."
        parts.append(Sentence(text, "finding"))
    if chosen:
        command = ["guardrail", "runs", *map(str, runs or ())]
        if skip_broken:
            command.append("--skip-broken")
        if policy != "observe":
            command += ["--policy", policy]
        parts += [*_findings(chosen, sums, command, wanted), *_tables(chosen, limit, sums), *_totals(sums)]
    elif found:
        parts.append(Sentence(f"No run matches, out of {len(found):,}."))
    elif index.project:
        searched = ", ".join(map(str, session_folders()))
        text = f"There are no runs of {index.project}: no journal, and no session in {searched}."
        advice = "Name a folder of logs, or make a journal: `guardrail launch --journal runs -- claude`."
        parts += [Sentence(text), Sentence(advice)]
    else:
        parts.append(Sentence("There are no runs here."))
    show(Report("Runs", parts, data), as_json)


def read_index(
    places: Sequence[Path] | None, skip_broken: bool, guard: Guard | None = None
) -> tuple[RunIndex, list[RunOverview]]:
    """The index of `places`, or with none of this project, and its runs.

    A broken file in a place that the user named is an error, unless `skip_broken` makes it a warning.
    """
    for place in places or ():
        if not place.exists():
            raise InputError("no such file or folder", place)
    if places:
        index = RunIndex(places, guard)
    else:
        index = RunIndex((), guard, Path(project_of(".")))
    found = index.refresh(_with_progress)
    for fault in index.faults:
        if places and not skip_broken:
            raise InputError(f"{fault} (--skip-broken passes over it)")
        warn(f"passed over: {fault}")
    return index, found


def _with_progress(files: Sequence[str]) -> Iterator[str]:
    size = sum(os.path.getsize(file) for file in files if os.path.isfile(file))
    if size > MANY_BYTES:
        say(f"Reading {size / 1e6:,.0f} MB of logs. Next time, only what has changed is read.", stderr=True)
    return progress(files, "Reading runs")


def describe_question(question: dict[str, Any]) -> str:
    """The call that `question` is about, in one line."""
    arguments = json.dumps(question["arguments"], ensure_ascii=False)
    return f"{shorten(question['tool'])} {arguments} (rule {question['rule']})"


def _findings(
    runs: Sequence[RunOverview], sums: dict[str, Any], command: list[str], wanted: RunFilter
) -> Iterator[Sentence]:
    """What a person would act on. Each count comes with `command`, narrowed to list the runs behind it."""

    def listing(**narrower: str) -> str:
        words = [*command, *(f"--tag={tag}" for tag in wanted.tags)]
        if wanted.held:
            words.append("--held")
        for name in ("since", "until", "rule", "state", "model", "problem"):
            if value := narrower.get(name) or getattr(wanted, name):
                words += [f"--{name}", value]
        return shlex.join(words)

    if not any(run.problems for run in runs):
        yield Sentence('No run said "done" on failing or unrun tests, looped, or weakened a test.', "finding")
    for finding in findings(runs):
        yield Sentence(finding["sentence"], "finding")
        affected = [run for run in runs if finding["problem"] in run.problems]
        yield from (Sentence(f"  {_name(run)}") for run in affected[:MOST_NAMED])
        yield Sentence(f"  See them: {listing(problem=finding['problem'])}", "method")
    if sums["cost"] and len(runs) > 1:
        priced = count(len(runs) - sums["unpriced"], "run")
        if sums["unpriced"]:
            priced += " with a known price"
        yield Sentence(f"{priced} cost {_cost(sums)}. The most went to:", "finding")
        for run in sorted(runs, key=lambda run: -(run.cost or 0))[:MOST_NAMED]:
            if run.cost:
                yield Sentence(f"  {_cost(vars(run))} {_name(run)}")
        for row in sums["models"][:MOST_NAMED]:
            if row["cost"] and row["model"] and len(sums["models"]) > 1:
                spent = f"{_cost(row)} for {row['model']}, in {count(row['runs'], 'run')}"
                yield Sentence(f"  {spent}: {listing(model=row['model'])}")
    if advice := remedy(runs):
        yield Sentence(advice["sentence"], "finding")


def _name(run: RunOverview) -> str:
    if not run.prompt:
        return run.run_id
    return f"{quote(run.prompt, 70)} ({_short_id(run)})"


def _short_id(run: RunOverview) -> str:
    """A session's UUID tells a person nothing. A journal's id is kept whole, for `steer` and `label`."""
    if run.is_journal:
        return run.run_id
    return re.sub(r"^([0-9a-f]{8})(?:-[0-9a-f]{4}){3}-[0-9a-f]{8}([0-9a-f]{4})", r"\1…\2", run.run_id)


def _row(run: RunOverview) -> dict[str, str | None]:
    state: str | None = None
    risk = None
    if run.is_journal:
        state = run.state
        if note := run.attempt or (run.held_out and "held out"):
            state += f" ({note})"
    if run.risk is not None:
        risk = f"{run.risk:.0%}"
        if run.alarm:
            risk += "!"
    age = max(time.time() - run.started, 0)
    unit = next((unit for unit in "dhm" if age >= SECONDS[unit]), "s")
    fired = Counter(f"{each.rule}: {each.action}" for each in run.fired)
    return {
        "request": shorten(run.prompt, 50) or run.task_id or _short_id(run),
        "run": _short_id(run),
        "age": f"{age // SECONDS[unit]:.0f}{unit}",
        "state": state,
        "model": run.model,
        "steps": str(run.steps),
        "risk": risk,
        "problems": ", ".join(run.problems),
        "fired": ", ".join(f"{name} ×{times}".removesuffix(" ×1") for name, times in fired.items()),
        "verdict": run.verdict,
        "cost": _cost(vars(run)),
    }


def _tables(runs: Sequence[RunOverview], limit: int, sums: dict[str, Any]) -> Iterator[Table]:
    title = "Runs"
    if len(runs) > limit:
        title = f"The first {limit:,} of {len(runs):,} runs (see --limit)"
    rows = [_row(run) for run in runs[:limit]]
    cells = [[text or UNKNOWN for text in row.values()] for row in rows]
    yield Table(title, list(rows[0]), cells).without_unknown()
    verdicts = [(run.run_id, run.evidence["description"]) for run in runs[:limit] if run.evidence]
    yield Table("Verdicts", ("run", "evidence"), verdicts)
    columns = ("rule", "action", "fired", "in runs", "held back", "marked wrong")
    yield Table("Rules", columns, [list(rule.values()) for rule in sums["rules"]])


def _totals(sums: dict[str, Any]) -> Iterator[Sentence]:
    states = ", ".join(f"{number:,} {state}" for state, number in sums["states"].items())
    labels = f"Labelled: {sums['passed']:,} pass, {sums['failed']:,} fail."
    yield Sentence(f"{count(sums['runs'], 'run')}: {states}. {labels}")
    tokens = _marked(count(sums["tokens"], "token"), sums["estimated"])
    spent = f"{count(sums['steps'], 'step')}, {count(sums['interventions'], 'intervention')}, {tokens}"
    yield Sentence(f"{spent}, {_cost(sums) or 'cost unknown'}.")
    if sums["cost"] is not None and sums["unpriced"]:
        yield Sentence(f"The cost leaves out {count(sums['unpriced'], 'run')} whose price is unknown.")
    if sums["estimated"]:
        yield Sentence(f"~ is estimated from the text, in {count(sums['estimated'], 'run')} without usage.")


def _cost(spent: Mapping[str, Any]) -> str | None:
    """Of a run, a model or the totals."""
    if spent["cost"] is None:
        return None
    return _marked(dollars(spent["cost"]), spent["estimated"])


def _marked(amount: str, estimated: int) -> str:
    return f"~{amount}" if estimated else amount


def label(
    journals: Annotated[Path, typer.Argument(help="A folder of journals, or one journal.")],
    words: Annotated[
        list[str] | None, typer.Argument(metavar="RUN_ID... pass|fail", help="The runs, then their label.")
    ] = None,
    labels: Labels = None,
    json: Json = False,
) -> None:
    """Record whether runs really passed. A later label replaces an earlier one."""
    journals.stat()
    if bool(words) == bool(labels):
        raise InputError("give run ids and then pass or fail, or else --labels")
    headers = dict(find_journals(journals))
    # Every run is found before any is labelled, so that a mistyped id changes nothing.
    given = {}
    if labels:
        labeller = Labeller(labels)
        for file, header in headers.items():
            if (success := labeller.verdict(header["run_id"], header.get("task_id"))) is not None:
                given[file] = success
        if not given:
            raise InputError("none of its ids is the run id or the task id of one of these journals", labels)
        labeller.report()
    elif words:
        *run_ids, word = words
        if not run_ids or word.lower() not in LABELS:
            raise InputError(f"give run ids and then pass or fail, not {shorten(' '.join(words))!r}")
        files: dict[str, list[Path]] = defaultdict(list)
        for file, header in headers.items():
            files[header["run_id"]].append(file)
        for run_id in run_ids:
            if run_id not in files:
                raise InputError(unknown("run", run_id, list(files)[-2000:])[:400], journals)
            if len(same := files[run_id]) > 1:
                cause = f"{len(same)} runs have the id {run_id!r}; name one's file, such as {same[-1]}"
                raise InputError(cause, journals)
            given[same[0]] = LABELS[word.lower()]

    for file, success in given.items():
        label_journal(file, success)
        run_id = headers[file]["run_id"]
        if json:
            print_json({"run_id": run_id, "success": success, "file": str(file)})
        elif success:
            say(f"{run_id}: pass")
        else:
            say(f"{run_id}: fail")


def prune(
    journals: Annotated[list[Path] | None, typer.Argument(help="Folders of journals to prune too.")] = None,
    older_than: Annotated[str | None, typer.Option(metavar="AGE", help="Such as 30d or 12h.")] = None,
    max_size: Annotated[str | None, typer.Option(metavar="SIZE", help="Such as 2GB; the oldest go.")] = None,
    run: Annotated[str | None, typer.Option(metavar="ID", help="Remove what this run left.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would go.")] = False,
    json: Json = False,
) -> None:
    """Remove old journals, snapshots, saves and conversations. With no option, only what has expired."""
    age = _amount(older_than, SECONDS, "--older-than")
    size = _amount(max_size, _BYTES, "--max-size")
    files = list(_unwanted(journals or (), age, size, run))
    removed = [(str(file), file.stat().st_size) for file in files]
    removed += workspace.prune(age, size, run, dry_run=dry_run)
    removed += stores.prune(age, run, dry_run, os.environ.get("GUARDRAIL_STORE"))
    if not dry_run:
        for file in files:
            file.unlink()
        forget_removed_logs()
    if json:
        return print_json({"dry_run": dry_run, "removed": [{"name": n, "bytes": b} for n, b in removed]})
    for name, _ in removed:
        say(name)
    freed = sum(size for _, size in removed) / 1e6
    verb = "Would remove" if dry_run else "Removed"
    return say(f"{verb} {count(len(removed), 'item')}, {freed:,.1f} MB.")


def _unwanted(
    folders: Sequence[Path], age: int | None, size: int | None, run_id: str | None
) -> Iterator[Path]:
    for folder in folders:
        folder.stat()
    found = {file.resolve(): header for folder in folders for file, header in find_journals(folder)}
    kept = 0
    now = time.time()
    for file in sorted(found, key=lambda file: -file.stat().st_mtime):
        idle = now - file.stat().st_mtime
        kept += file.stat().st_size
        past_limit = (age is not None and idle > age) or (size is not None and kept > size)
        if run_id is not None:
            if found[file]["run_id"] == run_id and (past_limit or (age is None and size is None)):
                yield file
        elif past_limit and (file.suffix == ".gz" or idle > LIVE_FOR):
            yield file


def _amount(text: str | None, units: dict[str, int], option: str) -> int | None:
    if text is None:
        return None
    parts = re.fullmatch(r"(\d+(?:\.\d+)?) ?([a-z]*)", text.strip().lower())
    if not parts or (parts[2] not in units and float(parts[1])):
        raise InputError(f"{option} takes a number and one of {', '.join(units)}, not {text!r}")
    return int(float(parts[1]) * units.get(parts[2], 0))
