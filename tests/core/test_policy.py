import json

import pytest
import yaml

from guardrail import Guard, InputError, Policy
from guardrail.rules.policy import presets

FULL = """\
classifier: default
false_alarms: 10%
check: pytest -x
tools: {fetch_order: read}
irreversible: [refund]
budget: {interventions: 4, extra_steps: 40}
rules:
  - name: circles
    when: {loop: true}
    cooldown: 1
    do:
      - nudge: "{last_call} again, {repeats} times: {{why}}?"
      - rollback: {to: 3}
      - stop
  - when: {risk: {above: 80%}, step: {above: 9}}
    do: {fork: {from: start, steps: end, select: [check, shortest]}}
"""


def load(tmp_path, content):
    (file := tmp_path / "mine.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return Policy.load(file)


@pytest.mark.parametrize("name", presets())
def test_each_preset_says_what_is_known_of_it_and_most_act_on_alarm_and_symptoms(name):
    tested = {signal for rule in Guard(name).policy.rules for signal in rule.when}
    assert "# Known effect: " in presets()[name].read_text()
    assert ({"alarm", "loop"} <= tested) == (name not in ("observe", "save-tokens"))


def test_default_only_nudges_and_acts_on_alarm_once_and_not_early():
    policy = Policy.load("default")
    (alarm,) = (rule for rule in policy.rules if "alarm" in rule.when)
    assert ({action.name for _, action in policy.actions()}, alarm.times) == ({"nudge"}, 1)
    assert not alarm.when["step"].holds(3)


@pytest.mark.parametrize(
    "variant",
    [
        FULL.replace("\n", "\r\n"),
        b"\xef\xbb\xbf" + FULL.encode(),
        FULL.encode("utf-16"),
        f"---\n{FULL.rstrip()}",
        FULL.replace("10%", "0.1").replace("80%", "'0.8'"),
        FULL.replace("true", "yes"),
        FULL.replace("true", '"true"').replace("[refund]", "refund"),
        json.dumps(yaml.safe_load(FULL)),
    ],
    ids=range(8),
)
def test_a_policy_as_people_save_or_type_it_is_the_same_policy(tmp_path, variant):
    assert load(tmp_path, variant) == load(tmp_path, FULL)


@pytest.mark.parametrize(
    ("right", "wrong", "line", "cause"),
    [
        ("false_alarms", "false_alarm", 2, "did you mean 'false_alarms'"),
        ("10%", "10", 2, "less than"),
        ("classifier: default", "classifier: defualt", 1, "did you mean 'default'"),
        (": read", ": raed", 4, "did you mean 'read'"),
        ("loop", "lop", 9, "did you mean 'loop'"),
        ("loop: true", "loop: 3", 9, "true or false"),
        ("cooldown: 1", "cooldwn: 1", 10, "did you mean 'cooldown'"),
        ("cooldown: 1", "cooldown: -1", 10, "greater than or equal to 0"),
        ("cooldown: 1", "name: again", 10, "is repeated"),
        ("    cooldown", "\tcooldown", 10, "a tab"),
        ("cooldown: 1", "cooldown:\xa01", 11, "no-break space"),
        ("cooldown: 1", "cooldown:", 10, "has no value"),
        ("{repeats}", "{repeat}", 12, "did you mean 'repeats'"),
        ("{repeats}", "{risk.__class__}", 12, "unknown placeholder"),
        ("{repeats}", "{repeats!r}", 12, "plain name"),
        ("rollback", "rolback", 13, "did you mean 'rollback'"),
        ("to: 3", "to: god", 13, "did you mean 'good'"),
        ("- stop", "- stpo", 14, "did you mean 'stop'"),
        ("above: 80%", "above: 80", 15, "between 0 and 1"),
        ("above: 9", "abov: 9", 15, "did you mean 'above'"),
        ("{above: 9}", "'> 9'", 15, "no expressions"),
        ("shortest", "shortst", 16, "did you mean 'shortest'"),
        ("shortest", "judge", 16, "needs `judge: MODEL`"),
        ("check: pytest -x", "check: !!python/object/apply:os.system [ls]", 3, "constructor"),
        ("classifier: default", "format: 2", 1, "needs a newer guardrail"),
    ],
)
def test_a_wrong_policy_is_refused_with_file_line_and_cause(tmp_path, right, wrong, line, cause):
    with pytest.raises(InputError) as refusal:
        load(tmp_path, FULL.replace(right, wrong))
    assert str(refusal.value).startswith(f"{tmp_path / 'mine.yaml'}:{line}: ")
    assert cause in str(refusal.value)


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))


@pytest.mark.parametrize(
    "content", [ALIASES, "a: &a [*a]", "rules: " + "[" * 9999, "#" * 2_000_000], ids=range(4)
)
def test_input_past_a_limit_is_refused(tmp_path, content):
    with pytest.raises(InputError, match="the limit of"):
        load(tmp_path, content)


def test_an_empty_policy_only_watches(tmp_path):
    assert load(tmp_path, "# nothing yet\n").rules == ()


