"""The page's routes, as `view` and `serve` offer them."""

import json
import subprocess
import sys
from contextlib import contextmanager

import httpx
import pytest
from fleet import STUCK, finished
from made_runs import made

from guardrail import Guard
from guardrail.report.run import run_json
from guardrail.trajectory.recorded import RecordedRun

TOKEN = "a-made-up-token"


@contextmanager
def running(*arguments):
    command = [sys.executable, "-m", "guardrail", *map(str, arguments), "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            with httpx.Client(base_url=json.loads(process.stdout.readline())["url"], timeout=60) as client:
                yield client
        finally:
            process.terminate()
    assert process.returncode == 0


@pytest.mark.parametrize("words", [["view"], ["serve", "--openai-url", "http://127.0.0.1:9/v1", "--journal"]])
def test_the_page_follows_the_rules_of_access_and_refuses_bad_requests(tmp_path, words):
    finished(tmp_path, "one", STUCK)
    with running(*words, tmp_path, "--token", TOKEN) as client:
        assert {client.get(path).status_code for path in ("/", "/view", "/view/runs")} == {401}
        client.auth = ("", TOKEN)
        assert "frame-ancestors 'none'" in client.get("/view").headers["content-security-policy"]
        (run,) = client.get("/view/runs").json()["runs"]
        label = {"key": run["key"], "success": True}
        refused = [
            client.get("/view/runs", headers={"host": "other.example"}),
            client.post("/view/label", json=label, headers={"origin": "http://other.example"}),
            client.post("/view/label", content=json.dumps(label)),
            client.post("/view/label", json={**label, "success": "no"}),
            client.post("/view/label", json=[label]),
            client.post("/view/label", json={**label, "key": run["file"]}),
            client.post("/view/nudge", json={"key": run["key"], "text": "x" * 200_000}),
            client.post("/view/stop", json={"key": run["key"]}),
            client.get("/view/runs?since=whenever"),
        ]
        assert [reply.status_code for reply in refused] == [403, 403, 415, 400, 400, 404, 413, 400, 400]
        assert client.get("/view/runs").json()["runs"][0]["success"] is None
        assert client.post("/view/label", json=label).status_code == 200


def test_view_needs_a_token_to_listen_beyond_this_machine(tmp_path, cli):
    assert "GUARDRAIL_TOKEN" in cli("view", tmp_path, "--host", "0.0.0.0").stderr


def steps_of(run):
    guard = Guard("observe")
    return run_json(run, guard.policy, guard.classifier)["steps"]


@pytest.mark.parametrize("dialect", ["chat", "responses", "anthropic"])
def test_a_step_holds_its_whole_text_in_each_dialect(dialect):
    thought, output = "Hmm. " * 2000, "".join(f"line {i}\n" for i in range(9000))
    first, _ = steps_of(made([(thought, "cat big.txt", output)], dialect=dialect))
    assert (first["thought"], first["calls"]) == (thought, [["cat big.txt", output, False]])
    assert first["before"] == [["user", "Fix the fault."]]


def test_a_fenced_command_has_its_whole_output():
    output = "<returncode>0</returncode>" + "x" * 9000
    texts = [("user", "Fix it."), ("assistant", "Look.\n```bash\nls\n```"), ("user", output)]
    (step,) = steps_of(RecordedRun([{"role": role, "content": text} for role, text in texts]))
    assert step["calls"] == [["ls", output, False]]
    _, second = steps_of(
        RecordedRun([{"role": role, "content": text} for role, text in [*texts, ("assistant", "Done.")]])
    )
    assert "before" not in second
