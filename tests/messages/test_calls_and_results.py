import base64
import io
import json
import random

import pytest
from PIL import Image
from scripts import DIALECTS, TASK, bash, guard_with, made, rule

from guardrail import Guard
from guardrail.testing import ScriptedModel, call
from guardrail.trajectory.messages import parse_message
from guardrail.trajectory.split import to_steps

TO_START = {"rollback": {"to": "start"}}
MASK_ALL = {"edit_context": {"keep_last": 0}}
ANSWER = "Keep the old column names, never drop the orders table, and migrate on Friday evening only, please."


def hosted(api, name):
    if api == "responses":
        return {"type": "mcp_call", "id": "m", "name": name, "arguments": '{"path": "a"}', "output": "ok"}
    use = {"type": "mcp_tool_use", "id": "m", "name": name, "input": {"path": "a"}}
    return {"role": "assistant", "content": [use, {"type": "mcp_tool_result", "tool_use_id": "m"}]}


@pytest.mark.parametrize("api", ["responses", "anthropic"])
@pytest.mark.parametrize(
    ("name", "policy", "crosses"),
    [
        ("send_email", {"irreversible": ["send_email"], "tools": {"send_email": "other"}}, False),
        ("send_email", {}, False),
        ("write_file", {}, False),
        ("read_file", {}, True),
        ("weather", {"tools": {"weather": "read"}}, True),
    ],
)
def test_a_call_that_the_provider_ran_is_a_barrier_unless_it_is_harmless(api, name, policy, crosses):
    run = guard_with(rule({"step": 1}, TO_START), files="none", **policy).watch()
    run.step([TASK, hosted(api, name)])
    assert (bool(run.interventions), run.done) == (crosses, not crosses)


def test_a_hosted_shell_and_its_output_are_part_of_the_reply_and_edit_none_of_our_files():
    remote = {"environment": {"type": "container_reference", "container_id": "c"}}
    shell = {"type": "shell_call", "call_id": "k", "action": {"commands": ["echo 1 > a.py"]}, **remote}
    output = {"type": "shell_call_output", "call_id": "k", "output": [{"stdout": "1", "stderr": ""}]}
    (step,) = to_steps([TASK, shell, output, {"type": "message", "role": "assistant", "content": "Done."}])
    (ran,) = step.calls
    assert (step.final, ran.hosted, ran.result, ran.edited) == (True, True, "1", ())
    assert ran.side_effect == "run by the provider"


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("action", [TO_START, MASK_ALL], ids=["rollback", "mask"])
@pytest.mark.parametrize("tool", ["AskUserQuestion", "request_user_input", "mcp__ui__ask_user", "confirm"])
def test_a_persons_answer_to_a_question_tool_stays(dialect, action, tool):
    guard = guard_with(rule({"step": 3}, action), files="none", tools={"confirm": "question"})
    model = ScriptedModel([bash("cat a"), call(tool, question="How?"), bash("cat b")], dialect)
    run, messages = guard.watch(), [TASK]
    for _ in range(3):
        messages = run.step(
            messages + model.step(messages, lambda name, _: ANSWER if name == tool else "x " * 99)
        )
    assert len(made(run)) == 1
    assert ANSWER in json.dumps(messages)


def picture(seed, size=(64, 48), form="PNG", **options):
    file = io.BytesIO()
    Image.new("RGB", size, (seed * 40, 0, 0)).save(file, form, **options)
    return base64.b64encode(file.getvalue()).decode()


def screenshot_step(form, number, data):
    own, url = f"call_{number}", f"data:image/png;base64,{data}"
    if form == "anthropic":
        image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
        return [
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": own, "name": "scroll", "input": {}}],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": own, "content": [image]}]},
        ]
    if form == "computer":
        output = {"type": "computer_screenshot", "image_url": url}
        return [
            {"type": "computer_call", "call_id": own, "action": {"type": "scroll"}},
            {"type": "computer_call_output", "call_id": own, "output": output},
        ]
    if form == "responses":
        return [
            {"type": "function_call", "call_id": own, "name": "scroll", "arguments": "{}"},
            {
                "type": "function_call_output",
                "call_id": own,
                "output": [{"type": "input_image", "image_url": url}],
            },
        ]
    calls = [{"id": own, "type": "function", "function": {"name": "scroll", "arguments": "{}"}}]
    reply, image = (
        {"role": "assistant", "tool_calls": calls},
        [{"type": "image_url", "image_url": {"url": url}}],
    )
    if form == "chat":
        return [reply, {"role": "tool", "tool_call_id": own, "content": image}]
    return [reply, {"role": "tool", "tool_call_id": own, "content": "ok"}, {"role": "user", "content": image}]


