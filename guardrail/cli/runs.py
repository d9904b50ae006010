"""The commands that list, label and prune recorded runs."""

import json
import os
import re
import shlex
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from guardrail import workspace
from guardrail.cli.common import (
    ClassifierName,
    Json,
    Labels,
    SkipBroken,
    print_json,
    progress,
    say,
    show_table,
)
from guardrail.cli.reports import PolicyToRead
from guardrail.errors import InputError, unknown
from guardrail.guard import Guard
from guardrail.sessions import stores
from guardrail.trajectory.journal import Record, find_journals
from guardrail.trajectory.readers.fields import warn
from guardrail.trajectory.readers.labels import Labeller
from guardrail.util.home import project_of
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
    if as_json:
        listed = [run.to_json() for run in chosen]
        advice = {"findings": findings(chosen), "remedy": remedy(chosen)}
        print_json({"runs": listed, "totals": sums, "paused": paused, **advice})
        return

    for run in chosen:
        for question in run.questions:
            call = describe_question(question)
            say(f"{run.run_id} waits for `guardrail steer approve` or `deny`: {call}", "bold")
    for folder in paused:
        say(f"Interventions are paused in {folder}. `guardrail steer resume` allows them again.", "bold")
    if chosen:
        words = ["guardrail", "runs", *map(str, runs or ())]
        if held:
            words.append("--held")
        options = {"since": since, "until": until, "rule": rule, "state": state, "policy": policy}
        for name, value in (*options.items(), *(("tag", each) for each in tag or ())):
            if value and (name, value) != ("policy", "observe"):
                words += [f"--{name}", value]
        if skip_broken:
            words.append("--skip-broken")
        _show_findings(chosen, sums, words, wanted)
        _show_runs(chosen[:limit], len(chosen))
        _show_totals(sums)
    elif found:
        say(f"No run matches, out of {len(found):,}.")
    elif index.project:
        searched = ", ".join(map(str, session_folders()))
        say(f"There are no runs of {index.project}: no journal, and no session in {searched}.")
        say("Name a folder of logs, or make a journal: `guardrail launch --journal runs -- claude`.")
    else:
        say("There are no runs here.")


def read_index(
    places: Sequence[Path] | None, skip_broken: bool, guard: Guard | None = None
) -> tuple[RunIndex, list[RunOverview]]:
    """The index of `places`, or with none of this project, and its runs.

    A broken file in a place that the user named is an error, unless `skip_broken` makes it a warning.
    """
    for place in places or ():
        if not place.exists():
            raise InputError("no such file or folder", place)
    index = RunIndex(places or (), guard, project=None if places else Path(project_of(".")))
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


def _show_findings(
    runs: Sequence[RunOverview], sums: dict[str, Any], command: list[str], wanted: RunFilter
) -> None:
    """What a person would act on. Each count comes with `command`, narrowed to list the runs behind it."""
    of_model = ["--model", wanted.model] if wanted.model else []
    of_problem = ["--problem", wanted.problem] if wanted.problem else []
    if not any(run.problems for run in runs):
        say('No run said "done" on failing or unrun tests, looped, or weakened a test.', "bold")
    for finding in findings(runs):
        say(finding["sentence"], "bold")
        affected = [run for run in runs if finding["problem"] in run.problems]
        for run in affected[:MOST_NAMED]:
            say(f"  {_name(run)}")
        say(f"  See them: {shlex.join([*command, *of_model, '--problem', finding['problem']])}", "dim")
    if sums["cost"] and len(runs) > 1:
        priced = count(len(runs) - sums["unpriced"], "run")
        if sums["unpriced"]:
            priced += " with a known price"
        say(f"{priced} cost {_marked(dollars(sums['cost']), sums['estimated'])}. The most went to:", "bold")
        for run in sorted(runs, key=lambda run: -(run.cost or 0))[:MOST_NAMED]:
            if run.cost:
                say(f"  {_marked(dollars(run.cost), run.estimated)} {_name(run)}")
        for row in sums["models"][:MOST_NAMED]:
            if row["cost"] and row["model"] and len(sums["models"]) > 1:
                spent = f"{_marked(dollars(row['cost']), row['estimated'])} for {row['model']}"
                listing = shlex.join([*command, *of_problem, "--model", row["model"]])
                say(f"  {spent}, in {count(row['runs'], 'run')}: {listing}")
    if advice := remedy(runs):
        say(advice["sentence"], "bold")
    say()


def _name(run: RunOverview) -> str:
    return f"{quote(run.prompt, 70)} ({_short_id(run)})" if run.prompt else run.run_id


