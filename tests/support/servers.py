"""Servers with small, quick settings, and the few requests that most tests make."""

import asyncio
import json
import random
import string
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass

import httpx

from bench import replay as replaying
from bench import servers

redis = servers.redis
LOGPROBS = {"logprobs": True, "top_logprobs": 3, "max_tokens": 1}


http = httpx.Client(timeout=120, trust_env=False, limits=httpx.Limits(max_connections=None))


@contextmanager
def gateway(*flags, **options):
    """`warmslot serve` with a cache folder of its own. Later flags win over these."""
    with (
        tempfile.TemporaryDirectory() as cache,
        servers.warmslot("--cache-dir", cache, "--threads", 1, *flags, **options) as server,
    ):
        yield server
        assert "Traceback" not in server.output and "ERROR" not in server.output, server.output


def llama_server(model, *flags, **options):
    return servers.llama_server(model, "--threads", 1, "--no-warmup", *flags, **options)


def through(*upstreams):
    return [flag for server in upstreams for flag in ("--upstream", server.url)]


def computed(*upstreams):
    return sum(server.metric("llamacpp:prompt_tokens_total") for server in upstreams)


def post(server, path, body, key=None, **headers):
    authorization = {"Authorization": f"Bearer {key}"} if key else {}
    return http.post(server.url + path, json=body, headers=authorization | headers)


@dataclass
class Answer:
    body: dict
    headers: httpx.Headers

    def __post_init__(self):
        usage = self.body["usage"]
        self.message = self.body["choices"][0]["message"]
        self.text = self.message["content"]
        self.prompt = usage["prompt_tokens"]
        self.cached = usage["prompt_tokens_details"]["cached_tokens"]
        self.computed = self.prompt - self.cached
        self.backend = self.headers["X-Warmslot-Backend"]

    @property
    def top_logprobs(self):
        [token] = self.body["choices"][0]["logprobs"]["content"]
        return [choice["logprob"] for choice in token["top_logprobs"]]


def chat(server, messages, key=None, **fields):
    body = {"messages": messages, "max_tokens": 8, "temperature": 0, "ignore_eos": True} | fields
    response = post(server, "/v1/chat/completions", body, key)
    assert response.status_code == 200, response.text
    return Answer(response.json(), response.headers)


def stream(server, path, body, key=None):
    """The chunks of a stream."""
    response = post(server, path, body | {"stream": True}, key)
    assert response.status_code == 200, response.text
    return [
        json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: {")
    ]


def text(seed, length):
    """Letters and spaces, so one token each on the tiny models."""
    return "".join(random.Random(seed).choices(string.ascii_letters + " " * 10, k=length))


def system(content):
    return {"role": "system", "content": content}


def user(content):
    return {"role": "user", "content": content}


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return result


def records(server):
    """The gateway's log line for each request."""
    return [json.loads(line) for line in server.output.splitlines() if line.startswith('{"id"')]


def replay(workload, *through, scale=0.2, seed=1, keys=()):
    """The tiny models take a token a letter, so a fifth of the text has the usual token count."""
    urls = [server.url for server in through]
    return asyncio.run(
        replaying.replay(replaying.WORKLOADS[workload], urls, seed, scale, keys=keys)
    )


def run(*arguments, **options):
    """The `warmslot` command, to its end."""
    command = [sys.executable, "-m", "gateway", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


@contextmanager
def talking(server, key=None, **fields):
    """A reply that streams on until the block ends, and then is hung up on."""
    endless = {"max_tokens": 30_000, "ignore_eos": True, "temperature": 1, "stream": True}
    body = {"messages": [user("Talk")]} | endless | fields
    headers = {"Authorization": f"Bearer {key or 'none'}"}
    with http.stream(
        "POST", server.url + "/v1/chat/completions", json=body, headers=headers
    ) as reply:
        assert reply.status_code == 200, reply.read()
        lines = reply.iter_lines()
        next(lines)
        yield reply, lines
