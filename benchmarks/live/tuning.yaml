# Candidate policies on the development tasks. Each acts once, and the agent gets one more attempt.
tasks: {path: HumanEval.jsonl.gz, only: ["HumanEval/*0", "HumanEval/*5", "HumanEval/?3"]}
agent:
  kind: write-function
  model: openai:SmolLM2-1.7B-Instruct
  base_url: http://127.0.0.1:8080/v1
  sampling: {temperature: 0.7, top_k: 40, top_p: 0.95, max_tokens: 256}
arms:
  control: none
  nudge-built-in:
    policy:
      classifier: classifier.json
      rules: [{when: &alarm {alarm: true, final: false}, do: nudge}]
  nudge-anew:
    policy:
      classifier: classifier.json
      rules: [{when: *alarm, do: {nudge: "Do not repeat that code. Write the function again, in a different way."}}]
  restate:
    policy:
      classifier: classifier.json
      rules: [{when: *alarm, do: {edit_context: {restate_task: true}}}]
  rollback-with-note:
    policy:
      classifier: classifier.json
      rules: [{when: *alarm, do: {rollback: {to: start}}}]
  rollback-bare:
    policy:
      classifier: classifier.json
      rules: [{when: *alarm, do: {rollback: {to: start, note: false}}}]
  fork-with-hint:
    policy:
      classifier: classifier.json
      check: python3 test_visible.py
      check_timeout: 5
      rules:
        - when: *alarm
          do:
            fork:
              from: start
              steps: 1
              hints: ["That code was wrong. Write the function again, in a different way. Give only code."]
trials: 2
limits: {steps: 2, command_seconds: 5, seconds: 7200}
