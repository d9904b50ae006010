# Can SmolLM3 drive a shell, and what does `verify` say to it? Each trial goes through the guard's server.
tasks: ../tasks
agent:
  command: shell-agent {model} {task}
  model: openai:SmolLM3-3B
  base_url: http://127.0.0.1:8080/v1
mounts: [shell]
arms:
  control: none
  verify: verify
limits: {steps: 12, seconds: 7200}
