"""Programs that some tests need."""

import functools
import os
import subprocess

import pytest


def bubblewrap():
    """Skip where bubblewrap does not work, but never in CI."""
    if not _works("bwrap --unshare-all --ro-bind / / true") and not os.environ.get("CI"):
        pytest.skip("needs bubblewrap")


def sandbox(method="namespaces"):
    """Skip where commands cannot be confined that way, but never in CI."""
    if _confines(method) or os.environ.get("CI"):
        return
    pytest.skip(f"needs {method}")


def confine_by(method, monkeypatch):
    """Act as a machine whose best way to confine a command is `method`, or that has none."""
    if method:
        sandbox(method)
    monkeypatch.setattr("guardrail.workspace.sandbox._probe", lambda: (method, "turned off for a test"))


@functools.cache
def _confines(method):
    from guardrail.workspace.sandbox import _failure_of

    return _failure_of(method) is None


@functools.cache
def _works(command):
    return subprocess.run(command, shell=True, capture_output=True, check=False).returncode == 0
