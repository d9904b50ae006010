# Run the project's tests at a final answer, and send back a regression, or failing or untested work, once.
# Needs `workspace=`. It never changes a file, and nudges as `default` does.
#
# Known effect: the share of real patches that `regression` turns down is in docs/measurements.md. Whether
# an agent does better when it is told has not been measured. Compare it with `guardrail ab`.
extends: default
check: auto                   # or your own test command
rules:
  - name: stopped-short       # "I'll apply the fix now.", and no call
    when: {promised_more: true}
    cooldown: 0
    times: 2
    do: nudge
  - name: broke-tests         # the agent may fix its change, update the test, or say why the test is outdated
    when: {final: true, any: [{regression: true}, {added_test_fails: true}]}
    times: 1
    do: nudge
  - name: unverified          # by the agent's own test runs
    when: {final: true, sent_back: 0, any: [{failing_at_finish: true}, {untested_edits: true}]}
    do: nudge
