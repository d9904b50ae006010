"""`guardrail ab`."""

import signal
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from guardrail.cli.common import ClassifierName, Json, SkipBroken, print_json, progress, require_output, say
from guardrail.cli.reports import Html, Price, VerdictName, show
from guardrail.cli.run import NoSandbox
from guardrail.errors import InputError
from guardrail.experiments.functions import MAX_JOBS
from guardrail.experiments.gate import read_baseline, regressions
from guardrail.experiments.grading import check_task
from guardrail.experiments.journals import compare_journals
from guardrail.experiments.plan import ExperimentPlan, load_plan
from guardrail.experiments.recorded import compare_recorded
from guardrail.experiments.runner import ab
from guardrail.experiments.sites import sandbox_for
from guardrail.experiments.statistics import detectable_effect
from guardrail.util.text import count

_ANSWER = {"compare", "html", "gate", "labels"}
_RUNNING = {"out", "jobs", "scheduler", "no_sandbox"}
_OPTIONS = {  # of each mode; any other is refused
    "recorded": _ANSWER | {"policy", "classifier", "out_of_fold", "price", "verdict", "model", "skip_broken"},
    "journals": _ANSWER | {"price", "skip_broken"},
    "dry_run": _ANSWER | _RUNNING,
    "check_tasks": {"no_sandbox"},
    "experiment": _ANSWER | _RUNNING | {"playback", "regrade", "update_goldens", "export_review"},
}


def _flag(name: str, help: str) -> Any:
    return typer.Option(name, help=help)


def command(
    context: typer.Context,
    paths: Annotated[list[Path], typer.Argument(metavar="EXPERIMENT.yaml | RUNS...")],
    out: Annotated[Path | None, typer.Option(help="Results; by default EXPERIMENT.results.")] = None,
    jobs: Annotated[int, typer.Option(min=1, max=MAX_JOBS, help="Trials at once.")] = 4,
    scheduler: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Of a Dask cluster.")] = None,
    no_sandbox: NoSandbox = False,
    dry_run: Annotated[bool, _flag("--dry-run", "Count the trials, and say what they can detect.")] = False,
    check_tasks: Annotated[bool, _flag("--check-tasks", "Prove that each task can fail and pass.")] = False,
    playback: Annotated[Path | None, typer.Option(help="Take model replies from these results.")] = None,
    regrade: Annotated[bool, _flag("--regrade", "Grade the stored artifacts again.")] = False,
    labels: Annotated[
        list[Path] | None,
        typer.Option(help="A sheet or a SWE-bench report; with --journals, Harbor or tau-bench results too."),
    ] = None,
    update_goldens: Annotated[bool, _flag("--update-goldens", "Accept the control's output.")] = False,
    export_review: Annotated[Path | None, typer.Option(help="Write a CSV for a person to grade.")] = None,
    recorded: Annotated[bool, _flag("--recorded", "Compare policies on recorded trials.")] = False,
    policy: Annotated[list[str] | None, typer.Option(help="With --recorded; give one or more.")] = None,
    classifier: ClassifierName = None,
    out_of_fold: Annotated[bool, typer.Option("--out-of-fold", hidden=True)] = True,  # it always is
    verdict: VerdictName = None,
    model: Annotated[str | None, typer.Option(help="With --recorded: the control's model.")] = None,
    skip_broken: SkipBroken = False,
    journals: Annotated[bool, _flag("--journals", "Compare live runs with their holdout.")] = False,
    price: Price = None,
    compare: Annotated[
        tuple[str, str] | None, typer.Option(metavar="ARM ARM", help="Also compare these two.")
    ] = None,
    gate: Annotated[
        Path | None, typer.Option(metavar="BASELINE", help="Exit 1 on a regression against a saved --json.")
    ] = None,
    html: Html = None,
    as_json: Json = False,
) -> None:
    """Find out whether a policy helps your agent."""
    sources = {name: context.get_parameter_source(name) for name in context.params}
    given = {name for name, source in sources.items() if source and source.name == "COMMANDLINE"}
    mode = next((name for name in _OPTIONS if name in given), "experiment")
    if ignored := sorted(given - _OPTIONS[mode] - {mode, "paths", "as_json"}):
        other = "an experiment's file" if mode == "experiment" else f"--{mode}"
        raise InputError(f"--{ignored[0]} does not go with {other}".replace("_", "-"))
    if len(paths) > 1 and not (recorded or journals):
        raise InputError("give one experiment's file; for runs on disk, add --recorded or --journals")
    labels = labels or []
    if len(labels) > 1 and (recorded or journals):
        raise InputError(f"--{mode} takes one --labels file")
    if dry_run:
        _size(load_plan(paths[0]), as_json)
        return
    if check_tasks:
        _check(load_plan(paths[0]), not no_sandbox, as_json)
        return
    if html:
        html.parent.mkdir(parents=True, exist_ok=True)
    require_output(html, [*paths, *labels, *(policy or ()), classifier, gate])
    baseline = read_baseline(gate) if gate else None  # before any trial is paid for
    label_file = next(iter(labels), None)
    if recorded:
        answer = compare_recorded(
            paths,
            policy or [],
            labels=label_file,
            classifier=classifier,
            price=price,
            progress=lambda groups: progress(groups, "Scoring"),
            verdict=verdict,
            model=model,
            skip_broken=skip_broken,
        )
    elif journals:
        answer = compare_journals(paths, labels=label_file, price=price, skip_broken=skip_broken)
    else:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with redirect_stdout(sys.stderr):  # an agent may print
            answer = ab(
                paths[0],
                out,
                jobs=jobs,
                scheduler=scheduler,
                sandbox=not no_sandbox,
                playback=playback,
                regrade=regrade,
                labels=labels,
                update_goldens=update_goldens,
                export_review=export_review,
                allow_outdated=not gate,  # they would say nothing of today's agent
                progress=progress,
            )
    if compare:
        answer = answer.comparing(*compare)
    worse = regressions(answer, baseline) if baseline else None
    show(answer.report(worse), as_json, html)
    if worse:
        if as_json:
            say("\n".join(f"Gate failed. {regression}" for regression in worse), "bold red", stderr=True)
        raise typer.Exit(1)


