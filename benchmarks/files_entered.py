"""Count the source files whose functions run during one retry through the proxy.

    python benchmarks/files_entered.py

In a Git repository, a scripted model breaks a test and answers. The guard checks the work, retries, and
accepts the second attempt. The count is of the second such run, so that what runs only on import is left out.
So is the scripted provider's own work.
"""

import json
import os
import subprocess
import sys
import tempfile
import threading
import urllib.request
from collections import defaultdict
from pathlib import Path

import guardrail
from guardrail.server import Server, ServerSettings
from guardrail.testing import Provider, call

SOURCE = str(Path(guardrail.__file__).parent)
POLICY = {
    "check": f"{sys.executable} -m pytest -q -p no:cacheprovider",
    "rules": [{"when": {"final": True, "regression": True}, "times": 1, "do": "retry"}],
}
FILES = {"app.py": "x = 1\n", "test_app.py": "from app import x\ndef test_x():\n    assert x == 1\n"}
COMMIT = "git init -q && git add . && git -c user.name=a -c user.email=a@example.com commit -qm start"


def retry_once(folder: Path, trace=None) -> None:
    folder.mkdir()
    for name, text in FILES.items():
        (folder / name).write_text(text)
    subprocess.run(COMMIT, shell=True, cwd=folder, check=True)
    # Each run has commands of its own, since the guard does not read again one that it has seen.
    script = [
        call("bash", command=f"echo x = 22 > app.py  # {folder.name}"),
        "Done.",
        call("bash", command=f"echo >> app.py  # {folder.name}"),
        "Done.",
    ]
    runs = []
    messages = [{"role": "user", "content": "Tidy app.py."}]
    with Provider(script) as provider:
        guard = guardrail.Guard(POLICY)
        store = folder.with_suffix(".store")
        settings = ServerSettings(
            guard, provider.openai_url, workspace=folder, store=store, on_run=runs.append
        )
        threading.setprofile(trace)
        with Server(settings) as server:
            while not (runs and runs[0].done):
                body = json.dumps({"model": "scripted", "messages": messages}).encode()
                with urllib.request.urlopen(f"{server.openai_url}/chat/completions", body) as response:
                    reply = json.load(response)["choices"][0]["message"]
                messages.append(reply)
                for made in reply.get("tool_calls", ()):
                    command = json.loads(made["function"]["arguments"])["command"]
                    subprocess.run(command, shell=True, cwd=folder, check=True)
                    messages.append({"role": "tool", "tool_call_id": made["id"], "content": "ok"})
        threading.setprofile(None)
    assert [made.action for made in runs[0].interventions] == ["retry"] and runs[0].verdict.accepted


def main() -> None:
    entered = defaultdict(set)

    def trace(frame, event, _):
        file = frame.f_code.co_filename
        is_providers = any("/testing/" in each.f_code.co_filename for each in (frame, frame.f_back or frame))
        if event == "call" and file.startswith(SOURCE) and not is_providers:
            entered[Path(file).relative_to(SOURCE)].add(frame.f_code.co_name)

    with tempfile.TemporaryDirectory() as scratch:
        os.environ["GUARDRAIL_HOME"] = f"{scratch}/state"
        retry_once(Path(scratch, "first"))
        retry_once(Path(scratch, "second"), trace)
    for file, functions in sorted(entered.items()):
        print(f"{len(functions):4} {file}", *(sorted(functions) if len(functions) <= 3 else ()))
    print(f"{len(entered)} files, {sum(map(len, entered.values()))} functions")


if __name__ == "__main__":
    main()
