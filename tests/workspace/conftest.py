import shutil
import subprocess

import needs
import pytest
from workspace.folders import container, through_shell

from guardrail.workspace import open_workspace


@pytest.fixture
def root(tmp_path):
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


@pytest.fixture(scope="session")
def busybox(tmp_path_factory):
    """The /bin of a container that has BusyBox and nothing else."""
    if not (program := shutil.which("busybox")):
        pytest.skip("BusyBox is not installed")
    folder = tmp_path_factory.mktemp("bin")
    shutil.copy(program, folder)
    for name in set(subprocess.check_output([program, "--list"], text=True).split()) - {"busybox"}:
        (folder / name).symlink_to("busybox")
    return folder


@pytest.fixture(params=["local", "remote"])
def where(request, root):
    if request.param == "local":
        return root
    return container(root, request.getfixturevalue("busybox") if request.param == "busybox" else None)


@pytest.fixture(params=["local", "remote"])
def beside(request, tmp_path, monkeypatch):
    """Turns a folder into a workspace that sees this machine's paths and processes."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return (lambda folder: folder) if request.param == "local" else through_shell


@pytest.fixture
def opened():
    """Opens workspaces, and closes them after the test."""
    workspaces = []

    def open_one(where, run_id="run-1", **options):
        workspaces.append(open_workspace(where, run_id, **options))
        return workspaces[-1]

    yield open_one
    for workspace in workspaces:
        workspace.close()


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty home folder, with no tool's folder moved out of it."""
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("CARGO_HOME", "RUSTUP_HOME", "GOPATH", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "home"


@pytest.fixture
def method(request, monkeypatch):
    needs.confine_by(request.param, monkeypatch)
    return request.param
