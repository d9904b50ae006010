# Records the visible check's verdict on each answer, and changes nothing.
check: python3 test_visible.py
check_timeout: 10
prices:                       # by prices.py: a dollar stands for one second of processor time
  SmolLM2-360M-Instruct: {input: 3300, output: 7900}
  SmolLM2-1.7B-Instruct: {input: 14400, output: 23300}
  SmolLM3-3B: {input: 21700, output: 40000}
rules:
  - {name: check-failed, when: {final: true, check_passes: false}, do: stop}
