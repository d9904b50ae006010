# Clear away what crowds the context. Edits are rare and permanent, since each costs the prompt cache.
#
# Known effect: none is shown for these rules. On a 1.7B model and short tasks, dropping dead ends on the
# alarm saved a few tokens and did not change success measurably (docs/measurements.md).
rules:
  - name: stuck
    when: {loop: true}
    times: 2
    do: {edit_context: {drop_repeats: true, restate_task: true, keep_last: 1}}
  - name: drowning
    when: {wasted_orientation: true}
    cooldown: 15
    do: {edit_context: {mask_outputs: true, drop_repeats: true, restate_task: true, keep_last: 8}}
  - name: at-risk
    when: {alarm: true, step: {above: 5}}
    times: 1
    # A model of yours can summarise the old steps:  summarise: "openai:NAME"
    do: {edit_context: {mask_outputs: true, drop_dead_ends: true, restate_task: true, keep_last: 4}}
