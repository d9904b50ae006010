import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from workspace.folders import in_child

from guardrail.workspace import run_command
from guardrail.workspace.commands import MAX_OUTPUT, Commands

everywhere = pytest.mark.parametrize("where", ["local", "remote", "busybox"], indirect=True)
SLEEPER = "sleep 60 & echo $! > pid.part; mv pid.part pid"


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def sleeper_is_dead(root):
    try:
        return Path(f"/proc/{int((root / 'pid').read_text())}/stat").read_text().split()[2] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return (root / "pid").exists()


@everywhere
def test_a_command_gives_its_code_and_both_streams_and_has_no_input(where):
    assert run_command(where, "cat; echo \"it's\"; printf '\\377' >&2; exit 3", 20) == (3, "it's\n\ufffd")


@everywhere
def test_a_time_out_kills_the_children_too(where, root):
    assert run_command(where, f"{SLEEPER}; echo started; wait", 1) == (None, "started\n")
    assert eventually(lambda: sleeper_is_dead(root))


@everywhere
def test_a_child_left_running_is_killed_and_not_waited_for(where, root):
    assert run_command(where, SLEEPER, 30).code == 0
    assert eventually(lambda: sleeper_is_dead(root))


@everywhere
def test_cancel_kills_a_command_from_another_thread(where, root):
    commands = Commands()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(commands.run, where, f"{SLEEPER}; wait", 30)
        assert eventually((root / "pid").exists)
        commands.cancel()
        assert running.result().code not in (0, None)
    assert eventually(lambda: sleeper_is_dead(root))


def test_a_command_dies_with_the_process_that_ran_it(root):
    def die_in_mid_command():
        threading.Thread(target=run_command, args=(root, f"{SLEEPER}; wait", 60)).start()
        eventually((root / "pid").exists)
        os.kill(os.getpid(), signal.SIGKILL)

    in_child(die_in_mid_command)
    assert eventually(lambda: sleeper_is_dead(root))


def test_commands_go_on_after_the_process_that_starts_them_is_killed(root):
    server = int(run_command(root, "ps -o ppid= -p $PPID", 20).output)
    assert int(run_command(root, f"ps -o ppid= -p {server}", 20).output) == os.getpid()
    os.kill(server, signal.SIGKILL)
    assert eventually(lambda: Path(f"/proc/{server}/stat").read_text().split()[2] == "Z")
    assert run_command(root, "echo again; exit 3", 20) == (3, "again\n")


def test_a_command_gets_no_open_file_of_an_earlier_or_a_parallel_one(root):
    with ThreadPoolExecutor(4) as pool:
        listed = set(pool.map(lambda _: run_command(root, "ls /proc/$$/fd; :", 20).output, range(12)))
    assert listed == {"0\n1\n2\n"}


def test_only_the_end_of_a_flood_is_kept(where):
    output = run_command(where, "yes | head -c 5000000; echo end", 30).output
    assert output.endswith("y\nend\n")
    assert MAX_OUTPUT - 10 < len(output) <= MAX_OUTPUT
