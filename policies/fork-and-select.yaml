# Make several attempts, and keep the best. The attempt so far competes too.
# Needs `workspace=`. `guardrail undo` brings back whatever a fork replaced.
#
# Known effect: on a 1.7B model and short tasks, a fork like that of `at-risk`, with a check, raised success
# as much as plain retries did. On recorded runs with no check, the best of three gained too little to tell
# from none, for nearly three times the tokens (docs/measurements.md). `stuck` is not measured.

# Give a check if you have tests; without one, only agreement chooses:
# check: python -m pytest -q
budget: {interventions: 3, extra_steps: 80}   # extra steps are those of the attempts that lose
rules:
  - name: stuck
    when: {loop: true}
    cooldown: 2
    do:
      - nudge
      - fork: {branches: 2, from: good, steps: 10}
  - name: at-risk
    when:
      alarm: true
      step: {above: 5}
      any: [{final: false}, {edits: {above: 0}}]    # an answer that changed no file stands
    times: 1
    do:
      - fork:
          branches: 3
          from: start         # or good, here, or a number of steps back
          note: false         # a small model did better when told nothing of its failed attempt
          steps: end          # or a number, after which the best branch so far goes on
          select: [check, agreement]
      - nudge                 # reached only if the fork is held back