def _size(plan: ExperimentPlan, as_json: bool) -> None:
    experiment = plan.experiment
    tasks = len(plan.tasks)
    arms = len(experiment.arms)
    compared = list(experiment.arms)[1:]
    if experiment.primary:
        compared = [experiment.primary]
    paired = all(experiment.leader_of(arm) == experiment.control for arm in compared)
    trials = tasks * experiment.trials * arms
    effect = None
    if compared:
        firing = experiment.firing if paired else None
        effect = detectable_effect(tasks, experiment.trials, comparisons=len(compared), firing=firing)
    if as_json:
        sizes = {"trials": trials, "tasks": tasks, "arms": arms, "trials_per_task": experiment.trials}
        print_json({**sizes, "detectable": effect and asdict(effect)})
        return
    grid = f"{count(tasks, 'task')} x {count(arms, 'arm')} x {experiment.trials:,} each"
    say(f"{count(trials, 'trial')}: {grid}.")
    say(str(effect or "With one arm there is nothing to compare."))


def _check(plan: ExperimentPlan, isolated: bool, as_json: bool) -> None:
    sandbox = sandbox_for(plan.experiment, isolated)
    sandbox.require()
    faults = {t.id: fault for t in progress(plan.tasks, "Tasks") if (fault := check_task(plan, t, sandbox))}
    if as_json:
        print_json({"tasks": len(plan.tasks), "faults": faults})
    else:
        for name, fault in faults.items():
            say(f"{name} {fault}")
        sound = len(plan.tasks) - len(faults)
        say(f"{sound} of {len(plan.tasks)} tasks fail at the start and pass when solved.")
    if faults:
        raise typer.Exit(1)
