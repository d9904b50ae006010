"""Serve an OpenVINO model as OpenAI's Chat Completions on loopback: `python serve.py MODEL_FOLDER`.

Requests are batched and their prefixes cached, which two cores need to finish the experiment in hours.
"""

import itertools
import json
import queue
import random
import sys
import threading
import time
from concurrent.futures import Future
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import openvino_genai as genai

Json = dict[str, Any]

ADDRESS = "127.0.0.1", 8080
CACHE_GB = 14
waiting: queue.Queue[tuple[Json, Future[Json]]] = queue.Queue()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        waiting.put((request, reply := Future[Json]()))
        body = json.dumps(reply.result()).encode()
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


class Server(ThreadingHTTPServer):
    request_queue_size = 128


def load(folder: str) -> Any:
    scheduler = genai.SchedulerConfig()
    scheduler.cache_size, scheduler.enable_prefix_caching = CACHE_GB, True
    settings = {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 128}  # of the activations; groups of 32 are slower
    return genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", settings)


def sampling(pipeline: Any, request: Json) -> Any:
    config = pipeline.get_config()
    config.do_sample, config.temperature = True, request["temperature"]
    config.top_k, config.top_p = request["top_k"], request["top_p"]
    config.max_new_tokens = request["max_tokens"]
    config.rng_seed = request.get("seed", random.getrandbits(31))  # left alone, every retry would be the same
    return config


def completion(tokenizer: Any, prompt_tokens: int, output: Any) -> Json:
    message = {"role": "assistant", "content": tokenizer.decode(output.generated_ids)}
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": len(output.generated_ids)}
    return {
        "object": "chat.completion",
        "created": int(time.time()),
        "choices": [{"index": 0, "message": message, "finish_reason": output.finish_reason.name.lower()}],
        "usage": {**usage, "total_tokens": sum(usage.values())},
    }


def generate(pipeline: Any) -> None:
    tokenizer, numbers, running = pipeline.get_tokenizer(), itertools.count(), []
    while True:
        while not (running and waiting.empty()):
            request, reply = waiting.get()
            text = tokenizer.apply_chat_template(request["messages"], add_generation_prompt=True)
            prompt = tokenizer.encode(text, add_special_tokens=False).input_ids
            handle = pipeline.add_request(next(numbers), prompt, sampling(pipeline, request))
            running.append((handle, prompt.size, reply))
        pipeline.step()
        for handle, prompt_tokens, reply in running:
            if handle.get_status().name != "RUNNING":
                reply.set_result(completion(tokenizer, prompt_tokens, handle.read_all()[0]))
        running = [entry for entry in running if not entry[2].done()]


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    model = load(sys.argv[1])
    threading.Thread(target=Server(ADDRESS, Handler).serve_forever, daemon=True).start()
    generate(model)
