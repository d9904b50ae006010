import json

import pytest
from experiments.trial_kit import command, experiment, write

from guardrail import InputError
from guardrail.experiments.plan import load_plan

START = "tasks: tasks\nagent: {model: 'openai:m'}\n"
ARMS = "arms: {control: none, nudge: nudge}\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (START + ARMS + "trails: 3", "e.yaml:4: unknown key 'trails'; did you mean 'trials'"),
        (START + ARMS + "trials: 0", "e.yaml:4: trials: should be greater"),
        (START + ARMS + "format: 2\nnew: 1", "e.yaml:4: format 2 needs a newer guardrail"),
        (START + ARMS + "primary: control", "e.yaml:4: unknown arm besides the control"),
        (
            START + ARMS + "graders: {rubric: {text: Good, model: 'openai:m'}}",
            "e.yaml:4: rubric: give a `temp",
        ),
        (START + ARMS + "graders: {comand: ls}", "e.yaml:4: graders: unknown key 'comand'"),
        (START + ARMS + "graders: [command]", "e.yaml:4: graders: should be a mapping"),
        (START + ARMS + "graders: {golden: ../a}", "e.yaml:4: golden: give a path inside the workspace"),
        (START + "arms:\n  a: nugde", "e.yaml:4: policy: unknown preset 'nugde'; did you mean 'nudge'"),
        (START + "arms:\n  a: mine.yaml", "e.yaml:4: policy: nothing at"),
        (
            START + "arms:\n  a:\n    policy:\n      rules: [{when: {lop: true}, do: stop}]",
            "e.yaml:6: .*'loop'",
        ),
        (START + "arms:\n  a: none\n  b: {retries: a}", "e.yaml:5: unknown arm with a policy 'a'"),
        (START + "arms:\n  ../a: none", "e.yaml:4: name an arm with letters"),
        (START + "arms:\n  off: none", "e.yaml:3: .*quote"),
        (START, "e.yaml:1: arms: is required"),
        ("tasks: gone\nagent: shell\n" + ARMS, "e.yaml:1: path: nothing at"),
        ("tasks: tasks\nagent: shell\n" + ARMS, "e.yaml:2: agent: the shell agent needs `model"),
        ("tasks: tasks\nagent: {model: gpt}\n" + ARMS, "e.yaml:2: model: write a model as openai:NAME"),
        ("tasks: tasks\nagent: absent:step\n" + ARMS, "cannot use absent:step"),
        ("tasks: {path: tasks, only: esay}\nagent: json:loads\n" + ARMS, "cannot use json:loads"),
        (START.replace("s: tasks", "s: {path: tasks, only: esay}") + ARMS, "did you mean 'easy'"),
        (START.replace("s: tasks", "s: {path: tasks, offset: 2}") + ARMS, "no task is left of the 2"),
        (START.replace("s: tasks", "s: bad.jsonl") + ARMS, "bad.jsonl:2: a task needs text under 'prompt'"),
        (START.replace("{", "{kind: write-function, ") + ARMS, "needs `file` and `check`"),
    ],
)
def test_a_wrong_experiment_is_refused_with_its_line_and_cause(tmp_path, text, message):
    file = experiment(tmp_path, None)
    write(tmp_path, {file: text, "bad.jsonl": '\n{"task_id": "a", "entry_point": "f"}\n'})
    with pytest.raises(InputError, match=message):
        load_plan(file)


def test_files_saved_on_windows_define_the_same_experiment(tmp_path):
    write(
        tmp_path, {(file := experiment(tmp_path, None)): START + ARMS, "tasks/easy/instruction.md": "a\nb\n"}
    )
    clean = load_plan(file).fingerprint()
    for path in (file, *tmp_path.glob("tasks/*/*.*")):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert load_plan(file).fingerprint() == clean


def test_tasks_are_marked_in_their_own_file_or_in_the_experiment(tmp_path):
    file = experiment(tmp_path, None, "abc", tasks={"path": "tasks", "regression": "c"})
    write(tmp_path, {"tasks/a/task.yaml": "test: exit 1\nkind: regression"})
    assert [task.kind for task in load_plan(file).tasks] == ["regression", "capability", "regression"]


def test_a_dry_run_counts_the_trials_and_writes_nothing(tmp_path):
    def effect(**changes):
        file = experiment(tmp_path, None, [f"t{n}" for n in range(60)], trials=3, **changes)
        size = json.loads(command("ab", file, "--dry-run", "--json").stdout)
        assert size["trials"] == 360 and "360 trials" in command("ab", file, "--dry-run").stdout
        return size["detectable"]["effect"]

    assert effect() < effect(paired=False)
    assert not (tmp_path / "e.results").exists()


def test_check_tasks_names_a_task_that_cannot_tell_work_from_none(tmp_path):
    file = experiment(tmp_path, None, "abc")
    write(
        tmp_path / "tasks",
        {"a/files/answer.txt": "42", "b/solution/answer.txt": "41", "c/solution/answer.txt": "42"},
    )
    done = command("ab", file, "--check-tasks")
    assert done.exit_code == 1
    assert done.stdout.splitlines()[0] == "a passes before any work is done"
    assert "b fails with its solution" in done.stdout and "1 of 3 tasks" in done.stdout


@pytest.mark.parametrize(
    "flags", [["--policy", "nudge"], ["--recorded", "--jobs", 2], ["--recorded", "--journals"]]
)
def test_an_option_of_another_mode_is_refused(flags):
    with pytest.raises(InputError, match="does not go with"):
        command("ab", "e.yaml", *flags)


def test_a_folder_of_results_is_not_taken_for_an_experiment(tmp_path):
    (tmp_path / "trials.jsonl").touch()
    with pytest.raises(InputError, match="these are results; give the experiment's YAML file"):
        load_plan(tmp_path)