def test_a_classifier_is_found_beside_the_policy(tmp_path, monkeypatch):
    (tmp_path / "own.json").write_bytes(
        (presets()["default"].parents[1] / "classifiers/default.json").read_bytes()
    )
    monkeypatch.chdir("/")
    assert load(tmp_path, "classifier: own.json").classifier == str(tmp_path / "own.json")


def test_the_command_line_checks_lists_and_describes_policies(tmp_path, cli):
    (file := tmp_path / "p.yaml").write_text(FULL.replace("loop", "lop"))
    wrong = cli("policy", "check", file)
    assert (wrong.returncode, wrong.stdout, wrong.stderr.count("\n")) == (2, "", 1)
    assert wrong.stderr.startswith(f"{file}:9: ")
    assert "stuck: loop -> nudge, then rollback" in cli("policy", "check", "rollback").stdout
    assert "fork-and-select" in json.loads(cli("policy", "list", "--json").stdout)["presets"]


def test_the_command_line_names_a_judge_or_check_that_no_rule_asks(tmp_path, cli):
    (file := tmp_path / "p.yaml").write_text("extends: retry\njudge: openai:gpt-5-mini\n")
    shown = cli("policy", "check", file).stdout
    assert "Its judge sends no work back, since no rule tests a verdict such as `rejected`." in shown
    assert "Its check" not in shown


def test_the_schema_accepts_what_the_loader_does(cli):
    import jsonschema

    schema = json.loads(cli("policy", "schema").stdout)
    for text in (FULL, *(path.read_text() for path in presets().values())):
        jsonschema.validate(yaml.safe_load(text), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(FULL.replace("cooldown", "cooldwn")), schema)


@pytest.mark.parametrize(
    ("line", "key", "meant"),
    [
        ("irreversible: refund, send_email", "irreversible", ("refund", "send_email")),
        ("irreversible: refund send_email", "irreversible", ("refund", "send_email")),
        ("irreversible:\n- refund, send_email", "irreversible", ("refund", "send_email")),
        ("ignore: data/, logs/", "ignore", ("data/", "logs/")),
        ("ignore: data/ logs/ *.log", "ignore", ("data/", "logs/", "*.log")),
        ("ignore: |\n  data/\n  my notes.txt\n", "ignore", ("data/", "my notes.txt")),
        ("ignore: ['a,b.txt']", "ignore", ("a,b.txt",)),
        ("protect: golden/,fixtures/", "protect", ("golden/", "fixtures/")),
        ("tools:\n  find, list: read", "tools", {"find": "read", "list": "read"}),
        ("max_file_size: 1.5m", "max_file_size", 1_500_000),
    ],
)
def test_lists_and_numbers_work_as_meant(tmp_path, line, key, meant):
    assert getattr(load(tmp_path, line), key) == meant


@pytest.mark.parametrize(
    ("when", "below", "reached"),
    [
        ("tokens: 2000", 1999, 2000),
        ("tokens: 200k", 199_999, 250_000),
        ("context_tokens: 2M", 1_999_999, 2_000_001),
        ("tokens: '2,000,000'", 1_999_999, 2_000_001),
        ("risk: 30%", 0.29, 0.5),
        ("elapsed: 1", 0.5, 3),
    ],
)
def test_a_bare_amount_means_at_least(tmp_path, when, below, reached):
    (test,) = load(tmp_path, f"rules: [{{when: {{{when}}}, do: stop}}]").rules[0].when.values()
    assert (test.holds(below), test.holds(reached)) == (False, True)


@pytest.mark.parametrize(
    ("content", "fix"),
    [
        ("files: no", "write `files: none`"),
        ("ignore: [*.log]", 'in quotes: "*.log"'),
        ("ignore:\n- **/build", 'in quotes: "**/build"'),
        ("ignore:\n- !.env", 'in quotes: "!.env"'),
        ("check: ! grep TODO a.py", 'in quotes: "! grep TODO a.py"'),
        ("rules: [{when: {tests: failing}, do: stop}]", "unknown signal 'tests'"),
        ("rules: [{when: {any: [{lop: true}]}, do: stop}]", "unknown signal 'lop'"),
        ("rules: [{when: {any: {loop: true}}, do: stop}]", "`any` takes a list"),
        ("rules: [{when: {elapsed: 30m}, do: stop}]", "minutes or millions"),
        ("rules:\n- do: stop\n  when:\n    risk: 0,300", "valid number"),
    ],
)
def test_yaml_that_cannot_work_gets_a_message_that_shows_the_fix(tmp_path, content, fix):
    with pytest.raises(InputError) as refusal:
        load(tmp_path, content)
    assert fix in str(refusal.value)


def test_a_comma_in_a_number_inside_braces_is_named_as_the_cause(tmp_path):
    (tmp_path / "policy.yaml").write_text("name: mine\nlimits: {tokens: 200,000}\n")
    with pytest.raises(InputError, match=r"policy.yaml:2: a comma .* write 200000"):
        Policy.load(tmp_path / "policy.yaml")
