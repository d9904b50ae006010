# When an answer breaks tests that passed before, send it back once. If they are still broken, undo the attempt
# and start again, once, with a note of what went wrong. It is the default of `guardrail launch`.
# Needs `workspace=`. `guardrail undo` brings back whatever a retry replaced. It also nudges as `default` does.
#
# Tests that failed at the start do not count, and a turn that changes no file runs no test.
#
# Known effect: the share of real patches that `regression` turns down is in docs/verdicts.md. These rules as a
# whole have not been measured. Compare them with `guardrail ab`.
extends: default

# The tests run code that the agent wrote, with your rights, outside the agent's own sandbox and permission
# prompts. `check_sandbox: true` isolates them. Put your own test command in place of `auto` if you like.
check: auto
budget: {interventions: 8, extra_steps: 300}
rules:
  - name: broke-tests         # the agent may fix its change, update the test, or say why the test is outdated
    when: {final: true, regression: true}
    times: 1
    do: nudge
  - name: still-broken        # an agent that has updated the tests, so that they pass, keeps its work
    when: {final: true, regression: true, check_passes: false}
    times: 1
    do: {retry: {note: true}}
