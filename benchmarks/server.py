"""What `guardrail serve` adds to a stream's latency, beside LiteLLM's proxy; many streams at once; memory.

    python benchmarks/server.py [latency] [streams] [memory] --litellm PATH

PATH is the `litellm` program of a separate environment with `litellm[proxy]`. Everything is on loopback, and
the provider is a mock that answers at once. The server runs as it does by default: its own process, the
default policy, and conversations saved to disk.
"""

import argparse
import asyncio
import itertools
import json
import os
import random
import secrets
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import aiohttp
import psutil
from aiohttp import web

from guardrail.trajectory import wire

MODEL = "gpt-5-mini"
KEY = f"sk-{secrets.token_hex(32)}"  # LiteLLM needs one of its own
RESULT_SIZE = 2000  # characters, so a 500 KB transcript has about 220 steps
TOOLS = [{"type": "function", "function": {"name": "bash", "parameters": {"type": "object"}}}]
WORDS = ("def", "return", "self", "value", "import", "class", "if", "else", "for", "None", "raise", "path")


def serve_mock(port):
    """A provider that streams 20 pieces of text, and then a call unless the task says that it is done."""
    numbers = itertools.count()

    async def reply(request):
        content, number = await request.read(), next(numbers)
        message = {"role": "assistant", "content": ""}
        if b"Now finish." not in content[-300:]:
            function = {"name": "bash", "arguments": json.dumps({"command": f"cat module_{number}.py"})}
            message["tool_calls"] = [{"id": f"call_{number}", "type": "function", "function": function}]
        body = wire.BODIES["chat"]([message], number, MODEL, len(content) // 4, 30)
        first, *rest = wire.events("chat", body, {"stream_options": {"include_usage": True}})
        text = first | {"choices": [{"index": 0, "delta": {"content": "word "}, "finish_reason": None}]}
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        for event in (first, *[text] * 20, *rest):
            await response.write(wire.sent_event(event))
            if pause := request.headers.get("x-pause"):
                await asyncio.sleep(float(pause))
        await response.write(b"data: [DONE]\n\n")
        return response

    app = web.Application(client_max_size=2**26)
    app.router.add_post("/v1/chat/completions", reply)
    web.run_app(app, host="127.0.0.1", port=port, print=None, backlog=2048)


@contextmanager
def started(command, folder):
    """Run `command`, with a free port after it, until the block ends. Gives its URL and its process."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    offline = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_TELEMETRY": "False", "DO_NOT_TRACK": "1"}
    environment = {"PATH": os.environ["PATH"], "HOME": folder, "GUARDRAIL_HOME": folder, **offline}
    environment |= {"PYTHONPATH": os.environ.get("PYTHONPATH", ""), "LITELLM_MASTER_KEY": KEY}
    with open(Path(folder, f"{port}.log"), "w+") as log:
        process = subprocess.Popen(
            [*command, str(port)], env=environment, stdout=log, stderr=subprocess.STDOUT
        )
        try:
            deadline = time.monotonic() + 300
            while not listens(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"{command[0]} did not start:\n{Path(log.name).read_text()[-2000:]}")
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1", psutil.Process(process.pid)
        finally:
            process.kill()
            process.wait()


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def cpu_seconds(process):
    return sum(process.cpu_times()[:2])


class Conversation:
    def __init__(self, session, url, seed):
        self.session, self.url, self.random = session, url, random.Random(seed)
        self.messages = [{"role": "user", "content": f"Task {seed}: find the fault."}]

    def add_step(self, call, text="word " * 20):
        result = " ".join(self.random.choices(WORDS, k=RESULT_SIZE // 4))[:RESULT_SIZE]
        self.messages.append({"role": "assistant", "content": text, "tool_calls": [call]})
        self.messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})

    def fill(self, size):
        """Add steps that no server has seen, up to `size` bytes."""
        for number in range(size // (RESULT_SIZE + 330)):
            function = {"name": "bash", "arguments": json.dumps({"command": f"cat old_{number}.py"})}
            self.add_step({"id": f"old_{self.random.random()}", "type": "function", "function": function})

    async def step(self, **headers):
        """Make one request. Returns the seconds to the first chunk with text, and to the last chunk."""
        body = {"model": MODEL, "tools": TOOLS, "stream": True, "stream_options": {"include_usage": True}}
        content = json.dumps(body | {"messages": self.messages}).encode()
        headers |= {"content-type": "application/json", "authorization": f"Bearer {KEY}"}
        began, first, received = time.perf_counter(), None, b""
        async with self.session.post(f"{self.url}/chat/completions", data=content, headers=headers) as got:
            got.raise_for_status()
            async for chunk in got.content.iter_any():
                received += chunk
                if first is None and b"word" in received:
                    first = time.perf_counter() - began
            last = time.perf_counter() - began
        *events, done = (line[6:] for line in received.splitlines() if line.startswith(b"data: "))
        assert done == b"[DONE]" and received.count(b"word ") == 20, received[-300:]
        choices = (choice for event in events for choice in json.loads(event)["choices"])
        if pieces := [call for choice in choices for call in choice["delta"].get("tool_calls") or ()]:
            arguments = "".join(piece["function"].get("arguments") or "" for piece in pieces)
            function = {"name": "bash", "arguments": arguments}
            self.add_step({"id": pieces[0]["id"], "type": "function", "function": function})
        return first, last


async def latency(session, targets, rounds):
    """Medians. The targets take turns request by request, so a busy machine slows them alike."""
    print("| Transcript | Request | Proxy | Added to first chunk | Added to last chunk | CPU a request |")
    print("|---|---|---|---|---|---|")
    for size, kind in itertools.product((10_000, 500_000), ("next step", "first seen")):
        times, cpu = {name: [] for name in targets}, dict.fromkeys(targets, 0.0)
        for number, (name, (url, process)) in itertools.product(range(-3, rounds), targets.items()):
            conversation = Conversation(session, url, f"{size} {kind} {number}")
            conversation.fill(size)
            if kind == "next step":  # the server has seen all but the latest step
                history, conversation.messages = conversation.messages, conversation.messages[:1]
                await conversation.step()
                conversation.messages += history[3:-2]
                await conversation.step()
            before = cpu_seconds(process)
            taken = await conversation.step()
            if number >= 0:
                times[name].append(taken)
                cpu[name] += (cpu_seconds(process) - before) / rounds
        medians = {name: [*map(statistics.median, zip(*each, strict=True))] for name, each in times.items()}
        direct = medians.pop("direct")
        added = {name: [a - b for a, b in zip(each, direct, strict=True)] for name, each in medians.items()}
        row = f"| {size // 1000} KB | {kind} | {{}} | {{}} | {{}} | {{}} |"
        for name, (first, last) in added.items():
            print(row.format(name, *(f"{seconds * 1000:.1f} ms" for seconds in (first, last, cpu[name]))))
        if "LiteLLM" in added:
            ours, theirs = ([*added[name], cpu[name]] for name in ("guardrail", "LiteLLM"))
            print(row.format("ratio", *(f"{a / b:.2f}" for a, b in zip(ours, theirs, strict=True))))


async def streams(session, url, process, count=500, steps=3):
    async def converse(number):
        conversation = Conversation(session, url, f"stream {number}")
        conversation.fill(10_000)
        for _ in range(steps):
            await conversation.step(**{"x-pause": "0.2"})

    async def counted(name):
        async with session.get(url.replace("/v1", "/metrics")) as got:
            lines = (await got.text()).splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"guardrail_{name}"))

    runs, cpu, peak = await counted("runs_total"), cpu_seconds(process), 0
    everything = asyncio.gather(*map(converse, range(count)), return_exceptions=True)
    while not everything.done():
        peak = max(peak, await counted("requests_in_flight"))
        await asyncio.wait([everything], timeout=0.5)
    errors = [error for error in everything.result() if error]
    print(
        f"{count} conversations of {steps} five-second streams: {peak:.0f} streams at once,"
        f" {len(errors)} errors, {await counted('faults_total'):.0f} faults,"
        f" {await counted('runs_total') - runs:.0f} runs,"
        f" {(cpu_seconds(process) - cpu) / count / steps * 1000:.1f} ms of CPU a stream",
        *errors[:3],
    )


async def memory(session, url, process, count=10_000):
    """Half of the conversations end in an answer, and half are abandoned after a call."""

    async def converse(number):
        conversation = Conversation(session, url, f"memory {number}")
        conversation.fill(10_000)
        await conversation.step()
        if number % 2:
            conversation.messages[-1]["content"] += " Now finish."
            await conversation.step()

    for done in range(0, count, 8):
        await asyncio.gather(*map(converse, range(done, done + 8)))
        if (done + 8) % (count // 5) == 0:
            print(f"after {done + 8:,} conversations: {process.memory_info().rss / 2**20:.0f} MiB")


async def main(options):
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        targets = {"direct": stack.enter_context(started([sys.executable, __file__, "--mock"], folder))}
        mock = targets["direct"][0]
        serve = [sys.executable, "-m", "guardrail", "serve", "--openai-url", mock, "--port"]
        targets["guardrail"] = stack.enter_context(started(serve, folder))
        if options.litellm and "latency" in options.parts:
            model = {"model": f"openai/{MODEL}", "api_base": mock, "api_key": "made-up"}
            config = Path(folder, "litellm.yaml")
            config.write_text(json.dumps({"model_list": [{"model_name": MODEL, "litellm_params": model}]}))
            proxy = [options.litellm, "--config", config, "--host", "127.0.0.1", "--port"]
            targets["LiteLLM"] = stack.enter_context(started(proxy, folder))
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            if "latency" in options.parts:
                await latency(session, targets, options.rounds)
            if "streams" in options.parts:
                await streams(session, *targets["guardrail"])
            if "memory" in options.parts:
                await memory(session, *targets["guardrail"])
    print(f"{os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=["latency", "streams", "memory"])
    parser.add_argument("--litellm")
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--mock", type=int, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.mock:
        serve_mock(given.mock)
    else:
        asyncio.run(main(given))
