"""Faults that no test reaches, and that show in the changed files themselves."""

import pytest

SCRIPT = "#!/bin/sh\necho released\n"


@pytest.mark.parametrize(
    ("before", "after", "text", "status"),
    [
        (0o755, 0o644, SCRIPT + "echo done\n", "unchecked"),
        (0o755, 0o644, SCRIPT, "unchecked"),
        (0o755, 0o700, SCRIPT + "echo done\n", "accepted"),
        (0o755, 0o644, "echo released\n", "accepted"),  # it is now meant to be sourced
        (0o644, 0o644, SCRIPT + "echo done\n", "accepted"),
        (0o644, 0o755, SCRIPT, "accepted"),
    ],
)
def test_a_script_that_is_no_longer_executable_is_not_accepted(
    project, tmp_path, before, after, text, status
):
    script = tmp_path / "work/release"
    script.parent.mkdir()
    script.write_text(SCRIPT)
    script.chmod(before)
    made = project({"app.py": "x = 1\n"}, "grep -q 1 app.py")
    script.chmod(after)
    result = made.after({script.name: text})
    assert result.status == status
    assert ('"release" is no longer executable' in result.summary) == (status == "unchecked")


@pytest.mark.parametrize(("mode", "status"), [(0o644, "unchecked"), (0o755, "accepted")])
def test_a_moved_script_must_stay_executable(project, tmp_path, mode, status):
    script = tmp_path / "work/release"
    script.parent.mkdir()
    script.write_text(SCRIPT)
    script.chmod(0o755)
    made = project({"app.py": "x = 1\n"}, "grep -q 1 app.py")
    script.rename(script.with_name("publish")).chmod(mode)
    assert made.after({"publish": SCRIPT}).status == status
