"""From trials to the answer: each arm's figures, the comparisons, and how they are shown."""
