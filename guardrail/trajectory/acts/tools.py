"""Tools that agents commonly have, by name. Case, underscores and hyphens are ignored."""

import re
from functools import lru_cache

from guardrail.trajectory.step import Kind


def _names(text: str) -> frozenset[str]:
    return frozenset(text.replace("_", "").split())


SHELLS = _names(
    "bash sh shell local_shell execute_bash exec_command shell_command run_shell_command run_command"
    " run_shell run_bash execute_command execute_shell run_terminal_cmd run_in_terminal terminal"
    " container.exec write_stdin bash_command run_commands execute_commands run_terminal_command shell_exec"
    " execute_shell_command execute_bash_command execute_terminal_command bash_session monitor"
)
SCRIPTS = _names("python python_repl run_python execute_python execute_ipython_cell run_ipython ipython")
# Their `command` says what they do.
EDITORS = _names("str_replace_editor str_replace_based_edit_tool text_editor file_editor editor")
SUBMITS = _names(
    "finish submit final_answer submit_answer attempt_completion task_done task_complete exit_cost"
    " exit_context exit_error exit_format mark_task_complete submit_and_exit complete_task"
)
WAITS = _names("sleep wait bash_output task_output read_background_output list_background_processes")
# What they return is a person's answer.
QUESTIONS = _names(
    "ask_user_question request_user_input ask_user ask_human ask_question ask_questions ask_followup_question"
    " ask_clarification ask_for_clarification request_clarification clarify question human human_input"
    " human_assistance user_input get_user_input request_human_input message_ask_user"
)

_KINDS: dict[Kind, str] = {
    "read": "read read_file read_text_file read_many_files view view_file view_image open open_file cat goto"
    " scroll_up scroll_down outline_file notebook_read web_fetch retrieve identify_code"
    " read_files fetch_web_content get_internal_docs read_mcp_resource access_mcp_resource"
    # The customer-service tools of tau-bench.
    " get_user_details get_order_details get_product_details get_reservation_details get_flight_status"
    " get_details_by_id get_customer_by_id get_customer_by_phone get_bills_for_customer get_data_usage",
    "search": "grep glob ls find search list_dir list_directory list_files list_files_tree find_file"
    " file_find file_search search_dir search_file search_files search_in_file search_file_content"
    " grep_codebase grep_search codebase_search search_code find_definition web_search google_web_search"
    " search_codebase list_code_definition_names code_search list list_mcp_resources"
    " list_mcp_resource_templates lsp"
    " tool_search search_direct_flight search_onestop_flight list_all_airports list_all_product_types"
    " list_user_reservations find_user_id_by_email find_user_id_by_name_zip",
    "edit": "edit write create insert replace multi_edit notebook_edit write_file write_to_file create_file"
    " edit_file delete_file append_file replace_in_file str_replace search_replace search_and_replace"
    " replace_content insert_lines edit_lines edit_code apply_patch apply_diff undo_edit",
    "test": "run_test run_tests pytest",
    "run": "run_python_file",
    "setup": "install_package",
    "other": "think calculate update_plan todo_write todo_read write_todos task_tracker exit_plan_mode"
    " kill_shell ask_user_question change_agent_state plan_to_code decide_relevance clarify_code_change"
    " enter_plan_mode plan_mode_respond update_topic task_create task_update task_get task_list task_stop"
    " list_agents wait_agent cron_list report_findings get_goal create_goal update_goal curr_time"
    " send_message_to_user_async request_user_input_async deferred_tool_placeholder",
}
KINDS = {name: kind for kind, names in _KINDS.items() for name in _names(names)}
KINDS |= dict.fromkeys(SUBMITS | WAITS, "other")
KNOWN = frozenset(KINDS) | SHELLS | SCRIPTS | EDITORS | QUESTIONS

# A guess at an unknown tool's kind feeds the features. The tool is a barrier all the same.
_VERBS: dict[Kind, str] = {
    "read": "get read view show fetch check lookup describe inspect",
    "search": "search find list grep query",
    "edit": "write edit update modify create delete remove set add book cancel exchange return send toggle",
    "run": "run execute exec",
    "setup": "install",
}
# Tools of well-known agents that can do anything, so that no rollback crosses them.
UNRESTRICTED = (
    *("Task", "Agent", "Skill", "spawn_agent", "invoke_agent", "new_task"),
    *("use_mcp_tool", "browser_action", "computer"),
)
_KIND_OF_VERB = {verb: kind for kind, verbs in _VERBS.items() for verb in verbs.split()}
_FIRST_WORD = re.compile(r"[A-Za-z][a-z]*")
_RUNS = re.compile(r"^run|exec|bash|shell|terminal|command|cmd")
_POLLS = re.compile(
    r"^(?:wait|poll|sleep)|(?:job|task|build|run|deployment|pipeline|command)(?:status|progress)"
)


def bare(name: str) -> str:
    """Without the server or namespace that a host puts before it."""
    return name[-200:].rpartition("__")[2].removeprefix("functions.")


@lru_cache
def key(name: str) -> str:
    return bare(name).lower().replace("_", "").replace("-", "")


def kind_of_helper(name: str, subagent: str | None, result: str) -> Kind | None:
    """The kind of a call to an unrestricted tool that, this time, only searched or loaded instructions."""
    if key(name) in ("agent", "task") and (subagent or "").lower() in ("explore", "plan"):
        return "search"
    if key(name) == "skill" and result.startswith(("Launching skill:", "<skill_content")):
        return "other"
    return None


def guess(name: str) -> Kind:
    word = _FIRST_WORD.match(bare(name))
    return _KIND_OF_VERB.get(word[0].lower(), "other") if word else "other"


@lru_cache
def runs(name: str) -> bool:
    """Whether its `command`, if it has one, is likely to be a shell's."""
    return bool(_RUNS.search(key(name)))


@lru_cache
def polls(name: str) -> bool:
    return key(name) in WAITS or bool(_POLLS.search(key(name)))
