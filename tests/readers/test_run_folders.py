import gzip
import json

import pytest
from readers import logs
from readers.logs import only, write

from guardrail.errors import InputError
from guardrail.trajectory.readers import read_runs


def ids(*paths):
    return [run.run_id for run in read_runs(paths)]


def test_a_folder_is_read_in_the_order_of_its_names(tmp_path):
    for name in ("b/2", "c", "a/z/9", "b/1"):
        write(tmp_path / f"{name}.jsonl", [logs.run(run_id=name)])
    assert ids(tmp_path) == ["a/z/9", "b/1", "b/2", "c"]


def test_other_files_in_a_folder_are_passed_over(tmp_path, caplog):
    write(tmp_path / "runs.jsonl", [logs.run()])
    write(tmp_path / ".trash/runs.jsonl", [logs.run(run_id="hidden")])
    write(tmp_path / "report.json", {"resolved_ids": ["t1"]})
    write(tmp_path / "strings.json", {"messages": {"hello": "Hallo"}})
    write(tmp_path / "pairs.jsonl", [{"prompt": logs.chat(), "chosen": []}])
    others = {
        "README.md": f"# Runs\n\n{json.dumps(logs.run(run_id='quoted'))}\n".encode(),
        "agent.py": b'"""An agent."""\nSTART = [\n    {"role": "user", "content": "Hi"},\n]\n',
        "events.md": b'Codex prints:\n{"type": "thread.started", "thread_id": "quoted"}\n',
        "tsconfig.json": b'{\n  // strict\n  "strict": true,\n}',
        "pyproject.toml": b"[project]\nname = 'a'\n",
        "labels.csv": b"run_id,success\nr1,1\n",
        "plot.png": b"\x89PNG\r\n\x1a\n\0\xff",
        "half.tar.gz": gzip.compress(bytes(999))[:15],
        "empty.jsonl": b"",
    }
    for name, content in others.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "dangling.json").symlink_to(tmp_path / "gone")
    assert ids(tmp_path) == ["r1"]
    assert not caplog.records


@pytest.mark.parametrize("damage", [lambda text: text[:-40].encode(), lambda text: text.encode("utf-16")])
@pytest.mark.parametrize("name", ["runs.jsonl", "atif.json", "swe-agent.traj", "mini-2.json", "tau-1.json"])
def test_a_broken_log_in_a_folder_is_not_passed_over(tmp_path, name, damage):
    write(tmp_path / "a.jsonl", [logs.run()])
    path = write(tmp_path / name, logs.every_format()[name])
    path.write_bytes(damage(path.read_text()))
    with pytest.raises(InputError) as refusal:
        ids(tmp_path)
    assert refusal.value.file == path


def test_a_place_with_no_runs_is_refused(tmp_path):
    report = write(tmp_path / "report.json", {"resolved_ids": []})
    with pytest.raises(InputError, match="holds no runs"):
        ids(tmp_path)
    with pytest.raises(InputError, match="give it as --labels"):
        ids(report)


def test_a_missing_path_is_refused_before_any_run_is_read(tmp_path):
    runs = read_runs([write(tmp_path / "a.jsonl", [logs.run()]), tmp_path / "typo"])
    with pytest.raises(InputError, match="typo: no such file or folder"):
        next(runs)


def test_a_file_reached_twice_counts_once(tmp_path):
    path = write(tmp_path / "a.jsonl", [logs.run()])
    assert ids(path, tmp_path, path) == ["r1"]


def test_runs_come_before_the_rest_of_the_file_is_read(tmp_path):
    path = write(tmp_path / "a.jsonl", [logs.run()] * 5)
    path.write_text(path.read_text() + "{broken\n")
    assert next(read_runs(path)).run_id == "r1"


def test_a_made_id_depends_on_the_run_and_not_on_its_file(tmp_path):
    (tmp_path / "packed.gz").write_bytes(gzip.compress(json.dumps(logs.chat(), sort_keys=True).encode()))
    plain, other = write(tmp_path / "a.json", logs.chat()), write(tmp_path / "b.json", logs.anthropic())
    assert ids(plain) == ids(tmp_path / "packed.gz") != ids(other)


def test_equal_runs_without_ids_get_different_ones(tmp_path):
    one, two = ids(write(tmp_path / "a.jsonl", [{"messages": logs.chat()}] * 2))
    assert two == f"{one}-2"


