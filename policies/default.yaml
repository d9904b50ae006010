# Nudges only. It never touches a file, never edits history, and never stops a run.
#
# Known effect: none is shown for these rules. On a 1.7B model and short tasks, a nudge on the alarm did no
# harm and gained too little to tell from none (docs/measurements.md). Compare it with `guardrail ab`.
rules:                        # the first rule that matches acts; one action a step
  - name: broken-reply        # an empty or cut-off reply, or a tool call stranded in the text
    when: {broken_reply: true}
    cooldown: 0
    times: 2
    do: nudge                 # with no text, a nudge says what the rule saw
  - name: stuck
    when: {loop: true}
    times: 2
    do: nudge
  - name: erring
    when: {error_streak: true, loop: false}
    times: 1
    do: nudge
  - name: at-risk             # once, and not in the first steps, where intervening does most harm
    when: {alarm: true, step: {above: 5}, final: false}
    times: 1
    do: nudge
