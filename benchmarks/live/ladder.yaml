# The policy that `guardrail tune outcomes.results/attempts.csv` wrote, on the 122 tasks that it never saw.
# The primary comparison is `tuned` against the best plain retries at equal cost: `python equal_cost.py`.
# On the development tasks, these numbers of attempts make the two larger models cost as much as `tuned`.
tasks: {path: HumanEval.jsonl.gz, skip: ["HumanEval/*0", "HumanEval/*5", "HumanEval/?3"]}
agent:
  kind: one_reply:step
  model: openai:SmolLM3-3B
  base_url: http://127.0.0.1:8080/v1
  sampling: {temperature: 0.7, top_k: 40, top_p: 0.95, max_tokens: 256}
arms:
  large-alone: record-check.yaml
  tuned: tuned.yaml
  large-retries:
    policy:
      <<: &shared
        check: auto
        check_timeout: 10
        budget: {interventions: 5}
        prices:
          SmolLM2-360M-Instruct: {input: 3300, output: 7900}
          SmolLM2-1.7B-Instruct: {input: 14400, output: 23300}
          SmolLM3-3B: {input: 21700, output: 40000}
      rules:
        - &retry {name: check-failed, when: {final: true, check_passes: false}, cooldown: 0, times: 2, do: retry}
  medium-retries:
    policy: {<<: *shared, model: openai:SmolLM2-1.7B-Instruct, rules: [{<<: *retry, times: 3}]}
  small-retries:
    policy: {<<: *shared, model: openai:SmolLM2-360M-Instruct, rules: [{<<: *retry, times: 4}]}
  cheap-first:                # a secondary question: the usual kind of ladder, which `tune` did not choose
    policy:
      <<: *shared
      model: openai:SmolLM2-360M-Instruct
      rules: [{<<: *retry, do: {retry: {model: openai:SmolLM3-3B}}}]
cost_unit: processor seconds
trials: 1
reproducible: true            # a model's nth attempt at a task has one seed, so all arms get the same reply
limits: {seconds: 7200}
