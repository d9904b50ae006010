model: cheap
check: python3 -m unittest
rules:
  - name: broke-tests
    when: {final: true, regression: true}  # it says done, but broke a test
    do: [nudge, {retry: {model: strong}}]  # tell it; next time, start again
    cooldown: 0
    times: 2
prices: {cheap: {input: 1, output: 5}, strong: {input: 10, output: 50}}
