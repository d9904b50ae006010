import runpy
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
HOSTS = (
    "openai",
    "anthropic",
    "langchain",
    "langchain_core",
    "langgraph",
    "agents",
    "minisweagent",
    "pydantic_ai",
)


@pytest.mark.parametrize("example", sorted(EXAMPLES.glob("with_*.py")), ids=lambda path: path.stem)
def test_an_example_gets_its_agent_out_of_a_loop(example, monkeypatch, capsys, tmp_path):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path(str(example))
    assert ": nudge (" in capsys.readouterr().out
    assert "run" not in names or names["run"].outcome == "finished"


def test_no_host_is_imported_early_and_a_missing_one_names_its_install_command():
    program = f"""
import importlib, sys
import guardrail, guardrail.integrations.clients, guardrail.integrations.claude_code
assert not sys.modules.keys() & set({HOSTS})
sys.modules.update(dict.fromkeys({HOSTS}))
for name in ("langchain", "langgraph", "openai_agents", "mini_swe_agent", "pydantic_ai"):
    try:
        importlib.import_module("guardrail.integrations." + name)
    except ImportError as error:
        print(error)
"""
    said = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    extras = "langgraph", "langgraph", "agents", "mini-swe-agent", "pydantic-ai"
    assert all(
        f"pip install '.[{extra}]'" in line for extra, line in zip(extras, said.splitlines(), strict=True)
    )
