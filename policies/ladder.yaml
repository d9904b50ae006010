# As `retry`, but the second attempt goes to a stronger model, which you name in a policy of two lines:
#
#   extends: ladder
#   stronger_model: gpt-5
#
# Known effect: on recorded results, a ladder gains much with a reliable verdict and little with a weak one
# (docs/measurements.md). On three small live models, no ladder beat plain retries of the largest.
# `guardrail tune` finds a ladder from your own runs.
extends: retry
rules:
  - name: still-failing       # replaces the rule of that name in `retry`
    when: {final: true, unsolved: true}
    times: 1
    do:
      - retry: {model: stronger_model}
      - retry                 # reached only while no stronger model is named
