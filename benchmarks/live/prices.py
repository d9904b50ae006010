"""Measure each model's processor seconds for a million tokens: `python prices.py MODEL_FOLDER...`.

The development tasks' prompts go in as one batch, twice. One token each times the input. Then the prompts are
cached, and replies of up to REPLY tokens time the output.
"""

import gzip
import json
import sys
import time
from concurrent.futures import Future

from serve import Json, Model

REPLY = 48  # few replies are shorter, so the batch stays full, as it does in an experiment


def timed(model: Model, prompts: list[str], max_tokens: int) -> tuple[float, list[Json]]:
    sampling = {"temperature": 0.7, "top_k": 40, "top_p": 0.95, "max_tokens": max_tokens}
    began, replies = time.process_time(), [Future[Json]() for _ in prompts]
    for prompt, reply in zip(prompts, replies, strict=True):
        model.add({"messages": [{"role": "user", "content": prompt}], **sampling}, reply)
    while model.running:
        model.step()
    return time.process_time() - began, [reply.result()["usage"] for reply in replies]


if __name__ == "__main__":
    with gzip.open("HumanEval.jsonl.gz") as lines:
        tasks = [json.loads(line) for line in lines]
    prompts = [task["prompt"] for n, task in enumerate(tasks) if n % 5 == 0 or (n % 10 == 3 and 9 < n < 100)]
    for model in map(Model, sys.argv[1:]):
        timed(model, ["Warm up."] * 8, 4)
        prices = {}
        for side, counted, limit in (("input", "prompt_tokens", 1), ("output", "completion_tokens", REPLY)):
            seconds, usages = timed(model, prompts, limit)
            prices[side] = round(seconds / sum(usage[counted] for usage in usages) * 1e6)
        print(f"{model.name}: {json.dumps(prices)}", flush=True)
