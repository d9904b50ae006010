# As `verify`. If the tests still fail after that, start again once, and keep the better attempt.
# A test that already failed counts only if the request is about it.
# Needs `workspace=`. `guardrail undo` brings back whatever a retry replaced.
#
# Known effect: on small models and short tasks, starting again on a failed check raised success
# (docs/measurements.md). These rules as a whole have not been measured. Compare them with `guardrail ab`.
extends: default
check: auto                   # or your own test command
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
      any: [{failing_at_finish: true}, {untested_edits: true}, {unsolved: true}]
    do: nudge
  - name: still-failing
    when: {final: true, unsolved: true}
    times: 1
    do: retry
