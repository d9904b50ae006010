# Written by guardrail tune. openai:SmolLM3-3B up to 2 times, then openai:SmolLM2-1.7B-Instruct when
# the check fails: 55% solved at $12.19 a task, against 50% at $7.46 for openai:SmolLM3-3B alone.
#
# It is ahead of the best random mix of two models at the same cost: +5.2 (+0.6 to +9.9) points.
#
# On new tasks, expect 55% (36% to 73%) solved, for $12.19 ($8.91 to $16.67) a task. Each of the 42
# tasks was played by the policy that was chosen without it. Intervals are 95%, by task.
#
name: tuned
# The first attempt's model. Write each model as your provider names it.
model: openai:SmolLM3-3B
# `auto` finds the project's own tests; a command may stand here. The figures assume that the check
# agrees with the recorded column check_passes.
check: auto
# The rules limit the attempts, so the budget need not hold a retry back.
budget: {interventions: 3, extra_steps: 100000}
rules:
- name: attempt-1-turned-down
  when: {attempt: 1, final: true, check_passes: false}
  do:
    retry: {model: 'openai:SmolLM3-3B'}
- name: attempt-2-turned-down
  when: {attempt: 2, final: true, check_passes: false}
  do:
    retry: {model: 'openai:SmolLM2-1.7B-Instruct'}

# Added to what `tune` wrote, to match record-check.yaml.
check_timeout: 10
prices:
  SmolLM2-1.7B-Instruct: {input: 14400, output: 23300}
  SmolLM3-3B: {input: 21700, output: 40000}
