# As `verify`, and then a second agent reviews the work, once for each request. It must prove each fault with
# a test. The agent fixes or disputes each finding, and a revision that breaks an old test is undone.
# Needs `workspace=`. To review only risky runs, replace the rule with one that adds `alarm: true`.
#
# Known effect: not measured against plain retries. A review costs about as much as an agent's run.
extends: verify
reviewer: {}                  # Claude Code if it is installed, or else Codex. Best is another model than the author's.
rules:
  - name: review
    when: {final: true, review_passes: false}
    cooldown: 0
    do: nudge
