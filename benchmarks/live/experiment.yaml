# The comparison itself, on the 122 tasks that neither the classifier nor the tuning saw.
tasks: {path: HumanEval.jsonl.gz, skip: ["HumanEval/*0", "HumanEval/*5", "HumanEval/?3"]}
agent:
  kind: write-function
  model: openai:SmolLM2-1.7B-Instruct
  base_url: http://127.0.0.1:8080/v1
  sampling: {temperature: 0.7, top_k: 40, top_p: 0.95, max_tokens: 256}
arms:
  control: none
  nudge:
    policy:
      classifier: classifier.json
      rules:
        - name: at-risk
          when: &alarm {alarm: true, final: false}
          cooldown: 0
          do: {nudge: "Do not repeat that code. Write the function again, in a different way."}
  context-edit:
    policy:
      classifier: classifier.json
      rules:
        - name: at-risk
          when: {<<: *alarm, step: {above: 1}}    # before that, there is no earlier step to drop
          cooldown: 0
          do: {edit_context: {drop_dead_ends: true, restate_task: true, keep_last: 1}}
  rollback:                                       # with its note; without one, it is `retries` below
    policy:
      classifier: classifier.json
      rules:
        - name: at-risk
          when: *alarm
          cooldown: 0
          do: {rollback: {to: start}}
  fork:
    policy:
      classifier: classifier.json
      check: python3 test_visible.py
      check_timeout: 5
      rules:
        - name: at-risk
          when: *alarm
          times: 1
          do: {fork: {branches: 3, from: start, steps: 1, note: false}}
  # Plain retries, with the fork's attempts and no classifier. `{retries: fork}` would only repeat the
  # control, which has spent more than the fork by the time it ends.
  retries:
    policy:
      rules:
        - name: check-failed
          when: {final: false}
          cooldown: 0
          do: {rollback: {to: start, note: false}}
primary: fork
firing: 56%                                       # as in the tuning runs
trials: 2                                         # the fewest that can detect 10 points
limits: {steps: 4, command_seconds: 5, seconds: 7200}
