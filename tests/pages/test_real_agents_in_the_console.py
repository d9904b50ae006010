"""The console's buttons, against the real Claude Code and Codex. The model is scripted."""

import re
import subprocess
import sys

import pytest
from browser import chromium, expect
from real_agents import RealAgent, offline

from guardrail.testing import Provider, Reply

POLICY = "rules: [{before: {matches: touch}, cooldown: 0, do: {ask: {timeout: 200}}}]"


@pytest.mark.parametrize("name", ["claude", "codex"])
@offline
def test_approve_deny_and_stop_reach_the_agent(name, tmp_path):
    agent = RealAgent(name, tmp_path)
    (tmp_path / "policy.yaml").write_text(POLICY)
    files = ["approved", "denied", "stopped", "later"]
    script = [*(Reply("", [agent.shell(f"touch {file}")]) for file in files), "Done."]
    options = ["--policy", tmp_path / "policy.yaml", "--journal", tmp_path / "journals"]
    command = [sys.executable, "-m", "guardrail", "launch", *options, "--", *agent.words("Make the files.")]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with Provider(script) as provider, chromium() as browser:
        agent.use(provider)
        with subprocess.Popen(
            command, cwd=agent.project, env=agent.environment, text=True, **streams
        ) as launch:
            try:
                address = next(
                    found[0] for line in launch.stdout if (found := re.search(r"http\S+/view\b\S*", line))
                )
                page = browser.new_page()
                page.goto(address.rstrip("."))
                for file, button in (("approved", "Approve"), ("denied", "Deny")):
                    expect(page.locator(".question")).to_contain_text(f"touch {file}", timeout=120_000)
                    page.get_by_role("button", name=button).click()
                expect(page.locator(".question")).to_contain_text("touch stopped")
                page.locator(".question a").click()
                page.once("dialog", lambda dialog: dialog.accept())
                page.click("#stop")
                said, _ = launch.communicate(timeout=120)
            finally:
                launch.kill()
    assert [file for file in files if (agent.project / file).exists()] == ["approved"]
    assert "stopped by a person" in said
