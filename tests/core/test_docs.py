"""The manual is true: its examples run, its policies load and its links lead somewhere."""

import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import needs
import pytest
import yaml
from experiments import trial_kit

from guardrail import Guard, Policy
from guardrail.rules import policy, rule
from guardrail.testing import Provider, call

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("classifiers/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_the_python_examples_run(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(blocks(page, "python")))
    (folder := tmp_path / "work").mkdir()
    ran = subprocess.run(
        [sys.executable, tmp_path / "page.py"], cwd=folder, capture_output=True, text=True, check=False
    )
    assert ran.returncode == 0, ran.stderr
    assert "guardrail.fault" not in ran.stderr


def test_the_guide_to_the_best_policy_runs_as_written(tmp_path, tmp_path_factory):
    """The test brings what a reader would: results, tasks, and live runs. Both models are scripted."""
    needs.sandbox()
    page = ROOT / "docs/best-policy.md"
    *until_switched_on, compare = blocks(page, "sh")
    rows = blocks(page, "csv")[0].splitlines()[:1]
    for task in range(24):
        rows += [f"{task},gpt-5-mini,{task % 2},0.03,9,{task % 2}", f"{task},gpt-5,1,0.60,9,1"]
    files = {
        "outcomes.csv": "\n".join(rows),
        "confirm.yaml": blocks(page, "yaml")[0],
        "tasks/value/instruction.md": "Set VALUE to 42.",
        "tasks/value/task.yaml": "test: grep -q 42 app.py\ncheck: grep -q 42 app.py",
        "tasks/value/files/app.py": "",
        "bin/codex": "#!/bin/sh\necho Logged in using an API key",  # tests/launch runs the real one
    }
    trial_kit.write(tmp_path, files)
    (tmp_path / "bin/codex").chmod(0o755)

    def script(messages):  # only the large model gets it right
        value = 42 if provider.asked.model == "gpt-5" else 7
        return "Done." if len(messages) > 2 else call("bash", command=f"echo VALUE = {value} > app.py")

    def shell(commands):
        path = os.pathsep.join([str(tmp_path / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]])
        own = {"HOME": str(tmp_path_factory.mktemp("home")), "OPENAI_BASE_URL": provider.openai_url}
        options = {"cwd": tmp_path, "env": {**os.environ, **own, "PATH": path}, "text": True}
        ran = subprocess.run(["bash", "-ec", commands], capture_output=True, check=False, **options)
        assert ran.returncode == 0, ran.stderr
        return ran.stdout

    with _ProviderOfModels(script) as provider:
        assert "\ngpt-5-mini, then gpt-5 when the check fails" in shell("".join(until_switched_on))
    tuned = [row for row in trial_kit.rows(tmp_path / "confirm.results").values() if row["arm"] == "tuned"]
    assert [(row["success"], len(row["fired"])) for row in tuned] == [(True, 1)] * 2

    guard, labels = Guard(tmp_path / "tuned.yaml"), ["run_id,success"]
    for number in range(20):
        names = {"journal": tmp_path / "journals", "run_id": f"run-{number}"}
        with guard.watch(tmp_path / "tasks/value/files", **names) as run:
            run.step([{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hello."}])
        labels.append(f"{run.run_id},{number % 2}")
    (tmp_path / "labels.csv").write_text("\n".join(labels))
    assert "points of success against held out" in shell(compare)


class _ProviderOfModels(Provider):
    """Tells its script which model the request in this thread names."""

    asked = threading.local()

    def _answer(self, request):
        self.asked.model = request.json["model"]
        return super()._answer(request)


def test_the_policies_load():
    written = [yaml.safe_load(block) for page in PAGES for block in blocks(page, "yaml")]
    policies = [
        Policy.load({**each, "classifier": "default"})
        for each in written
        if isinstance(each, dict) and "rules" in each
    ]
    assert len(policies) > 2


def test_every_policy_key_is_documented():
    page = (ROOT / "docs/policies.md").read_text()
    sections = (
        policy.Policy,
        rule.Rule,
        rule.Nudge,
        rule.Rollback,
        rule.EditContext,
        rule.Fork,
    )
    keys = [field.alias or name for section in sections for name, field in section.model_fields.items()]
    assert [key for key in (*keys, *policy.presets()) if f"`{key}`" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_scripts_behind_the_figures_import():
    folder = ROOT / "benchmarks"
    names = ", ".join(sorted(script.stem for script in folder.glob("*.py")))
    ran = subprocess.run(
        [sys.executable, "-c", f"import {names}"], cwd=folder, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr
