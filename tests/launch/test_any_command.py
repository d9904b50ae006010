"""`guardrail launch` leaves the terminal, signals and exit code to the command, and says what it did."""

import os
import pty
import re
import select
import signal
import subprocess
import sys
import urllib.request

import pytest

from guardrail.testing import Provider

LAUNCH = [sys.executable, "-m", "guardrail", "launch"]
ASK = """
import json, os, urllib.request
body = json.dumps({"model": "gpt-5-mini", "messages": [{"role": "user", "content": "Hi."}]}).encode()
request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body)
print(json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"], input())
raise SystemExit(7)
"""
COUNT_SIGNALS = """
import os, signal, sys, time
seen = []
signal.signal(signal.SIGINT, lambda *_: seen.append(1))
print("ready", sys.stdin.isatty(), flush=True)
deadline = time.monotonic() + 60
while not seen and time.monotonic() < deadline:
    time.sleep(0.01)
time.sleep(0.5)
print("interrupts:", len(seen), flush=True)
time.sleep(60)
"""


def test_a_command_keeps_its_input_output_and_exit_code(cli, tmp_path):
    with Provider(["Hello."]) as provider:
        environment = {**os.environ, "OPENAI_BASE_URL": provider.openai_url}
        ran = cli("launch", "--", sys.executable, "-c", ASK, input="typed\n", cwd=tmp_path, env=environment)
    assert (ran.returncode, ran.stdout) == (7, "Hello. typed\n")
    assert "No tests were found. Name a test command with --check. It only nudges." in ran.stderr
    assert "1 run, 1 step, 0 interventions." in ran.stderr
    assert re.search(r"\$0\.000+[1-9]\d? at API prices", ran.stderr)
    assert not list(tmp_path.iterdir())


def test_with_a_journal_the_printed_address_serves_the_page(tmp_path):
    words = [*LAUNCH, "--journal", "runs", "--", "cat"]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(words, cwd=tmp_path, text=True, **pipes) as launcher:
        address = next(line for line in launcher.stderr if "/view" in line).split()[-1]
        with urllib.request.urlopen(address) as page:
            assert b"<title>" in page.read()
        launcher.communicate()


def test_a_command_that_never_calls_the_guard_is_reported(shop):
    ran = shop.guardrail("launch", "--json", "--", "echo", "--policy")
    assert (ran.code, ran.json["runs"], ran.json["verdict"]) == (0, [], "unchanged")
    assert "The check is `python -m unittest`." in ran.err
    assert "--policy\n" in ran.err
    assert "Nothing was guarded" in ran.err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--", "no-such-agent"], "no program 'no-such-agent'"),
        (["--policy", "retyr", "--", "touch", "started"], "retry"),
        (["--openai-url", "localhost:8000", "--", "touch", "started"], "https://host/v1"),
        (["--workspace", "absent", "--", "touch", "started"], "not a folder"),
        (["touch", "-a", "started"], "Put -- before the agent's command"),
        (["--store", "redis:/x", "--", "touch", "started"], "begins with redis://"),
        (["--store", "redis//host", "--", "touch", "started"], "begins with redis://"),
    ],
)
def test_bad_input_is_refused_before_the_command_starts(shop, arguments, cause):
    ran = shop.guardrail("launch", *arguments)
    assert ran.code == 2
    assert cause in ran.err
    assert not (shop.path / "started").exists()


@pytest.mark.parametrize("words", [[], ["launch"], ["hook"]])
def test_h_shows_the_help(cli, words):
    ran = cli(*words, "-h", input="")
    assert (ran.returncode, ran.stdout[:6]) == (0, "Usage:")


def test_signals_sent_to_the_launcher_reach_the_command(tmp_path):
    # A shell starts background jobs with SIGINT ignored, and the launcher would leave it so.
    restore = "import os, signal, sys; signal.signal(2, signal.SIG_DFL); os.execv(sys.argv[1], sys.argv[1:])"
    words = [sys.executable, "-c", restore, *LAUNCH, "--", sys.executable, "-c", COUNT_SIGNALS]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
    with subprocess.Popen(words, cwd=tmp_path, text=True, start_new_session=True, **pipes) as launcher:
        assert launcher.stdout.readline() == "ready False\n"
        launcher.send_signal(signal.SIGINT)
        assert launcher.stdout.readline() == "interrupts: 1\n"
        launcher.terminate()
        assert "Nothing was guarded" in launcher.communicate()[1]
    assert launcher.returncode == -signal.SIGTERM


def test_an_interrupted_agent_that_exits_with_0_is_no_success(tmp_path):
    agent = "trap 'exit 0' TERM; echo ready; while :; do sleep 0.05; done"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
    with subprocess.Popen([*LAUNCH, "--", "sh", "-c", agent], cwd=tmp_path, text=True, **pipes) as launcher:
        assert launcher.stdout.readline() == "ready\n"
        launcher.terminate()
        assert "its work may be unfinished" in launcher.communicate()[1]
    assert launcher.returncode == 1


def test_ctrl_c_in_a_terminal_reaches_the_command_once(tmp_path):
    def read_until(text):
        seen = b""
        while text not in seen:
            assert select.select([screen], [], [], 100)[0], seen
            seen += os.read(screen, 1000)
        return seen

    screen, terminal = pty.openpty()
    take_terminal = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
    words = [sys.executable, "-c", take_terminal, *LAUNCH, "--", sys.executable, "-c", COUNT_SIGNALS]
    with subprocess.Popen(words, cwd=tmp_path, stdin=terminal) as launcher:
        try:
            read_until(b"ready True\r\n")
            os.write(screen, b"\x03")
            assert b"interrupts: 1" in read_until(b"\n")
        finally:
            launcher.terminate()
        read_until(b"Nothing was guarded")
    os.close(screen)
    os.close(terminal)


def test_a_wrong_url_is_refused_before_anything_is_said_to_be_guarded(shop):
    ran = shop.guardrail("launch", "--openai-url", "localhost:1", "--", "true")
    assert (ran.code, ran.err.count("\n")) == (2, 1)
    assert ran.err.startswith("a provider's URL is written like")
