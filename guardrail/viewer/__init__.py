"""See and steer many runs: an index of them, and the page of `guardrail view`."""
