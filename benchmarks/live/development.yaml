# Unguarded runs on the development tasks, to train the classifier and to size the experiment.
tasks: {path: HumanEval.jsonl.gz, only: ["HumanEval/*0", "HumanEval/*5", "HumanEval/?3"]}
agent:
  kind: write-function
  model: openai:SmolLM2-1.7B-Instruct
  base_url: http://127.0.0.1:8080/v1
  sampling: {temperature: 0.7, top_k: 40, top_p: 0.95, max_tokens: 256}
arms:
  control: none
trials: 3
limits: {steps: 3, command_seconds: 5, seconds: 7200}
