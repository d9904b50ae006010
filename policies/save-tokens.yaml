# Mask old tool outputs once the context is large. Each edit forfeits the prompt cache after it, so it
# waits until there is much to free.
#
# Known effect: on recorded coding runs it would cut the cost of input in long runs, and far less under
# prompt caching (docs/measurements.md). Its effect on success is not measured.
budget: {interventions: 20}
rules:
  - name: large-context
    when: {context_tokens: {above: 28000}}
    cooldown: 10
    do: {edit_context: {mask_outputs: true, keep_last: 6, min_tokens: 8000}}