FORMS = ["anthropic", "computer", "responses", "chat"]


def watch_screenshots(guard, form, pictures):
    run, messages = guard.watch(), [TASK]
    for number, data in enumerate(pictures):
        messages = run.step(messages + screenshot_step(form, number, data))
    return run, messages


@pytest.mark.parametrize("form", [*FORMS, "chat, in a user message"])
def test_only_equal_screenshots_make_a_loop(form):
    moving, _ = watch_screenshots(Guard("observe"), form, [picture(seed) for seed in range(5)])
    stuck, _ = watch_screenshots(Guard("observe"), form, [picture(0)] * 5)
    assert ("loop" in moving.reading.symptoms, "loop" in stuck.reading.symptoms) == (False, True)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("PNG", {}),
        ("JPEG", {}),
        ("GIF", {}),
        ("WEBP", {}),
        ("WEBP", {"lossless": True}),
        ("WEBP", {"exif": b"x"}),
    ],
)
@pytest.mark.parametrize(("form", "tokens"), [("anthropic", 410), ("computer", 300), ("chat", 300)])
def test_an_image_is_sized_as_its_provider_does(form, tokens, kind, options):
    _, result = screenshot_step(form, 0, picture(1, (640, 480), kind, **options))
    assert parse_message(result).attached == 4 * tokens


@pytest.mark.parametrize("form", FORMS)
def test_save_tokens_masks_screenshots_whose_size_cannot_be_read(form):
    noise = [base64.b64encode(random.Random(seed).randbytes(9000)).decode() for seed in range(24)]
    run, messages = watch_screenshots(Guard("save-tokens"), form, noise)
    assert made(run) == [(22, "edit_context")]  # 22 times 1,300 tokens pass the preset's 28,000
    assert [data in json.dumps(messages) for data in noise] == [False] * 16 + [True] * 8


def shell_step(*outputs):
    return [
        {"type": "shell_call", "call_id": "k", "action": {"commands": ["make"]}},
        {"type": "shell_call_output", "call_id": "k", "output": list(outputs)},
    ]


def exited(code, stdout="", stderr=""):
    return {"stdout": stdout, "stderr": stderr, "outcome": {"type": "exit", "exit_code": code}}


@pytest.mark.parametrize(
    ("outputs", "result", "failed"),
    [
        ([exited(0, "built", "1 warning")], "built\n1 warning", False),
        (
            [exited(0, "one"), exited(2, "two", "no target")],
            "Exit code: 2\nOutput:\none\ntwo\nno target",
            True,
        ),
        (
            [{"stdout": "so far", "stderr": "", "outcome": {"type": "timeout"}}],
            "Command timed out\nso far",
            True,
        ),
    ],
)
def test_a_shell_result_keeps_its_exit_code_time_out_and_standard_error(outputs, result, failed):
    (ran,) = to_steps([TASK, *shell_step(*outputs)])[0].calls
    assert (ran.result, ran.failed) == (result, failed)


def test_a_masked_shell_result_keeps_its_form():
    run = guard_with(rule({"step": 1}, MASK_ALL)).watch()
    messages = run.step([TASK, *shell_step(exited(2, "line\n" * 99, "no target"))])
    assert messages[1:] == shell_step(exited(2, "[guardrail] Old output removed to save space.", "no target"))


def test_a_hosted_command_keeps_its_return_code():
    use = {"type": "server_tool_use", "id": "s", "name": "bash_code_execution", "input": {"command": "make"}}
    content = {"type": "bash_code_execution_result", "stdout": "", "stderr": "no target", "return_code": 2}
    result = {"type": "bash_code_execution_tool_result", "tool_use_id": "s", "content": content}
    (ran,) = to_steps([TASK, {"role": "assistant", "content": [use, result]}])[0].calls
    assert (ran.result, ran.failed) == ("Exit code: 2\nOutput:\nno target", True)


def test_a_fenced_command_after_a_hosted_search_is_still_a_call():
    reply = hosted("anthropic", "web_search")
    reply["content"].append({"type": "text", "text": "```bash\nls\n```"})
    (step,) = to_steps([TASK, reply, {"role": "user", "content": "a.txt"}])
    assert ([ran.name for ran in step.calls], step.final) == (["web_search", "bash"], False)
