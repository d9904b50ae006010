# As `verify`. If the tests still fail after that, start again once, and keep the better attempt.
# Needs `workspace=`. `guardrail undo` brings back whatever a retry replaced.
#
# Known effect: on small models and short tasks, starting again on a failed check raised success
# (docs/measurements.md). These rules as a whole have not been measured. Compare them with `guardrail ab`.
extends: default
self_calibrate: true          # with `journal=`, the alarm's threshold follows your model's own runs

# The tests run code that the agent wrote, with your rights, outside the agent's own sandbox and permission
# prompts. `check_sandbox: true` isolates them. If some tests fail for reasons of their own, give a command
# that leaves them out: otherwise every task is tried twice.
check: auto
budget: {interventions: 8, extra_steps: 300}
rules:
  - name: stopped-short       # "I'll apply the fix now.", and no call
    when: {promised_more: true}
    cooldown: 0
    times: 2
    do: nudge
  - name: broke-tests         # a regression is sent back, and is by itself no reason to start again
    when: {final: true, regression: true}
    times: 1
    do: nudge
  - name: unverified
    when:
      final: true
      sent_back: 0
      any: [{failing_at_finish: true}, {untested_edits: true}, {check_passes: false}]
    do: nudge
  - name: still-failing
    when: {final: true, check_passes: false}
    times: 1
    do: retry
