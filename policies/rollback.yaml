# Take messages and files back to before a symptom, with a note of what was tried. On the alarm, start again.
# Needs `workspace=`. `guardrail undo` brings back whatever a rollback replaced.
#
# Known effect: on a 1.7B model and short tasks, starting again helped with no note, and not clearly with
# one. On recorded coding runs, a restart on the alarm changed neither success nor cost measurably
# (docs/measurements.md). The rules on symptoms are not measured.

# With a check, `good` is the latest checkpoint where it passed:
# check: python -m pytest -q
# Nothing rolls back across these, nor across a tool whose kind is unknown:
# irreversible: [send_email]
# tools: {lookup: read}
rules:
  - name: stuck
    when: {loop: true}
    cooldown: 2
    do:                       # a list escalates, and its last action repeats
      - nudge
      - rollback: {to: good}
  - name: thrashing
    when: {edit_thrash: true}
    times: 1
    do: {rollback: {to: good}}
  - name: at-risk
    when:
      alarm: true
      step: {above: 5}
      any: [{final: false}, {edits: {above: 0}}]    # an answer that changed no file stands
    times: 1
    do:
      - rollback: {to: start, note: false}    # with a check, `to: good` spares work that passes it
      - nudge                 # reached only if the rollback is held back
