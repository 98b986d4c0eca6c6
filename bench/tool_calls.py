"""Counts the calls of a small model, on `auto` at temperature 1, that match their schemas."""

import argparse
import json
import tempfile
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jsonschema

from bench import servers, tools

Json = dict[str, Any]
CALLS = 50
TOWNS = ("Oslo", "Lima", "Pune", "Cork", "Kobe", "Graz", "Accra")
QUESTIONS = (
    "What is the weather in {} for the next 12 days, in kelvin?",
    "Book a table in {} for me and two friends at half past seven, outside if they can.",
    "File an urgent ticket: the {} office has no network. Tag it.",
)
TEXT = {"type": "string"}
PROPERTIES: dict[str, Json] = {
    "weather": {
        "town": TEXT,
        "unit": {"enum": ["celsius", "fahrenheit"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 7},
    },
    "book_table": {
        "town": TEXT,
        "guests": {"type": "integer", "minimum": 1},
        "time": {"type": "string", "pattern": "^[0-2][0-9]:[0-5][0-9]$"},
        "outside": {"type": "boolean"},
    },
    "file_ticket": {
        "title": {"type": "string", "maxLength": 40},
        "priority": {"enum": ["p1", "p2", "p3"]},
        "tags": {"type": "array", "items": TEXT, "minItems": 1, "maxItems": 3},
    },
}
SCHEMAS = {
    name: {"type": "object", "properties": p, "required": [*p], "additionalProperties": False}
    for name, p in PROPERTIES.items()
}
EXAMPLE = {"name": "weather", "arguments": '{"town": "Rome", "unit": "celsius", "days": 1}'}
HISTORY = [
    {"role": "user", "content": "How warm is Rome today?"},
    {"role": "assistant", "tool_calls": [{"id": "a", "type": "function", "function": EXAMPLE}]},
    {"role": "tool", "tool_call_id": "a", "content": "21"},
    {"role": "assistant", "content": "It is 21 degrees."},
]


def calls_made(url: str, seed: int) -> list[Json]:
    question = QUESTIONS[seed % len(QUESTIONS)].format(TOWNS[seed % len(TOWNS)])
    functions = [{"name": name, "parameters": schema} for name, schema in SCHEMAS.items()]
    body = {
        "messages": [*HISTORY, {"role": "user", "content": question}],
        "tools": [{"type": "function", "function": function} for function in functions],
        "temperature": 1,
        "seed": seed,
        "max_tokens": 200,
    }
    with urllib.request.urlopen(f"{url}/v1/chat/completions", json.dumps(body).encode()) as reply:
        message = json.load(reply)["choices"][0]["message"]
    return [call["function"] for call in message.get("tool_calls", [])]


def is_valid(call: Json) -> bool:
    try:
        jsonschema.validate(json.loads(call["arguments"]), SCHEMAS[call["name"]])
    except (KeyError, ValueError, jsonschema.ValidationError):
        print("Invalid:", call)
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    template = tools.llama_source() / "models/templates/Qwen-Qwen2.5-7B-Instruct.jinja"
    flags = ("--model", parser.parse_args().model, "--chat-template-file", template)
    calls, asked = list[Json](), 0
    with (
        tempfile.TemporaryDirectory() as cache,
        servers.warmslot("--cache-dir", cache, "--kv-tokens", 4096, *flags) as server,
        ThreadPoolExecutor(8) as threads,
    ):
        while len(calls) < CALLS and asked < 10 * CALLS:
            for made in threads.map(partial(calls_made, server.url), range(asked, asked + 8)):
                calls += made
            asked += 8
    print(f"{sum(map(is_valid, calls))} of {len(calls)} calls, in {asked} replies, are valid.")


if __name__ == "__main__":
    main()
