# When an answer breaks a test or adds one that fails, send it back once. It is the default of `guardrail launch`.
# Needs `workspace=`. It never undoes any work, and nudges as `default` does.
#
# Tests that failed at the start do not count.
#
# Known effect: the share of real patches that `regression` turns down is in docs/measurements.md. Whether
# an agent does better when it is told has not been measured. Compare it with `guardrail ab`.
extends: default
check: auto                   # or your own test command
rules:
  - name: broke-tests         # the agent may fix its change, update the test, or say why the test is outdated
    when: {final: true, any: [{regression: true}, {added_test_fails: true}]}
    times: 1
    do: nudge
