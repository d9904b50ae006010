"""Commands whose effect lies beyond the files, where no rollback can undo it."""

import re

from guardrail.trajectory.acts.act import names
from guardrail.trajectory.acts.shell import operands

_RELEASES = "publish unpublish deploy release upload"
# Programs, and the words among their first operands that make them act on the world.
_VERBS = {
    program: frozenset(verbs.split())
    for programs, verbs in {
        "npm yarn pnpm bun lerna changeset vsce jsr deno": f"{_RELEASES} deprecate dist-tag owner",
        "twine poetry uv flit hatch pdm rye maturin setup.py anaconda hf huggingface-cli": _RELEASES,
        "make gmake just task rake mvn mvnw gradle gradlew sbt mix goreleaser": f"{_RELEASES} push",
        "cargo gem nuget dotnet pod hg dvc git-lfs": "publish yank push",
        "docker podman buildah docker-compose crane oras": "push",
        "svn": "commit ci import",
        "kubectl oc": "apply create delete patch replace scale edit drain cordon label annotate set run exec"
        " restart undo expose taint cp",
        "helm": "install upgrade uninstall delete rollback push",
        "terraform tofu terragrunt pulumi cdk sam serverless sls": "apply destroy up import deploy remove",
        "vercel netlify fly flyctl firebase wrangler heroku railway supabase": f"{_RELEASES} up push destroy",
        "gsutil rclone s3cmd": "cp mv rm rsync sync copy move delete purge put del mb rb",
        "systemctl service": "start stop restart reload enable disable",
        "redis-cli": "set del flushall flushdb hset lpush rpush publish incr expire",
        "http https xh": "post put patch delete",
    }.items()
    for program in programs.split()
}
_MANY_TASKS = names("make gmake just task rake mvn mvnw gradle gradlew sbt setup.py")
_HARMLESS = names("install add remove get describe logs test view info build")
_JOINT = re.compile(r":|(?<=[a-z])(?=[A-Z])")
_ALWAYS = names(
    "ssh sftp ftp mail mailx sendmail mutt msmtp swaks ansible-playbook semantic-release release-it gh-pages"
    " sbatch qsub shutdown reboot"
)
_CLOUDS = frozenset(("gh", "glab", "aws", "gcloud", "az", "doctl"))  # too many verbs: all act but these
_LOOKS = re.compile(
    r"(?:list|describe|get|show|view|status|diff|checks|search|clone|checkout|download|watch|ls|help|version"
    r"|info|logs|tail|read|head|query|scan|wait)(?:-[\w-]{0,60})?"
)
_DATABASES = frozenset(("psql", "mysql", "mariadb", "mongo", "mongosh", "sqlcmd", "clickhouse-client"))
_WRITES_ROWS = re.compile(r"\b(?:insert|update|delete|drop|alter|create|truncate|grant)(?:One|Many)?\b", re.I)
_SENDS = re.compile(r"-[sSLkvif]{0,6}[dFT]|--(?:data|form|json|upload-file|post-|body-)")
_METHOD = re.compile(r"(?:^| )(?:-[a-zA-Z]{0,6}X ?|--request[ =]|--method[ =])(\w{1,10})")
_REMOTE = re.compile(r"[\w.@-]{2,200}:")
_SCRIPT = re.compile(r"(?:deploy|publish|release)(?:[_-]\w{1,20})?(?:\.(?:sh|py|js|ts))?")
_DRY = frozenset(
    ("--dry-run", "--dryrun", "--dry-run=client", "--dry-run=server", "--dry-run=true", "--help")
)
_VALUED = (
    "-C -c -n -f -w -m -p -R --git-dir --work-tree --namespace --context --kubeconfig --filter --prefix --cwd"
    " --profile --region --project --repo --registry"
)
_KNOWN = frozenset((*_VERBS, *_ALWAYS, *_CLOUDS, *_DATABASES, "git", "curl", "wget", "scp", "rsync"))


def side_effect(program: str, arguments: list[str], stdin: str | None) -> str | None:
    """A few words from a fixed list that name the effect, such as "git push"."""
    if program not in _KNOWN:
        return "a release script" if _SCRIPT.fullmatch(program) and _DRY.isdisjoint(arguments) else None
    if not _DRY.isdisjoint(arguments):
        return None
    words = operands(arguments, _VALUED)
    if program == "git":
        return _git(words, arguments)
    if program in ("curl", "wget") or (program in ("gh", "glab") and words[:1] == ["api"]):
        return f"{program} sending data" if _sends(program, arguments) else None
    if program in ("scp", "rsync"):
        return f"{program} to another machine" if any(map(_REMOTE.match, words[1:])) else None
    if program in _DATABASES:
        unseen = "-f" in arguments or (stdin is None and not {"-c", "-e", "--eval"} & {*arguments})
        writes = unseen or any(map(_WRITES_ROWS.search, [*arguments, stdin or ""]))
        return f"{program} writing" if writes and not {"--version", "-l"} & {*arguments} else None
    if program in _CLOUDS:
        verbs = words[: 4 if program in ("gcloud", "az", "doctl") else 2]
        return f"{program} changing something" if words and not any(map(_LOOKS.fullmatch, verbs)) else None
    if program in _ALWAYS or "--push" in arguments or (program == "vercel" and not words):
        return program
    return _verb(program, words)


def _git(words: list[str], arguments: list[str]) -> str | None:
    verb = " ".join(words[: 2 if words[:1] in (["svn"], ["lfs"], ["subtree"], ["p4"]) else 1])
    acts = verb in ("push", "send-email", "svn dcommit", "lfs push", "subtree push", "p4 submit")
    return f"git {verb}" if acts and "-n" not in arguments else None


def _verb(program: str, words: list[str]) -> str | None:
    if words and words[0] in _HARMLESS - _VERBS[program] and program not in _MANY_TASKS:
        return None  # what follows is the name of a package or a test
    for word in words[:4]:
        # `deploy:prod` and `publishToSonatype` hold their verb; `assembleRelease` releases nothing.
        if not (word.startswith(("assemble", "test", "build")) or word.endswith("Local")):
            for verb in map(str.lower, _JOINT.split(word[:80])):
                if verb in _VERBS[program]:
                    return f"{program} {verb}"
    return None


def _sends(program: str, arguments: list[str]) -> bool:
    if method := _METHOD.search(" ".join(arguments)):
        return method[1].upper() not in ("GET", "HEAD", "OPTIONS")
    if program in ("gh", "glab"):
        return not {"-f", "-F", "--field", "--raw-field", "--input"}.isdisjoint(arguments)
    options = [word for word in arguments if program == "curl" or word.startswith("--")]
    return any(map(_SENDS.match, options)) and not {"-G", "--get"} & {*arguments}
