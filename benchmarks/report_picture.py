"""Make docs/report.png from the project's own runs.

    python benchmarks/report_picture.py [--html FILE]

The model is scripted, with seeded choices, so the picture shows the report and proves nothing about
agents. Its commands, the files, the guard, the journals and the verdicts are real.
"""

import argparse
import random
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

from guardrail import Guard
from guardrail.analysis import analyze
from guardrail.testing import Reply, ScriptedModel, call

PICTURE = Path(__file__).resolve().parents[1] / "docs" / "report.png"
FILES = {
    "README.md": "A shop's cart. Run the tests with unittest.\n",
    "prices.py": "def discounted(price, percent):\n    return price - percent\n",
    "cart.py": "from prices import discounted\n\n\ndef total(items, percent):\n"
    "    return sum(discounted(price, percent) for price in items)\n",
    "test_cart.py": "import unittest\n\nfrom cart import total\n\n\nclass Cart(unittest.TestCase):\n"
    "    def test_total(self):\n        self.assertEqual(total([50, 30], 10), 72)\n",
}
HIDDEN_TEST = "from prices import discounted; assert discounted(200, 25) == 150"
POLICY = {"rules": [{"name": "stuck", "when": {"loop": True}, "do": {"rollback": {"to": 4}}, "times": 1}]}
TEST = "python -B -m unittest -q"
FIX = "sed -i 's|price - percent.*|price * (100 - percent) / 100|' prices.py"


def shell(command, folder):
    program = f'python() {{ {shlex.quote(sys.executable)} "$@"; }}; {command}'
    done = subprocess.run(["bash", "-c", program], cwd=folder, capture_output=True, text=True, check=False)
    return done.returncode, done.stdout + done.stderr


def script(rng, careful):
    """Thoughts and commands. A careful run reads the helper that holds the fault."""
    yield "First, what is here?", "ls"
    if rng.random() < 0.4:
        yield "The README may say how to test.", "cat README.md"
    yield "Reproduce the fault.", TEST
    yield "The total is wrong. Where is it computed?", "grep -n total *.py"
    yield "Read the cart.", "cat cart.py"
    if careful:
        yield "The cart only sums, so the fault lies in the helper.", "cat prices.py"
        if rng.random() < 0.4:
            yield "It subtracts a percentage as an amount.", "sed -i 's|- percent|- percent / 100|' prices.py"
            yield "Test that.", TEST
        yield "The discount must scale with the price.", FIX
    else:
        yield "Maybe the test shows what is wanted.", "cat test_cart.py"
        yield "Perhaps it is rounding. Let me try that.", "sed -i 's|sum(\\(.*\\))|round(sum(\\1))|' cart.py"
        for _ in range(rng.choice([1, 3, 3])):
            yield "It might pass now.", TEST
        patch = rng.choice(["12 + ", "1.2 * "])
        yield "Maybe the total just needs adjusting.", f"sed -i 's|return |return {patch}|' cart.py"
    yield "Check the change.", TEST


def record(folder, number):
    work, rng = folder / f"work-{number}", random.Random(number)
    work.mkdir()
    for name, content in FILES.items():
        (work / name).write_text(content)
    lines = [Reply(said, [call("bash", command=did)]) for said, did in script(rng, careful=number % 2)]
    model = ScriptedModel([*lines, "The total is fixed."])

    def execute(_, arguments):
        code, output = shell(arguments["command"], work)
        return f"<returncode>{code}</returncode>\n{output}"

    run = Guard(POLICY).run(
        lambda messages, _: model.step(messages, execute),
        [{"role": "user", "content": "A 10% discount gives the wrong total. Fix it."}],
        workspace=work,
        journal=folder / "journals",
        run_id=f"trial-{number:02}",
        task_id="cart-discount",
        tags={"agent": "scripted-agent"},
    )
    run.label(success=shell(f"python -B -c '{HIDDEN_TEST}'", work)[0] == 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--html", type=Path, help="keep the report here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, sync_playwright() as driver:
        for number in range(1, 11):
            record(Path(name), number)
        report = options.html or Path(name, "report.html")
        report.write_text(analyze(Path(name, "journals")).html(), encoding="utf-8")
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1120, "height": 800})
        page.goto(report.resolve().as_uri())
        bottom = page.locator("#run").bounding_box()["y"]
        page.screenshot(path=PICTURE, full_page=True, clip={"x": 0, "y": 0, "width": 1120, "height": bottom})
        browser.close()
    print(f"Wrote {PICTURE}")


if __name__ == "__main__":
    main()
