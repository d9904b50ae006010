"""Make docs/view.png from the project's own runs.

    python benchmarks/view_picture.py [--keep FOLDER]

The models are scripted, and so are their token counts, so the picture shows the page and proves nothing
about agents. The guard, the commands, the files, the checks and the journals are real.
"""

import argparse
import contextlib
import os
import random
import shlex
import shutil
import sys
import tempfile
import threading
from pathlib import Path

from playwright.sync_api import sync_playwright
from report_picture import FILES, FIX, HIDDEN_TEST, TEST, script, shell
from starlette.routing import Router

from guardrail import Guard
from guardrail.server.access import Listener
from guardrail.testing import Reply, ScriptedModel, call
from guardrail.viewer.index import RunIndex
from guardrail.viewer.page import RunsPage

PICTURE = Path(__file__).resolve().parents[1] / "docs" / "view.png"
REQUESTS = [
    "A 10% discount gives the wrong total. Fix it.",
    "test_total fails. Find out why.",
    "The cart charges too little with a discount.",
    "Make the cart's tests pass.",
]
PRICES = {"scripted-small": {"input": 1, "output": 5}, "scripted-large": {"input": 5, "output": 25}}
CODING = {
    "name": "coding",
    "check": f"{shlex.quote(sys.executable)} -B -m unittest -q",
    "prices": PRICES,
    "holdout": 0.3,
    "rules": [
        {"name": "stuck", "when": {"loop": True}, "do": {"rollback": {"to": 4}}, "times": 1},
        {
            "name": "not-done",
            "when": {"final": True, "check_passes": False},
            "cooldown": 0,
            "times": 1,
            "do": {"retry": {"model": "scripted-large"}},
        },
    ],
}
SUPPORT = {
    "name": "support",
    "prices": PRICES,
    "rules": [
        {"name": "paid-twice", "before": {"tool": "refund", "repeated": True}, "do": "deny"},
        {"name": "cancellation", "before": {"tool": "cancel_order"}, "do": {"ask": {"timeout": 300}}},
    ],
}


def usage(messages):
    return {"input_tokens": 2000 + len(str(messages)), "output_tokens": 150}


def coding_run(folder, number, steps=100):
    """With few `steps`, the run is left open."""
    work, rng = folder / f"work-{number}", random.Random(number)
    work.mkdir()
    for name, content in FILES.items():
        (work / name).write_text(content)
    first = [Reply(said, [call("bash", command=did)]) for said, did in script(rng, careful=number % 3 == 0)]
    if number % 4 == 2:  # it answers before it has changed anything
        first = first[:3]
    second = [call("bash", command=did) for did in ("cat prices.py", FIX, TEST)]
    model = ScriptedModel([*first, "The total is fixed.", *second, "The discount is a percentage now."])

    def execute(_, arguments):
        code, output = shell(arguments["command"], work)
        return f"<returncode>{code}</returncode>\n{output}"

    messages = [{"role": "user", "content": REQUESTS[number % len(REQUESTS)]}]
    options = {"run_id": f"cart-{number:02}", "model": "scripted-small", "tags": {"team": "shop"}}
    run = Guard(CODING).watch(work, journal=folder / "journals", **options)
    while not run.done and run.steps < steps:
        messages = run.step(messages + model.step(messages, execute), usage=usage(messages))
    if run.done and number > 2:
        run.label(success=shell(f"python -B -c '{HIDDEN_TEST}'", work)[0] == 0)
    return run


def support_run(folder, number, request, calls):
    model, messages = ScriptedModel([*calls, "That is done."]), [{"role": "user", "content": request}]
    options = {"run_id": f"ticket-{number}", "model": "scripted-small", "tags": {"team": "support"}}
    with Guard(SUPPORT).watch(journal=folder / "journals", **options) as run:
        while not run.done:
            reply = model.reply(messages)
            denied = run.review(messages + reply)
            ids = [made["id"] for made in reply[0].get("tool_calls", [])]
            results = [{"role": "tool", "tool_call_id": i, "content": denied.get(i, "ok")} for i in ids]
            messages = run.step(messages + reply + results, usage=usage(messages))


def fleet(folder):
    """Returns the runs that are still open. One more waits for approval in a thread."""
    for number in range(1, 8):
        coding_run(folder, number)
    refund = call("refund", order=1187, amount=49.9)
    support_run(folder, 4410, "My parcel never came. Refund it.", [call("find_order"), refund, refund])
    cancel = [call("find_order"), call("cancel_order", order=2291, reason="ordered twice")]
    waiting = (folder, 4417, "I ordered twice by mistake.", cancel)
    threading.Thread(target=support_run, args=waiting, daemon=True).start()
    return [coding_run(folder, 13, steps=11), coding_run(folder, 15, steps=4)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--keep", type=lambda name: Path(name).resolve(), help="copy the journals to this new folder"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, contextlib.chdir(name), sync_playwright() as driver:
        os.environ["GUARDRAIL_HOME"] = f"{name}/state"
        still_open = fleet(Path(name))
        with Listener(Router(RunsPage(RunIndex(["journals"])).routes), "127.0.0.1", 0) as server:
            browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": 1240, "height": 1010})
            page.goto(server.url)
            page.wait_for_selector(".question button:enabled")
            page.screenshot(path=PICTURE)
            browser.close()
        if options.keep:
            shutil.copytree("journals", options.keep)
        for run in still_open:
            run.close()
    print(f"Wrote {PICTURE}")


if __name__ == "__main__":
    main()
