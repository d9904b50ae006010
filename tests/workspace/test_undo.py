import json
import os
import shlex
import shutil
import signal
import time
import zipfile
from contextlib import closing
from pathlib import Path

import needs
import pytest
from workspace.folders import container, in_child, kept, put, sandbox, sh, texts, whole

from guardrail.cli.main import main
from guardrail.errors import WorkspaceError
from guardrail.workspace import open_workspace
from guardrail.workspace.home import others_writes
from guardrail.workspace.saves import find_save
from guardrail.workspace.snapshots import SnapshotStore

FORMAT_1 = Path(__file__).parents[1] / "formats" / "1" / "state"


@pytest.fixture
def undo(root, monkeypatch, capsys):
    """The command, typed in the workspace. Gives the exit code and all that it printed."""
    monkeypatch.chdir(root)
    monkeypatch.setenv("COLUMNS", "200")

    def run(*arguments):
        with pytest.raises(SystemExit) as exit:
            main(["undo", *map(str, arguments)])
        return exit.value.code, "".join(capsys.readouterr())

    return run


def roll_back(where, root, files):
    workspace = open_workspace(where, "run-1")
    start = workspace.snapshot()
    put(root, files)
    restored = workspace.restore(start, "rollback at step 4")
    workspace.close()
    return restored


def test_the_output_of_the_users_own_job_is_named_and_comes_back(root, cli):
    restored = roll_back(root, root, {"results/out.csv": "1,2"})
    assert (restored.changed, whole(root)) == (["results/out.csv"], {})
    done = cli("undo", cwd=root)
    assert (done.returncode, "results/out.csv" in done.stdout) == (0, True)
    assert (root / "results/out.csv").read_text() == "1,2"


def test_an_undo_leaves_later_work_alone_and_can_itself_be_taken_back(root, undo):
    roll_back(root, root, {"a": "rolled back"})
    put(root, {"a": "later", "b": "later"})
    later = whole(root)
    redo = json.loads(undo("--json")[1])["redo"]
    assert [(root / name).read_text() for name in "ab"] == ["rolled back", "later"]
    undo(redo)
    assert whole(root) == later


def test_single_paths_come_back_alone_and_leave_the_save_to_be_undone(root, undo, monkeypatch):
    name = roll_back(root, root, {"notes.md": "mine", "app.py": "bug", "docs/a": "1", "docs/b": "2"}).save
    roll_back(root, root, {"other": "newer"})
    assert undo("notes.md")[0] == 0
    assert list(whole(root)) == ["notes.md"]
    undo(name, "docs/a")
    monkeypatch.chdir(root / "docs")
    undo("b")
    assert sorted(whole(root)) == ["docs", "docs/a", "docs/b", "notes.md"]
    assert not any(row["undone"] for row in json.loads(undo("--list", "--json")[1]))
    for arguments in (["missing"], [name, "../other"]):
        code, output = undo(*arguments)
        assert (code, arguments[-1] in output) == (2, True)


def test_each_undo_goes_one_save_further_back(root, undo):
    for content in "12":
        roll_back(root, root, {"a": content})
    for content in "21":
        undo()
        assert (root / "a").read_text() == content
    assert "Nothing to undo" in undo()[1]


def test_an_undo_takes_back_a_whole_fork(root, undo):
    workspace = open_workspace(root, "run")
    start = workspace.snapshot()
    put(root, {"a": "mine"})
    before = whole(root)
    workspace.begin_fork("fork")
    for name in "bc":
        workspace.restore(start, "branch")
        put(root, {name: "branch"})
    workspace.close()
    undo()
    assert whole(root) == before


def test_a_listing_changes_nothing_and_shows_names_as_text(root, undo):
    name = roll_back(root, root, {"\x1b[2J[red]\udcff": ""}).save
    [row] = json.loads(undo("--list", "--json")[1])
    assert (row["save"], row["run_id"], row["why"]) == (name, "run-1", "rollback at step 4")
    for output in (undo("--list")[1], undo(name, "--list")[1]):
        assert name in output
        assert "\\x1b[2J[red]\\udcff" in output
    assert whole(root) == {}


def test_another_folders_save_is_brought_back_only_by_name(root, tmp_path, undo):
    (other := tmp_path / "other").mkdir()
    name = roll_back(other, other, {"a": ""}).save
    assert name in undo()[1]
    assert whole(other) == {}
    shutil.rmtree(other)
    undo(name)
    assert (list(whole(other)), whole(root)) == (["a"], {})


