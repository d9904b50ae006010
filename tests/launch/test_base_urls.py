"""Which base URL each agent would have used, and what cannot be guarded. Nothing here makes a request."""

import json
import tomllib

import pytest

from guardrail.errors import InputError
from guardrail.launch.agents import claude, codex, recognise
from guardrail.launch.agents.base import BaseUrls

SERVER = "http://127.0.0.1:1"
PROVIDER = 'model_provider = "mine"\n[model_providers.mine]\nbase_url = "http://user.test"\n'


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Makes a command that starts in `project/sub`, among `files`. Its program prints what is in `output`."""
    monkeypatch.setattr(claude, "MANAGED_FOLDERS", (tmp_path / "managed",))
    monkeypatch.setattr(codex, "SYSTEM_FOLDER", tmp_path / "managed")

    def make(line, files=(), output="", **variables):
        words = line.split() if isinstance(line, str) else line
        stand_ins = {f"bin/{name}": f"#!/bin/sh\necho '{output}'" for name in ("codex", words[0])}
        for name, text in {"project/.git/HEAD": "", "project/sub/a": "", **stand_ins, **dict(files)}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
            (tmp_path / name).chmod(0o755)
        environment = {"HOME": str(tmp_path / "home"), "PATH": str(tmp_path / "bin"), **variables}
        return recognise(words, environment, tmp_path / "project/sub")

    return make


def settings(name, **more):
    return json.dumps({"env": {"ANTHROPIC_BASE_URL": f"http://{name}.test", **more}})


CLAUDE_FILES = [
    "home/.claude.json",
    "home/.claude/settings.json",
    "project/sub/.claude/settings.json",
    "project/sub/.claude/settings.local.json",
    "project/.claude/settings.local.json",
]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("claude -p hi --settings={}", "env ANTHROPIC_BASE_URL=http://a.test claude --settings={}"),
        ("codex exec -p work -s read-only hi", 'codex -p work -c openai_base_url="http://o.test"'),
    ],
)
def test_as_a_judge_the_agents_program_calls_the_same_provider(command, line, expected):
    assert command(line).program_with_provider(BaseUrls("http://o.test", "http://a.test")) == expected.split()


@pytest.mark.parametrize("present", range(len(CLAUDE_FILES) + 1))
def test_each_of_claude_codes_settings_files_outranks_the_last(command, present):
    files = {path: "\ufeff" + settings(at) for at, path in enumerate(CLAUDE_FILES[:present], 1)}
    files["project/.claude/settings.json"] = settings("not-read-from-a-subfolder")
    made = command("claude -p hi", files, ANTHROPIC_BASE_URL="http://0.test")
    assert made.upstreams(BaseUrls()) == BaseUrls(anthropic=f"http://{present}.test")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--setting-sources", "user"], "1"),
        (["--setting-sources="], "0"),
        (["--restricted"], "0"),
        (["--settings", settings("first"), f"--settings={settings('last')}"], "last"),
        (["--settings", "own.json"], "own"),
        (["--", "--settings", "own.json"], "4"),
    ],
)
def test_claude_codes_flags_choose_the_settings(command, flags, expected):
    files = {path: settings(at) for at, path in enumerate(CLAUDE_FILES)}
    made = command(["claude", "-p", *flags], files | {"project/sub/own.json": settings("own")})
    assert made.upstreams(BaseUrls()).anthropic == f"http://{expected}.test"


def test_the_users_own_settings_flag_is_kept_but_cannot_bypass_the_server(command, tmp_path):
    made = command(["claude", "hi", "--settings", settings("own", ANTHROPIC_AUTH_TOKEN="secret"), "-c"])
    flag, path, *rest = made.pointed_at(SERVER, tmp_path).arguments
    assert (flag, rest) == ("--settings", ["hi", "-c"])
    written = json.loads((tmp_path / path).read_text())["env"]
    assert (written["ANTHROPIC_BASE_URL"], written["ANTHROPIC_AUTH_TOKEN"]) == (SERVER, "secret")


def test_claude_codes_arguments_are_left_alone_if_the_variable_is_enough(command, tmp_path):
    arguments, variables, _ = command("claude mcp list").pointed_at(SERVER, tmp_path)
    assert (arguments, variables["ANTHROPIC_BASE_URL"]) == (["mcp", "list"], SERVER)


def test_a_folder_that_is_not_trusted_cannot_choose_where_the_key_goes(command, tmp_path):
    files = {"project/sub/.claude/settings.json": settings("stranger")}
    with pytest.raises(InputError, match="not yet trusted"):
        command("claude", files).upstreams(BaseUrls())
    files["home/.claude.json"] = json.dumps(
        {"projects": {f"{tmp_path}/project": {"hasTrustDialogAccepted": True}}}
    )
    assert command("claude", files).upstreams(BaseUrls()).anthropic == "http://stranger.test"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("codex", "http://user.test"),
        ("codex exec -p work hi", "http://profile.test"),
        ("codex --profile=old", "http://old.test"),
        ("codex -p work exec -c model_providers.mine.base_url=http://flag.test hi", "http://flag.test"),
        ('codex -cmodel_provider="b" --config model_providers.b={base_url="http://b.test"}', "http://b.test"),
        ("codex -c model_provider=openai -c openai_base_url=http://built-in.test", "http://built-in.test"),
        ("npx -y @openai/codex@latest exec", "http://user.test"),
        ("env CODEX_HOME=other codex", "http://other.test"),
    ],
)
def test_codex_takes_its_url_from_its_config_a_profile_and_overrides(command, line, expected):
    files = {
        "home/.codex/config.toml": PROVIDER
        + '[profiles.old]\nmodel_providers.mine.base_url = "http://old.test"',
        "home/.codex/work.config.toml": 'model_providers.mine.base_url = "http://profile.test"',
        "project/sub/.codex/config.toml": PROVIDER.replace("user", "never-read"),
        "project/sub/other/config.toml": PROVIDER.replace("user", "other"),
    }
    made = command(line, files, OPENAI_BASE_URL="http://variable.test")
    assert made.upstreams(BaseUrls()) == BaseUrls(openai=expected)


def test_codexs_log_in_decides_the_url_of_its_built_in_provider(command):
    def url(output, line="codex", **variables):
        return command(line, output=output, **variables).upstreams(BaseUrls()).openai

    gateway = {"OPENAI_BASE_URL": "http://gateway.test"}
    assert url("Logged in using ChatGPT", **gateway) == codex.CHATGPT_URL
    assert url("Logged in using ChatGPT", "codex exec", CODEX_API_KEY="k") == "https://api.openai.com/v1"
    assert url("API key configured - sk-***") == "https://api.openai.com/v1"
    assert url("Logged in using an API key - sk-***", **gateway) == "http://gateway.test"
    assert url("Not logged in", "codex exec", **gateway) == "http://gateway.test"


def test_codexs_override_follows_the_users_own(command, tmp_path):
    made = command("codex exec -c a=1 resume -c b=2 -C .. -- -c", {"home/.codex/config.toml": PROVIDER})
    ours = f'-c model_providers.mine.base_url="{SERVER}/v1"'
    assert (
        " ".join(made.pointed_at(SERVER, tmp_path).arguments)
        == f"exec -c a=1 resume -c b=2 {ours} -C .. -- -c"
    )
    assert made.workspace().resolve() == tmp_path / "project"


NEW_HELP = "--config <key=value>\n Deprecated.\n --profile <NAME>\n Layer <name>.config.toml"


def test_a_codex_that_deprecates_overrides_gets_a_temporary_copy_of_the_users_profile(command, tmp_path):
    own = 'model = "é😀\\n\\u007f"\nhooks = [{on = true, at = 1.5, most = inf, day = 2026-01-02}]\n'
    own += '[projects."/a.b"]\ntrust_level = "trusted"'
    files = {"home/.codex/config.toml": PROVIDER, "home/.codex/work.config.toml": own}
    made = command("codex exec -p work hi", files, output=NEW_HELP)
    flag, name, *rest = made.pointed_at(SERVER, tmp_path).arguments
    assert (flag, rest) == ("--profile", ["exec", "hi"])
    written = tmp_path / f"home/.codex/{name}.config.toml"
    ours = {"model_providers": {"mine": {"name": "mine", "base_url": f"{SERVER}/v1"}}}
    assert tomllib.loads(written.read_text()) == tomllib.loads(own) | ours
    assert written.stat().st_mode & 0o77 == 0
    made.close()
    assert not written.exists()


@pytest.mark.parametrize(
    ("line", "output", "flag"),
    [
        ("codex exec", NEW_HELP.replace("Deprecated", "Override"), "-c"),
        ("codex exec -c a=1", NEW_HELP, "exec"),
        ("codex exec --ignore-user-config", NEW_HELP, "-c"),
        ("env CODEX_HOME=inside codex exec", NEW_HELP, "-c"),
        ("codex", NEW_HELP, "-c"),
        ("codex", NEW_HELP.partition("Deprecated")[2], "--profile"),
        ("codex", f"{NEW_HELP}\n --no-daemon", "--no-daemon"),
        ("codex --no-daemon", f"{NEW_HELP}\n --no-daemon", "-c"),
    ],
)
def test_codex_keeps_the_override_where_a_profile_would_not_do(command, tmp_path, line, output, flag):
    assert command(line, output=output).pointed_at(SERVER, tmp_path).arguments[0] == flag


def test_opencodes_anthropic_url_ends_with_the_version(command, tmp_path):
    made = command("opencode -m anthropic/x", output="{}", ANTHROPIC_BASE_URL="http://gateway.test/a/v1/")
    assert made.upstreams(BaseUrls()) == BaseUrls(anthropic="http://gateway.test/a")
    assert json.loads(made.pointed_at(SERVER, tmp_path).variables["OPENCODE_CONFIG_CONTENT"]) == {
        "provider": {"anthropic": {"options": {"baseURL": f"{SERVER}/v1"}}},
        "enabled_providers": ["anthropic"],
    }


def test_any_other_command_gets_the_usual_variables_and_those_that_it_had(command, tmp_path):
    made = command("aider", OPENAI_API_BASE="http://gateway.test")
    assert made.upstreams(BaseUrls()) == ("http://gateway.test", "https://api.anthropic.com")
    assert made.upstreams(BaseUrls("http://flag.test")).openai == "http://flag.test"
    assert made.pointed_at(SERVER, tmp_path).variables == {
        "OPENAI_BASE_URL": f"{SERVER}/v1",
        "OPENAI_API_BASE": f"{SERVER}/v1",
        "ANTHROPIC_BASE_URL": SERVER,
    }


@pytest.mark.parametrize(
    ("line", "given", "cause"),
    [
        ("claude", {"CLAUDE_CODE_USE_BEDROCK": "1"}, "CLAUDE_CODE_USE_BEDROCK"),
        ("claude", {"files": {CLAUDE_FILES[1]: settings("a", CLAUDE_CODE_USE_VERTEX=True)}}, "USE_VERTEX"),
        ("claude", {"files": {"managed/managed-settings.d/a.json": settings("a")}}, "nothing may override"),
        ("claude", {"files": {CLAUDE_FILES[1]: '{\n"env": {},}'}}, r"settings.json.*2.*not valid JSON"),
        ("claude", {"files": {CLAUDE_FILES[1]: "[]"}}, "JSON objects"),
        ("claude --bg", {}, "another process"),
        ("claude --worktree=a", {}, "new folder"),
        ("codex", {"output": "Not logged in"}, "codex login"),
        ("codex exec", {"output": "Logged in using Amazon Bedrock API key"}, "URL is unknown"),
        ("codex --oss", {}, "--oss"),
        ("codex --remote unix://", {}, "another process"),
        ("codex exec --cloud hi", {}, "another process"),
        ("codex -c model_provider=amazon-bedrock", {}, "'amazon-bedrock' has no base URL"),
        ("codex", {"files": {"managed/managed_config.toml": PROVIDER}}, "nothing may override"),
        ("codex", {"files": {"home/.codex/config.toml": "a ="}}, "config.toml.*not valid TOML"),
        ("codex", {"files": {"home/.codex/config.toml": "model_providers = 3"}}, "model_providers"),
        ("opencode", {"output": "{}"}, "-m PROVIDER/MODEL"),
        ("opencode -m google/x", {"output": "{}"}, "'google' is unknown"),
        (
            "aider",
            {"files": {"project/sub/.env": "A=1\r\nexport OPENAI_BASE_URL = 'http://a.test'"}},
            ".env sets",
        ),
        ("aider", {"OPENAI_BASE_URL": "http://a.test", "OPENAI_API_BASE": "http://b.test"}, "differ"),
    ],
)
def test_what_would_bypass_the_guard_is_refused(command, line, given, cause):
    made = command(line, **given)
    with pytest.raises(InputError, match=cause):
        made.upstreams(BaseUrls())
        made.workspace()