def _short_id(run: RunOverview) -> str:
    """A session's UUID tells a person nothing. A journal's id is kept whole, for `steer` and `label`."""
    if run.is_journal:
        return run.run_id
    return re.sub(r"^([0-9a-f]{8})(?:-[0-9a-f]{4}){3}-[0-9a-f]{8}([0-9a-f]{4})", r"\1…\2", run.run_id)


def _row(run: RunOverview) -> dict[str, str | None]:
    state = risk = cost = None
    if run.is_journal:
        state = f"{run.state} (held out)" if run.held_out else run.state
    if run.risk is not None:
        risk = f"{run.risk:.0%}"
        if run.alarm:
            risk += "!"
    if run.cost is not None:
        cost = _marked(dollars(run.cost), run.estimated)
    return {
        "request": shorten(run.prompt, 50) or run.task_id or _short_id(run),
        "run": _short_id(run),
        "age": _age(run.started),
        "state": state,
        "model": run.model,
        "steps": str(run.steps),
        "risk": risk,
        "problems": ", ".join(run.problems),
        "fired": _counted(f"{fired.rule}: {fired.action}" for fired in run.fired),
        "verdict": run.verdict,
        "cost": cost,
    }


def _show_runs(runs: Sequence[RunOverview], matching: int) -> None:
    rows = [_row(run) for run in runs]
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    title = "Runs" if matching == len(runs) else f"The first {len(runs):,} of {matching:,} runs (see --limit)"
    show_table(title, columns, ([row[name] or "-" for name in columns] for row in rows))
    verdicts = [(run.run_id, run.evidence["description"]) for run in runs if run.evidence]
    if verdicts:
        show_table("Verdicts", ("run", "evidence"), verdicts)


def _show_totals(sums: dict[str, Any]) -> None:
    if sums["rules"]:
        columns = ("rule", "action", "fired", "in runs", "held back", "marked wrong")
        show_table("Rules", columns, (rule.values() for rule in sums["rules"]))
    states = ", ".join(f"{number:,} {state}" for state, number in sums["states"].items())
    say(
        f"{count(sums['runs'], 'run')}: {states}. Labelled: {sums['passed']:,} pass, {sums['failed']:,} fail."
    )
    tokens = _marked(count(sums["tokens"], "token"), sums["estimated"])
    cost = "cost unknown" if sums["cost"] is None else _marked(dollars(sums["cost"]), sums["estimated"])
    say(f"{count(sums['steps'], 'step')}, {count(sums['interventions'], 'intervention')}, {tokens}, {cost}.")
    if sums["cost"] is not None and sums["unpriced"]:
        say(f"The cost leaves out {count(sums['unpriced'], 'run')} whose price is unknown.")
    if sums["estimated"]:
        say(f"~ is estimated from the text, in {count(sums['estimated'], 'run')} without usage.")


def _age(started: float) -> str:
    seconds = max(time.time() - started, 0)
    unit = next((unit for unit in "dhm" if seconds >= SECONDS[unit]), "s")
    return f"{seconds // SECONDS[unit]:.0f}{unit}"


def _counted(names: Iterable[str]) -> str:
    return ", ".join(name if times == 1 else f"{name} ×{times}" for name, times in Counter(names).items())


def _marked(amount: str, estimated: int) -> str:
    return f"~{amount}" if estimated else amount


LABELS = {"pass": True, "fail": False}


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
    given = _from_file(headers, labels) if labels else _from_words(headers, words or [], journals)
    for file, success in given.items():
        label_journal(file, success)
        if json:
            print_json({"run_id": headers[file]["run_id"], "success": success, "file": str(file)})
        else:
            say(f"{headers[file]['run_id']}: {'pass' if success else 'fail'}")


def _from_words(headers: Mapping[Path, Record], words: Sequence[str], journals: Path) -> dict[Path, bool]:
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
    return {files[run_id][0]: LABELS[word.lower()] for run_id in run_ids}


def _from_file(headers: Mapping[Path, Record], labels: Path) -> dict[Path, bool]:
    labeller = Labeller(labels)
    given = {}
    for file, header in headers.items():
        if (success := labeller.verdict(header["run_id"], header.get("task_id"))) is not None:
            given[file] = success
    if not given:
        raise InputError("none of its ids is the run id or the task id of one of these journals", labels)
    labeller.report()
    return given


_BYTES = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}
LIVE_FOR = 86400  # an unfinished journal written this recently may belong to a live run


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
        kept = kept + file.stat().st_size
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