def test_a_live_run_is_not_disturbed(root, undo, opened):
    roll_back(root, root, {"a": ""})
    opened(root, "busy")
    code, output = undo()
    assert (code, "held by the live run busy" in output, whole(root)) == (2, True, {})


def test_a_save_outlives_its_container(root, tmp_path, undo):
    (inside := tmp_path / "inside").mkdir()
    name = roll_back(container(inside), inside, {"src/a": "work"}).save
    assert undo(name, "--through", shlex.join(sandbox(inside)))[0] == 0
    assert (inside / "src/a").read_text() == "work"
    shutil.rmtree(inside)
    code, output = undo(name)
    assert (code, "--to FOLDER" in output) == (2, True)
    undo(name, "--to", "rescued")
    assert (root / "rescued/src/a").read_text() == "work"


def test_a_fork_that_died_with_its_container_leaves_a_save(root, tmp_path, undo):
    needs.bubblewrap()

    def die():
        workspace = open_workspace(container(inside), "run")
        start = workspace.snapshot()
        put(inside, {"a": "before the fork"})
        workspace.begin_fork("fork")
        workspace.restore(start, "branch")
        os.kill(os.getpid(), signal.SIGKILL)

    (inside := tmp_path / "inside").mkdir()
    in_child(die)
    shutil.rmtree(inside)
    undo(json.loads(undo("--list", "--json")[1])[0]["save"], "--to", root)
    assert (root / "a").read_text() == "before the fork"


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"format": 3}, "format 3 needs a newer"), ({"paths": {"../a": None}}, "damaged"), ({}, "damaged")],
)
def test_a_bad_save_is_named_and_changes_nothing(change, cause, root, undo):
    name = roll_back(root, root, {"a": "1"}).save
    with zipfile.ZipFile(file := kept()["saves"][0]) as archive:
        about = json.loads(archive.read("save.json"))
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("save.json", json.dumps(about | change))
    for code, output in (undo(), undo(name)):
        assert (code, cause in output, whole(root)) == (2, True, {})


def test_a_misspelt_name_gets_the_nearest(root, undo):
    name = roll_back(root, root, {"a": ""}).save
    assert undo(name[:-1]) == (2, f"unknown save {name[:-1]!r}; did you mean {name!r}?\n")


def test_a_save_and_a_snapshot_store_of_format_1_open(root, undo, opened):
    shutil.copytree(FORMAT_1, os.environ["GUARDRAIL_HOME"], copy_function=shutil.copy, dirs_exist_ok=True)
    undo("sample", "--to", root)
    assert (root / "notes/todo.txt").read_text() == "second\n"
    with pytest.raises(WorkspaceError, match="format 3 needs a newer"):
        opened(root, resume={"format": 3, "name": "sample"})
    workspace = opened(root, resume={"format": 1, "name": "sample"})
    workspace.restore((FORMAT_1 / "first-snapshot.txt").read_text().strip(), "test")
    assert (root / "notes/todo.txt").read_text() == "first\n"


def test_a_first_release_snapshot_with_files_inside_an_environment_restores(root, opened):
    put(root, {"a": "old", "venv/pyvenv.cfg": "", "venv/m": "old"})
    state = (workspace := opened(root)).state()
    start = workspace.snapshot()
    workspace.suspend()
    with closing(SnapshotStore(kept()["runs"][0])) as store, store.writing():
        store.add_tree("1" * 40, start, {"venv/m": store.tree(start)["a"]}, 1)
    put(root, {"a": "new"})
    workspace = opened(root, resume=state)
    assert workspace.restore("1" * 40, "test", time.time_ns())[:2] == (["a"], [])


def test_a_save_and_a_snapshot_store_of_format_2_open(root, undo, opened):
    sample = FORMAT_1.parents[1] / "2" / "state"
    shutil.copytree(sample, os.environ["GUARDRAIL_HOME"], copy_function=shutil.copy, dirs_exist_ok=True)
    assert others_writes("another run", "/project", since=0).named == {"notes"}
    undo("sample", "--to", root)
    assert texts(root) == {"app": "second\n"}
    save = find_save("sample")
    saved, _, pack = save.git[".git"]
    with save.contents() as contents:
        (root.parent / "pack").write_bytes(contents(pack))
    show = f"git init -q copy; cd copy; git unpack-objects -q < ../pack; git show {saved.commit}:app"
    assert sh(root.parent, show) == "second\n"
    id, time = (sample / "first-snapshot.txt").read_text().split()
    opened(root, resume={"format": 2, "name": "sample"}).restore(id, "test", int(time))
    assert texts(root) == {"app": "first\n", "notes": "by a person\n"}
