# For an agent that calls tools of its own and changes no files, such as a support agent. It only nudges.
# Extend it to declare your `tools` and to add a `judge`: see docs/no-files.md.
#
# Known effect: none is shown. Compare it with `guardrail ab`.
extends: default
files: none                   # so a retry or a rollback needs no workspace
classifier: tools             # trained on agents that have no shell
rules:
  - name: stopped-short       # "I'll look that up now.", and no call
    when: {promised_more: true}
    cooldown: 0
    times: 2
    do: nudge
