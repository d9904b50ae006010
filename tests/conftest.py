import gc
import importlib.metadata
import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

import hypothesis
import pytest
import structlog

SHARED = (Path(__file__).resolve().parents[2] / "shared").resolve()

# No test may reach a real provider, report telemetry or download anything.
os.environ.update(
    OPENAI_API_KEY="test",
    OPENAI_BASE_URL="http://127.0.0.1:9/v1",
    ANTHROPIC_API_KEY="test",
    ANTHROPIC_BASE_URL="http://127.0.0.1:9",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    LANGSMITH_TRACING="false",
    LITELLM_LOCAL_MODEL_COST_MAP="True",
    LITELLM_TELEMETRY="False",
    HF_HUB_OFFLINE="1",
    MSWEA_SILENT_STARTUP="1",
    DO_NOT_TRACK="1",
)
# Idle threads of the numeric libraries spin.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
# The SDKs' classes are millions of objects, which the collector would walk again and again.
gc.set_threshold(100_000)
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(scope="session")
def state_folders(tmp_path_factory):
    return tmp_path_factory.mktemp("states")


@pytest.fixture(autouse=True)
def private_state(state_folders, monkeypatch):
    """Snapshots and saves go to a folder of the test's own. `mktemp` would list all the earlier ones."""
    monkeypatch.setenv("GUARDRAIL_HOME", tempfile.mkdtemp(dir=state_folders))


@pytest.fixture(autouse=True)
def no_plugins(monkeypatch):
    """A pytest that a test starts has no use for the plugins that the SDKs bring."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")


@pytest.fixture(autouse=True)
def private_names(monkeypatch):
    """What a test registers is gone after it."""
    from guardrail import register

    for registry in (
        register.feature,
        register.symptom,
        register.selector,
        register.action,
        register.model,
        register.judge,
    ):
        monkeypatch.setattr(registry, "named", dict(registry.named))


@pytest.fixture(autouse=True)
def default_logging():
    """A command that a test runs in this process configures structlog, which would outlive the test."""
    yield
    structlog.reset_defaults()


@pytest.fixture(scope="session")
def shared():
    """The folder of real runs beside the checkout. Tests that ask for it are skipped without it."""
    if not (SHARED / "corpus").is_dir():
        pytest.skip("no corpus beside the checkout")
    return SHARED


@pytest.fixture(scope="session")
def small_environment(tmp_path_factory):
    """A virtual environment with links to this one's pytest and PyYAML, and nothing else."""
    folder = tmp_path_factory.mktemp("python") / "environment"
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for name in ("pytest", "iniconfig", "packaging", "pluggy", "pygments", "pyyaml"):
        installed = importlib.metadata.distribution(name)
        for top in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}:
            (packages / top).symlink_to(installed.locate_file(top))
    return folder


@pytest.fixture
def small_python(small_environment, monkeypatch):
    """Make it the sample projects' `python`, since each check lists all that its Python has installed.

    This environment comes next on PATH, for its programs, and so that a sandbox shows what the links lead to.
    """
    monkeypatch.setenv("PATH", f"{small_environment}/bin:{Path(sys.executable).parent}", prepend=":")


@pytest.fixture(scope="session")
def cli():
    """Run the real command line in a process of its own."""

    def run(*arguments, **options):
        command = [sys.executable, "-m", "guardrail", *map(str, arguments)]
        options.setdefault("env", {**os.environ, "COLUMNS": "200"})
        return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False, **options)

    return run


@pytest.fixture
def quick_cli(capsys, monkeypatch):
    """Run the command line as `cli` does, but in this process, which has paid for its imports."""
    from guardrail.cli.main import main

    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setattr("structlog.configure", lambda **_: None)  # it would outlive the test

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, arguments)))
        return subprocess.CompletedProcess(arguments, ended.value.code, *capsys.readouterr())

    return run
