"""The product as a newcomer gets it."""

import json
import re
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest

import guardrail
from guardrail.cli.main import COMMANDS, main

ROOT = Path(__file__).parents[2]
SHIPPED = ("guardrail", "policies", "classifiers", "integrations")
EXTRAS = ("openai", "anthropic", "langchain", "langgraph", "agents", "minisweagent", "dask", "pytest")


def test_the_version_is_that_of_the_installed_package(cli):
    assert cli("--version").stdout.split() == ["guardrail", guardrail.__version__]
    assert guardrail.__version__ == version("guardrail-monitor")


def test_help_is_quick_to_import_and_shows_no_type_after_a_flag():
    program = """import contextlib, sys
from guardrail.cli.main import COMMANDS, main
def show_help(*words):
    with contextlib.suppress(SystemExit):
        main([*words, "--help"])
show_help()
assert "numpy" not in sys.modules
for words in (*COMMANDS, "export dpo", "policy list"):
    show_help(*words.split())
assert not {"sklearn", "scipy.stats"} & set(sys.modules)"""
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert ran.returncode == 0, ran.stderr
    assert all(f"Usage: guardrail {name} " in ran.stdout for name in COMMANDS)
    assert "<bool" not in ran.stdout


def test_help_describes_about_ten_commands_with_the_everyday_ones_first_and_names_the_rest(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    shown = capsys.readouterr().out
    described = re.findall(r"(?m)^  (\w+)  ", shown)
    assert described[0] == "launch"
    assert 9 <= len(described) <= 11
    assert set(re.findall(r"\w+", shown.rpartition("--help")[2])) == set(COMMANDS) - set(described)


def test_the_wheel_holds_every_file_and_its_demo_needs_no_extra(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in SHIPPED:
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    wanted = {path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file()}
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(build, capture_output=True, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
        held = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert held == {name if name.startswith("guardrail/") else f"guardrail/{name}" for name in wanted}
    program = f"""import sys
sys.modules.update(dict.fromkeys({EXTRAS}))
import guardrail.cli.main, guardrail.policies
assert guardrail.policies.__file__.startswith({str(site)!r})
guardrail.cli.main.build()
guardrail.cli.main.main(["demo", "--json"])"""
    ran = subprocess.run(
        [sys.executable, "-c", program], cwd=site, capture_output=True, text=True, check=False
    )
    assert ran.returncode == 0, ran.stderr
    assert json.loads(ran.stdout)["guarded"]["success"]


def test_decisions_stay_off_the_agents_standard_output():
    program = """import guardrail, structlog
guard = guardrail.Guard({"rules": [{"when": {"step": 1}, "do": "stop"}]})
guard.watch().step([{"role": role, "content": "Hi."} for role in ("user", "assistant")])
assert not structlog.is_configured()"""
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert (ran.stdout, ran.stderr.count("guardrail.decision")) == ("", 1)


def test_a_live_run_imports_nothing_heavy():
    program = """import sys, guardrail
guardrail.Guard("default").watch().step([{"role": role, "content": "Hi."} for role in ("user", "assistant")])
print(*sys.modules)"""
    loaded = set(
        subprocess.run(
            [sys.executable, "-c", program], capture_output=True, text=True, check=True
        ).stdout.split()
    )
    own = {f"guardrail.{part}" for part in ("learning", "experiments", "analysis", "cli", "integrations")}
    assert "guardrail.run" in loaded
    assert not loaded & {*EXTRAS, *own, "numpy", "scipy", "sklearn", "typer"}
