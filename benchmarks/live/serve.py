"""Serve OpenVINO models as OpenAI's Chat Completions on loopback: `python serve.py MODEL_FOLDER...`.

A model is named after its folder. Requests are batched and their prefixes cached, which two cores need to
finish an experiment in hours. A request with a seed is answered once, and its repeats get that reply.
Set CI=true to turn OpenVINO's telemetry off.
"""

import itertools
import json
import queue
import random
import re
import sys
import threading
import time
import uuid
from concurrent.futures import Future
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import openvino_genai as genai

Json = dict[str, Any]

ADDRESS = "127.0.0.1", 8080
CACHE_GB = 3  # for each model
TOOL_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
waiting: queue.Queue[tuple[Json, Future[Json]]] = queue.Queue()
seeded: dict[bytes, Future[Json]] = {}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        request = json.loads(asked := self.rfile.read(int(self.headers["content-length"])))
        new = Future[Json]()
        reply = seeded.setdefault(asked, new) if "seed" in request else new
        if reply is new:
            waiting.put((request, reply))
        body = json.dumps(reply.result()).encode()
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


class Server(ThreadingHTTPServer):
    request_queue_size = 256


class Model:
    def __init__(self, folder: str) -> None:
        scheduler = genai.SchedulerConfig()
        scheduler.cache_size, scheduler.enable_prefix_caching = CACHE_GB, True
        # Activations in groups of 32, the default, are slower.
        settings = {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 128}
        self.name = Path(folder).name
        self.pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", settings)
        self.tokenizer = self.pipeline.get_tokenizer()
        self.running: list[tuple[Any, int, Future[Json]]] = []
        self._numbers = itertools.count()

    def add(self, request: Json, reply: Future[Json]) -> None:
        text = self.tokenizer.apply_chat_template(
            [as_text(message) for message in request["messages"]],
            add_generation_prompt=True,
            tools=[tool["function"] for tool in request.get("tools", [])] or None,
            extra_context={"enable_thinking": False},
        )
        prompt = self.tokenizer.encode(text, add_special_tokens=False).input_ids
        config = self.pipeline.get_config()
        config.do_sample, config.temperature = True, request["temperature"]
        config.top_k, config.top_p = request["top_k"], request["top_p"]
        config.max_new_tokens = request["max_tokens"]
        config.rng_seed = request.get("seed", random.getrandbits(31))  # left alone, retries would be equal
        handle = self.pipeline.add_request(next(self._numbers), prompt, config)
        self.running.append((handle, prompt.size, reply))

    def step(self) -> None:
        self.pipeline.step()
        for handle, prompt_tokens, reply in self.running:
            if handle.get_status().name != "RUNNING":
                reply.set_result(self._completion(prompt_tokens, handle.read_all()[0]))
        self.running = [entry for entry in self.running if not entry[2].done()]

    def _completion(self, prompt_tokens: int, output: Any) -> Json:
        message = as_message(self.tokenizer.decode(output.generated_ids))
        reason = "tool_calls" if "tool_calls" in message else output.finish_reason.name.lower()
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": len(output.generated_ids)}
        return {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": self.name,
            "choices": [{"index": 0, "message": message, "finish_reason": reason}],
            "usage": {**usage, "total_tokens": sum(usage.values())},
        }


def as_text(message: Json) -> Json:
    """SmolLM3's template leaves out `tool_calls`, so they go into the text, as the model wrote them."""
    lines = [message["content"]] if message.get("content") else []
    for call in message.get("tool_calls", []):
        written = {"name": call["function"]["name"], "arguments": json.loads(call["function"]["arguments"])}
        lines.append(f"<tool_call>\n{json.dumps(written)}\n</tool_call>")
    return {"role": message["role"], "content": "\n".join(lines)}


def as_message(text: str) -> Json:
    """A call that cannot be read stays in the text, as it does in other servers."""
    bare = text.startswith('{"name"')  # SmolLM3 often leaves out the tags
    tagged = f"<tool_call>{text}</tool_call>" if bare else text
    try:
        calls = [json.loads(written) for written in TOOL_CALL.findall(tagged)]
        functions = [{"name": call["name"], "arguments": json.dumps(call["arguments"])} for call in calls]
    except (ValueError, KeyError, TypeError):
        functions = []
    if not functions:
        return {"role": "assistant", "content": text}
    calls = [{"id": f"call_{uuid.uuid4().hex}", "type": "function", "function": each} for each in functions]
    return {"role": "assistant", "content": TOOL_CALL.sub("", tagged).strip() or None, "tool_calls": calls}


def generate(models: dict[str, Model]) -> None:
    while True:
        # The fullest batch goes first, so that the others fill up while they wait.
        fullest = max(models.values(), key=lambda model: len(model.running))
        if fullest.running and waiting.empty():
            fullest.step()
            time.sleep(0.005)  # a step holds the GIL, which the handlers need
        else:
            request, reply = waiting.get()
            models[request["model"]].add(request, reply)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    loaded = {model.name: model for model in map(Model, sys.argv[1:])}
    threading.Thread(target=Server(ADDRESS, Handler).serve_forever, daemon=True).start()
    generate(loaded)
