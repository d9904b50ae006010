# A nudge for each kind of trouble, and a final answer sent back when nothing has tested it.
#
# Known effect: none is shown for these rules. On a 1.7B model and short tasks, a nudge on the alarm did no
# harm and gained too little to tell from none (docs/measurements.md). Compare it with `guardrail ab`.
rules:
  - name: broken-reply
    when: {broken_reply: true}
    cooldown: 0               # executed steps before the rule may act again; 5 by default
    times: 2
    do: nudge
  - name: stuck
    when: {loop: true}
    cooldown: 2
    do:                       # a list escalates: the first time, the second time, ...
      - nudge
      - nudge: "You have now run {last_call} {repeats} times with the same result. What would tell you something new?"
  - name: stopped-short       # "I'll apply the fix now.", and no call
    when: {promised_more: true}
    cooldown: 0
    times: 2
    do: nudge
  - name: unverified
    when: {final: true, untested_edits: true}
    times: 1
    do: nudge
  - name: still-failing
    when: {final: true, failing_at_finish: true}
    times: 1
    do: nudge
  - name: erring
    when: {error_streak: true, loop: false}
    do: nudge
  - name: thrashing
    when: {edit_thrash: true}
    do: nudge
  - name: at-risk
    when: {alarm: true, step: {above: 3}}
    cooldown: 10
    times: 2
    # A model of yours can write the text instead:  nudge: {advisor: "openai:NAME"}
    do: nudge
