"""Bodies that are compressed, or whose Unicode is broken."""

import json
import sys

import brotli
import pytest

from engine.protocol.settings import MAX_BODY_BYTES
from tests.support.servers import http

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

COMPRESSORS = {"zstd": zstd.compress, "br": lambda data: brotli.compress(data, quality=1)}
HELLO = json.dumps({"input": "Hi", "max_output_tokens": 2}).encode()


def send(server, path, data, encoding="identity"):
    return http.post(server.url + path, content=data, headers={"Content-Encoding": encoding})


@pytest.mark.parametrize("encoding", COMPRESSORS)
def test_a_compressed_body_is_read_up_to_the_limit(served, encoding):
    def status(data):
        return send(served, "/v1/responses", data, encoding).status_code

    compress = COMPRESSORS[encoding]
    assert status(compress(HELLO)) == 200
    assert status(compress(HELLO.ljust(MAX_BODY_BYTES + 1))) == 413
    assert status(HELLO) == 400


def test_another_encoding_is_a_415_in_the_apis_shape(served):
    response = send(served, "/v1/messages", HELLO, "lz4")
    assert (response.status_code, response.json()["type"]) == (415, "error")
    assert "zstd" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        (rb"cut \ud83d here", "cut \ufffd here"),
        (rb"\uDE00\uD83D\uD83D\uDE00\ude00", "\ufffd\ufffd\U0001f600\ufffd"),
        (rb"\\ud83d\ude00 \\\ud83d \ud7ff", "\\ud83d\ufffd \\\ufffd \ud7ff"),
        (b"caf\xe9 \xff", "caf\ufffd \ufffd"),
    ],
)
def test_only_ollama_reads_broken_unicode_as_the_replacement_character(served, sent, meant):
    def generate(prompt):
        options = b'"options": {"num_predict": 8, "temperature": 0, "deterministic": true}'
        body = b'{"prompt": "%s", "stream": false, %s}' % (prompt, options)
        reply = send(served, "/api/generate", body).json()
        return reply["prompt_eval_count"], reply["response"]

    chat = b'{"messages": [{"role": "user", "content": "%s"}], "max_tokens": 1}' % sent
    assert generate(sent) == generate(json.dumps(meant)[1:-1].encode())
    assert send(served, "/v1/messages", chat).status_code == 400
