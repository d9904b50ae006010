import pytest

from guardrail.workspace import Sandbox, open_workspace


@pytest.mark.parametrize("sandbox", [None, Sandbox()])
def test_a_copy_shows_its_snapshot_and_keeps_its_writes_to_itself(tmp_path, sandbox):
    folder = tmp_path / "project"
    folder.mkdir()
    (folder / "a.txt").write_text("old")
    workspace = open_workspace(folder, "run")
    start = workspace.snapshot()
    (folder / "a.txt").write_text("new")
    with workspace.private_copy(start, sandbox) as copy:
        assert copy.run(f"cat a.txt; echo $A | tee b.txt > {copy.scratch}/r", 30, {"A": "1"}) == (0, "old")
        assert copy.read(copy.scratch / "r") == copy.read("b.txt") == b"1\n"
        assert set(workspace.tree(copy.snapshot())) == {"a.txt", "b.txt"}
    workspace.close()
    assert [file.read_text() for file in folder.iterdir()] == ["new"]
