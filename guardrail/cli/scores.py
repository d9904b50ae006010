"""What `train`, `calibrate` and `evaluate` share: their options, and tables of figures."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

import typer

from guardrail.cli.common import show_table
from guardrail.errors import InputError
from guardrail.learning.calibration import AlarmRate
from guardrail.learning.comparison import Estimate, Estimates
from guardrail.monitor.classifier import load_classifier

Out = Annotated[Path, typer.Option("--out", metavar="FILE", help="Where to write the classifier.")]
PolicyToScore = Annotated[
    str, typer.Option("--policy", help="Take the classifier and the kinds of your tools from this policy.")
]
RANKING = {"auroc_mid": "AUROC mid-run", "auroc_end": "AUROC end", "auroc_task": "Within task"}
PRECISION = {"auprc": "AUPRC", "brier": "Brier"}
ALARMS = {
    "caught_5": "Caught at 5%",
    "saved_5": "Saved at 5%",
    "caught_10": "Caught at 10%",
    "saved_10": "Saved at 10%",
}
HEADLINE = RANKING | {name: ALARMS[name] for name in ("caught_10", "saved_10")}


def check_out(out: Path) -> None:
    """Before the work, and so that a slip never overwrites runs or a policy."""
    if out.is_dir():
        raise InputError("--out names a folder; give a file, such as my-agent.json", out)
    try:
        if out.exists() and out.stat().st_size:
            load_classifier(out)
    except InputError as error:
        raise InputError(f"will not be overwritten ({error.cause})", out) from None


def how_to_use(out: Path) -> str:
    return f"Wrote {out}. To use it, put `classifier: {out}` in a policy, or pass `--classifier {out}`."


def show_figures(title: str, columns: Mapping[str, str], rows: Mapping[str, Estimates]) -> None:
    cells = ([label, *(_cell(name, row[name]) for name in columns)] for label, row in rows.items())
    show_table(title, ["", *columns.values()], cells)


def show_rates(title: str, rates: Sequence[AlarmRate], kind: str = "Passing runs") -> None:
    rows = (
        (r.agent, r.runs, f"{r.before:.1%}", "too few" if r.after is None else f"{r.after:.1%}")
        for r in rates
    )
    show_table(
        f"{title} (calibrated: by the runs of other tasks)",
        ["Agent", kind, "Uncalibrated", "Calibrated"],
        rows,
    )


def _cell(name: str, found: Estimate | None) -> str:
    if not found:
        return "-"
    if name in ALARMS:
        return f"{found.value:.0%} ({found.low * 100:.0f}-{found.high * 100:.0f})"
    interval = f"{found.low:.2f}-{found.high:.2f}".replace("0.", ".")  # so that five fit in 80 columns
    return f"{found.value:.2f} ({interval})"
