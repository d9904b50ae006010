# Five single attempts by each model at each development task. Their journals are the input of `guardrail tune`.
tasks: {path: HumanEval.jsonl.gz, only: ["HumanEval/*0", "HumanEval/*5", "HumanEval/?3"]}
agent:
  kind: one_reply:step
  model: openai:SmolLM3-3B
  base_url: http://127.0.0.1:8080/v1
  sampling: {temperature: 0.7, top_k: 40, top_p: 0.95, max_tokens: 256}
arms:
  small: {model: openai:SmolLM2-360M-Instruct, policy: record-check.yaml}
  medium: {model: openai:SmolLM2-1.7B-Instruct, policy: record-check.yaml}
  large: {model: openai:SmolLM3-3B, policy: record-check.yaml}
cost_unit: processor seconds
trials: 5
reproducible: true
limits: {seconds: 7200}
