"""Each feature through the gateway, at a usual size and at ten times that.

The tiny test models keep llama.cpp's own time small, and prompts are warm, so what shows is ours.
"""

import json
import os
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from bench import servers, tools
from bench.servers import Server
from bench.workloads import Setup
from engine.cache.stores.catalog import Claim
from engine.cache.stores.disk import DiskStore
from engine.cache.tiers import entries
from engine.protocol.blocks import root_hash
from engine.protocol.errors import Json
from engine.protocol.tokens import as_tokens
from tests.support import tiny_bert, tiny_models

CHAT = "/v1/chat/completions"


def milliseconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return (time.perf_counter() - started) * 1000


def post(server: Server, path: str, body: Json) -> bytes:
    with urllib.request.urlopen(server.url + path, json.dumps(body).encode()) as response:
        return bytes(response.read())


def warm(server: Server, path: str, body: Json) -> float:
    post(server, path, body)
    time.sleep(0.5)  # until the tiers have it
    return median(milliseconds(lambda: post(server, path, body)) for _ in range(5))


def ask(text: str = "Hi", **fields: object) -> Json:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 1} | fields


def with_tools(count: int) -> Json:
    listed = [{"type": "function", "function": {"name": f"tool{n}"}} for n in range(count)]
    return ask(tools=listed, tool_choice="required")


def with_schema(count: int) -> Json:
    schema = {
        "type": "object",
        "properties": {f"field{n}": {"type": "string"} for n in range(count)},
    }
    return ask(response_format={"type": "json_schema", "json_schema": {"schema": schema}})


def overflowing(turns: int) -> Json:
    roles = ("user", "assistant")
    messages = [{"role": roles[n % 2], "content": f"{n:0200}"} for n in range(2 * turns + 1)]
    return ask(messages=messages, truncation="auto")


def restore(server: Server, tokens: int) -> float:
    body = ask(os.urandom(tokens // 2).hex())
    post(server, CHAT, body)
    server.stop()
    server.start()
    return milliseconds(lambda: post(server, CHAT, body))


def start_with_cache(model: Path, blocks: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        disk = DiskStore(Path(folder), 2**34)
        for entry in entries(root_hash("", ""), as_tokens(range(64 * blocks))):
            disk.write(entry, b"KV", Claim(0))
        disk.close()
        with servers.warmslot("--model", model, "--cache-dir", folder) as server:
            server.stop()
            return milliseconds(server.start)


def dashboard(server: Server, requests: int) -> float:
    for _ in range(requests):
        post(server, CHAT, ask())
    return median(milliseconds(lambda: server.get("/dashboard/data")) for _ in range(5))


def table(setup: Setup) -> Iterator[str]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        tiny_models.write("full", model := folder / "full.gguf")
        tiny_bert.write(bert := folder / "bert.gguf")
        template = tools.llama_source() / "models/templates/Qwen-Qwen2.5-7B-Instruct.jinja"
        chat, small, embedder = (
            stack.enter_context(setup.warmslot("--model", *flags))
            for flags in (
                (model, "--chat-template-file", template),
                (model, "--ctx", 2048),
                (bert,),
            )
        )
        scored: Json = {"logprobs": True, "top_logprobs": 20, "ignore_eos": True, "stream": True}
        features: list[tuple[str, int, Callable[[int], float]]] = [
            ("Start-up, by blocks on disk", 2000, lambda n: start_with_cache(model, n)),
            ("Tools, with a call required", 20, lambda n: warm(chat, CHAT, with_tools(n))),
            ("Schema, by properties", 50, lambda n: warm(chat, CHAT, with_schema(n))),
            (
                "Reply tokens with 20 logprobs",
                100,
                lambda n: warm(chat, CHAT, ask(max_tokens=n, **scored)),
            ),
            (
                "Embeddings, by texts",
                100,
                lambda n: warm(embedder, "/v1/embeddings", {"input": ["a b c"] * n}),
            ),
            ("Trimming, by turns", 100, lambda n: warm(small, CHAT, overflowing(n))),
            (
                "Deterministic, by prompt tokens",
                1000,
                lambda n: warm(chat, CHAT, ask("a" * n, deterministic=True)),
            ),
            ("Restore from disk, by tokens", 1000, lambda n: restore(chat, n)),
            ("Dashboard, by requests served", 100, lambda n: dashboard(small, n)),
        ]
        yield "| Feature | Size | Time | At ten times the size |"
        yield "| --- " * 4 + "|"
        for name, size, measure in features:
            yield f"| {name} | {size:,} | {measure(size):,.0f} ms | {measure(10 * size):,.0f} ms |"