def test_a_repeated_id_is_kept_and_warned_of_once(tmp_path, caplog):
    assert ids(write(tmp_path / "a.jsonl", [logs.run()] * 3)) == ["r1"] * 3
    (warning,) = caplog.messages
    assert 'more than one run has the id "r1"' in warning


@pytest.mark.parametrize("name", ["pallets__flask-4045.traj.json", "pallets__flask-4045/trace.json"])
def test_a_file_or_folder_named_for_an_instance_gives_the_task(tmp_path, name):
    assert only(write(tmp_path / name, logs.chat())).task_id == "pallets__flask-4045"


def trial(folder, reward="1\n", name="reward.txt"):
    write(folder / "agent/trajectory.json", logs.atif())
    (folder / "verifier").mkdir()
    (folder / "verifier" / name).write_text(reward)
    return folder


@pytest.mark.parametrize(
    ("name", "reward", "success"),
    [
        ("reward.txt", "1\r\n", True),
        ("reward.txt", "0", False),
        ("reward.txt", "0.5", False),
        ("reward.txt", "", None),
        ("reward.json", '{"partial": 1.0, "reward": 0}', False),
        ("reward.json", '{"accuracy": 1.0}', True),
        ("reward.json", '{"speed": 1.0, "style": 0}', None),
    ],
)
def test_a_trial_takes_the_reward_beside_it(tmp_path, name, reward, success):
    folder = trial(tmp_path / "adder__a1B2c3D", reward, name)
    for place in (tmp_path, folder, folder / "agent", folder / "agent/trajectory.json"):
        run = only(place)
        assert (run.run_id, run.task_id, run.success) == ("adder__a1B2c3D", "adder", success)


def test_a_reward_in_the_same_folder_counts_too(tmp_path):
    write(tmp_path / "trajectory.json", logs.atif())
    (tmp_path / "reward.txt").write_text("1")
    assert only(tmp_path).success is True


def test_a_reward_that_is_no_number_is_refused_by_its_file(tmp_path):
    with pytest.raises(InputError, match=r"reward\.txt:1: "):
        only(trial(tmp_path / "t", "crashed"))


def test_a_trial_counts_once_however_many_logs_it_has(tmp_path):
    folder = trial(tmp_path / "t")
    write(folder / "agent/codex.txt", logs.codex_exec())
    write(folder / "agent/sessions/2026/01/01/rollout.jsonl", logs.codex_session())
    write(folder / "result.json", {"task_name": "adder"})
    assert (only(tmp_path).agent, only(tmp_path).task_id) == ("fixer", "adder")
    (folder / "agent/trajectory.json").unlink()
    assert only(tmp_path).source.endswith("rollout.jsonl")


def test_trials_with_one_instruction_share_a_task(tmp_path):
    one, two = read_runs([trial(tmp_path / "first"), trial(tmp_path / "second")])
    assert one.task_id == two.task_id is not None


def test_only_the_last_log_of_an_openhands_run_counts(tmp_path):
    other = [logs.said("system", ""), logs.said("user", "Another task."), logs.said("assistant", "No.")]
    for second, messages in enumerate([logs.chat()[:3], logs.chat()[:5], logs.chat(), other]):
        write(tmp_path / f"m-176722560{second}.5.json", logs.openhands_call(messages))
    assert [len(run.steps()) for run in read_runs(tmp_path)] == [3, 1]


def test_openhands_call_logs_beside_its_output_do_not_count_again(tmp_path):
    write(tmp_path / "output.jsonl", [logs.openhands_output()])
    write(tmp_path / "llm_completions/a__b-1/m-1767225600.5.json", logs.openhands_call())
    assert only(tmp_path).source.endswith("output.jsonl")


def test_a_folder_of_openhands_events_is_one_run_in_numeric_order(tmp_path):
    for number, event in enumerate(logs.openhands_events(), 6):
        write(tmp_path / f"session/events/{number}.json", event)
    assert [step.text for step in only(tmp_path).steps()] == ["Look.", "Test.", "Done."]


def test_a_file_that_is_nearly_runs_is_passed_over_with_the_reason(tmp_path, caplog):
    write(tmp_path / "a.jsonl", [logs.run()])
    path = write(tmp_path / "b.jsonl", [{"mesages": logs.chat()}])
    assert ids(tmp_path) == ["r1"]
    assert caplog.messages == [f"{path}:1: passed over: unknown key 'mesages'; did you mean 'messages'?"]
