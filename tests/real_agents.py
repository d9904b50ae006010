"""Runs the real Claude Code, Codex and opencode with an empty home folder, a made-up key and no network."""

import ctypes
import fcntl
import functools
import importlib.util
import json
import os
import shutil
import socket
import struct
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path

import needs
import pytest

from guardrail.testing import call

QUIET = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "DISABLE_TELEMETRY": "1",
    "DISABLE_AUTOUPDATER": "1",
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
    "OPENCODE_DISABLE_AUTOUPDATE": "1",
    "OPENCODE_DISABLE_LSP_DOWNLOAD": "1",
    "npm_config_offline": "true",
}
_CLONE_NEWNET = 0x40000000
_SET_FLAGS = 0x8914  # SIOCSIFFLAGS
_IS_UP = 1
_IN_PACKAGES = {"claude": ("claude_agent_sdk", "_bundled/claude"), "codex": ("codex_cli_bin", "bin/codex")}


def offline(test):
    """Run `test` with only loopback, so that the provider is inside too.

    With the right to make a network namespace, this thread enters one, and what it starts inherits that.
    Otherwise the test runs again in a pytest of its own, which takes some seconds more.
    """

    @functools.wraps(test)
    def wrapper(**fixtures):
        # With these fixtures the guard has its own process. Here, a pool that it starts would stay inside.
        with _own_network() if {"agent", "shop"} & fixtures.keys() else nullcontext() as has_entered:
            if has_entered or os.environ.get("ONLY_LOOPBACK"):
                assert "eth0" not in dict(socket.if_nameindex()).values()
                return test(**fixtures)
        needs.bubblewrap()
        name = os.environ["PYTEST_CURRENT_TEST"].removesuffix(" (call)")
        sandbox = ["bwrap", "--unshare-net", "--die-with-parent", "--dev-bind", "/", "/"]
        ran = subprocess.run(
            [*sandbox, sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", name],
            cwd=Path(__file__).parents[1],
            env={**os.environ, "ONLY_LOOPBACK": "1"},
            capture_output=True,
            text=True,
        )
        if ran.returncode:
            pytest.fail(ran.stdout + ran.stderr, pytrace=False)
        if "1 skipped" in ran.stdout:
            pytest.skip("needs the real program")
        return None

    return wrapper


@contextmanager
def _own_network():
    if sys.platform != "linux":
        yield False
        return
    libc = ctypes.CDLL(None)
    with open("/proc/thread-self/ns/net") as before:
        if libc.unshare(_CLONE_NEWNET):
            yield False
            return
        try:
            with socket.socket() as any_socket:
                fcntl.ioctl(any_socket, _SET_FLAGS, struct.pack("16sH22x", b"lo", _IS_UP))
            yield True
        finally:
            assert libc.setns(before.fileno(), _CLONE_NEWNET) == 0


def program(name):
    """The path of a real agent. Without it the test is skipped, but never in CI."""
    if name == "newest codex":  # its package on PyPI is some versions behind
        path = next(
            map(str, Path(sys.prefix).glob("node/node_modules/@openai/codex-*/vendor/*/bin/codex")), None
        )
    elif name in _IN_PACKAGES:
        package, inside = _IN_PACKAGES[name]
        found = importlib.util.find_spec(package)
        path = found and str(Path(found.origin).parent / inside)
    else:
        path = shutil.which(name, path=f"{sys.prefix}/node/node_modules/.bin:{os.environ['PATH']}")
    if not path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {name}")
    return path


class RealAgent:
    """The agent `name`, set up in its own settings file to call a gateway, as a user's would be."""

    def __init__(self, name, folder):
        self.program = program(name)
        self.name = name = name.removeprefix("newest ")
        self.home = folder / "home"
        self.project = folder / "project"
        self.home.mkdir()
        self.project.mkdir()
        subprocess.run(["git", "init", "-q"], cwd=self.project, check=True)
        self.environment = {
            **QUIET,
            **{name: os.environ[name] for name in ("PATH", "GUARDRAIL_HOME")},
            **dict.fromkeys(("ANTHROPIC_API_KEY", "GATEWAY_KEY"), "made-up"),
            "HOME": str(self.home),
        }
        self.settings_file = self.home / _SETTINGS_FILES[name]
        self.settings_file.parent.mkdir(parents=True)

    def use(self, provider):
        self.settings_file.write_text(_SETTINGS[self.name](provider))

    def shell(self, command):
        """A scripted call of its shell tool."""
        if self.name == "codex":
            return call("exec_command", cmd=command)
        return call("Bash" if self.name == "claude" else "bash", command=command, description="Run it")

    def words(self, task, resume=False):
        """Its command line for `task`."""
        if self.name == "claude":
            return [self.program, "-p", task, *["--continue"] * resume, "--allowedTools", "Bash"]
        if self.name == "codex":
            return [self.program, "exec", "-s", "danger-full-access", *["resume", "--last"] * resume, task]
        return [self.program, "run", *["--continue"] * resume, task]

    def launch(self, *arguments):
        return self.guardrail("launch", *arguments)

    def guardrail(self, *arguments):
        """Run the command line with `arguments` in the project."""
        return subprocess.run(
            [sys.executable, "-m", "guardrail", *map(str, arguments)],
            cwd=self.project,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=300,
        )


def _claude_settings(provider):
    return json.dumps({"env": {"ANTHROPIC_BASE_URL": provider.anthropic_url}})


def _codex_settings(provider):
    return f"""model_provider = "gateway"
analytics.enabled = false
check_for_update_on_startup = false
features.plugins = false
[model_providers.gateway]
name = "gateway"
base_url = "{provider.openai_url}"
env_key = "GATEWAY_KEY"
"""


def _opencode_settings(provider):
    options = {"baseURL": provider.openai_url, "apiKey": "made-up"}
    gateway = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {"small": {}}}
    return json.dumps({"provider": {"gateway": gateway}, "model": "gateway/small", "snapshot": False})


_SETTINGS = {"claude": _claude_settings, "codex": _codex_settings, "opencode": _opencode_settings}
_SETTINGS_FILES = {
    "claude": ".claude/settings.json",
    "codex": ".codex/config.toml",
    "opencode": ".config/opencode/opencode.json",
}
