# Stop paying for runs that look lost. A false alarm here costs a run that would have passed. The alarm
# sets its own threshold after 19 runs. To set it sooner: `guardrail calibrate RUNS --out mine.json`.
#
# Known effect: on recorded coding runs it traded success for tokens at about the rate of a plain step
# limit. On agents that it was not calibrated for, it stopped more than twice the share of passing runs
# asked for (docs/measurements.md). Try it on your own logs with `guardrail ab --recorded`.

# classifier: mine.json
false_alarms: 5%              # the share of passing runs in which `alarm` may ever turn true
rules:
  - name: stuck
    when: {loop: true, repeated_calls: {above: 4}}
    do: stop
  - name: at-risk
    when: {alarm: true, final: false}
    # To end on an ordinary reply:  stop: {reply: "I could not finish this."}
    do: stop
