"""The same few things done through each official SDK, the way its own users write them."""

import json
from contextlib import closing
from typing import Literal, NamedTuple

import anthropic
import ollama
import openai
from pydantic import BaseModel

from tests.support.tiny_models import TOKENS

LIMIT = 12
ROOMY = 400
WITH_USAGE = {"stream_options": {"include_usage": True}}
FORECAST = "Snow all day."
SAMPLING = {"temperature": 0}
# llama-server lets a model talk before a required call, and the tiny ones never stop talking.
CALL_AT_ONCE = SAMPLING | {"logit_bias": [[TOKENS.index(f"<0x{ord('{'):X}>"), 100]]}


class Place(BaseModel):
    city: Literal["Oslo", "Lima"]


PLACE = {
    "type": "object",
    "required": ["city"],
    "properties": {"city": {"type": "string", "enum": ["Oslo", "Lima"]}},
}
FUNCTION = {"name": "weather", "description": "Looks up the weather.", "parameters": PLACE}


class Answer(NamedTuple):
    text: str
    prompt_tokens: int
    cached_tokens: int | None


class ToolLoop(NamedTuple):
    name: str
    arguments: dict
    first: Answer
    second: Answer


class ChatCompletions:
    error, overflow = openai.APIStatusError, "maximum context length is {} tokens"

    def __init__(self, url, key):
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)

    def fields(self, messages, limit=LIMIT, sampling=SAMPLING):
        return {"model": "tiny", "messages": messages, "max_tokens": limit, "extra_body": sampling}

    def answer(self, reply):
        usage = reply.usage
        cached = usage.prompt_tokens_details.cached_tokens
        return Answer(reply.choices[0].message.content, usage.prompt_tokens, cached)

    def ask(self, messages):
        return self.answer(self.client.chat.completions.create(**self.fields(messages)))

    def stream(self, messages, limit=LIMIT):
        """Yields each piece of text, and then the answer as the SDK's helper put it together."""
        fields = self.fields(messages, limit) | WITH_USAGE
        with self.client.chat.completions.stream(**fields) as stream:
            yield from (event.delta for event in stream if event.type == "content.delta")
            yield self.answer(stream.current_completion_snapshot)

    def place(self, messages):
        fields = self.fields(messages, ROOMY)
        reply = self.client.chat.completions.parse(**fields, response_format=Place)
        return reply.choices[0].message.parsed

    def tool_loop(self, messages):
        tools = [{"type": "function", "function": FUNCTION}]
        fields = self.fields(messages, ROOMY, CALL_AT_ONCE) | WITH_USAGE
        forced = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
        with self.client.chat.completions.stream(**fields, **forced) as stream:
            first = stream.get_final_completion()
        message = first.choices[0].message
        (call,) = message.tool_calls
        result = {"role": "tool", "tool_call_id": call.id, "content": FORECAST}
        fields = self.fields([*messages, message, result])
        second = self.client.chat.completions.create(**fields, tools=tools)
        arguments = json.loads(call.function.arguments)
        return ToolLoop(call.function.name, arguments, self.answer(first), self.answer(second))


class Responses(ChatCompletions):
    def fields(self, messages, limit=LIMIT, sampling=SAMPLING):
        return {
            "model": "tiny",
            "input": messages,
            "max_output_tokens": limit,
            "extra_body": sampling,
        }

    def answer(self, reply):
        usage = reply.usage
        return Answer(
            reply.output_text, usage.input_tokens, usage.input_tokens_details.cached_tokens
        )

    def ask(self, messages):
        return self.answer(self.client.responses.create(**self.fields(messages)))

    def stream(self, messages, limit=LIMIT):
        with self.client.responses.stream(**self.fields(messages, limit)) as stream:
            yield from (e.delta for e in stream if e.type == "response.output_text.delta")
            yield self.answer(stream.get_final_response())

    def place(self, messages):
        fields = self.fields(messages, ROOMY)
        return self.client.responses.parse(**fields, text_format=Place).output_parsed

    def tool_loop(self, messages):
        tools = [{"type": "function", **FUNCTION}]
        forced = {"tools": tools, "tool_choice": {"type": "function", "name": "weather"}}
        with self.client.responses.stream(
            **self.fields(messages, ROOMY, CALL_AT_ONCE), **forced
        ) as stream:
            first = stream.get_final_response()
        call = first.output[-1]
        result = {"type": "function_call_output", "call_id": call.call_id, "output": FORECAST}
        fields = self.fields([*messages, *first.output, result])
        second = self.client.responses.create(**fields, tools=tools)
        return ToolLoop(
            call.name, json.loads(call.arguments), self.answer(first), self.answer(second)
        )


class Anthropic:
    error, overflow = anthropic.APIStatusError, r"prompt is too long: \d+ tokens > {} maximum"

    def __init__(self, url, key):
        self.client = anthropic.Anthropic(base_url=url, api_key=key, max_retries=0, timeout=120)

    def fields(self, messages, limit=LIMIT, sampling=SAMPLING):
        system, *rest = messages
        fields = {"model": "tiny", "system": system["content"], "messages": rest}
        return fields | {"max_tokens": limit, "extra_body": sampling}

    def answer(self, reply):
        text = "".join(block.text for block in reply.content if block.type == "text")
        cached = reply.usage.cache_read_input_tokens
        return Answer(text, reply.usage.input_tokens + cached, cached)

    def ask(self, messages):
        return self.answer(self.client.messages.create(**self.fields(messages)))

    def stream(self, messages, limit=LIMIT):
        with self.client.messages.stream(**self.fields(messages, limit)) as stream:
            yield from stream.text_stream
            yield self.answer(stream.get_final_message())

    def place(self, messages):
        fields = self.fields(messages, ROOMY)
        return self.client.messages.parse(**fields, output_format=Place).parsed_output

    def tool_loop(self, messages):
        tools = [{"name": "weather", "description": FUNCTION["description"], "input_schema": PLACE}]
        forced = {"tools": tools, "tool_choice": {"type": "tool", "name": "weather"}}
        with self.client.messages.stream(
            **self.fields(messages, ROOMY, CALL_AT_ONCE), **forced
        ) as stream:
            first = stream.get_final_message()
        call = first.content[-1]
        result = {"type": "tool_result", "tool_use_id": call.id, "content": FORECAST}
        turns = [
            {"role": "assistant", "content": first.content},
            {"role": "user", "content": [result]},
        ]
        second = self.client.messages.create(**self.fields([*messages, *turns]), tools=tools)
        return ToolLoop(call.name, call.input, self.answer(first), self.answer(second))


class Ollama:
    error, overflow = ollama.ResponseError, "maximum context length is {} tokens"

    def __init__(self, url, key):
        self.client = ollama.Client(url, headers={"Authorization": f"Bearer {key}"})

    def fields(self, messages, limit=LIMIT, sampling=SAMPLING):
        options = sampling | {"num_predict": limit, "num_ctx": 2048}
        return {"model": "tiny:latest", "messages": messages, "options": options}

    def answer(self, *replies):
        """This SDK drops `prompt_eval_cached_count`."""
        text = "".join(reply.message.content for reply in replies)
        return Answer(text, replies[-1].prompt_eval_count, None)

    def ask(self, messages):
        return self.answer(self.client.chat(**self.fields(messages)))

    def stream(self, messages, limit=LIMIT):
        replies = []
        with closing(self.client.chat(**self.fields(messages, limit), stream=True)) as stream:
            for reply in stream:
                replies.append(reply)
                yield reply.message.content
        yield self.answer(*replies)

    def place(self, messages):
        reply = self.client.chat(**self.fields(messages, ROOMY), format=Place.model_json_schema())
        return Place.model_validate_json(reply.message.content)

    def tool_loop(self, messages):
        tools = [{"type": "function", "function": FUNCTION}]
        fields = self.fields(messages, ROOMY, CALL_AT_ONCE | {"tool_choice": "required"})
        first = [*self.client.chat(**fields, tools=tools, stream=True)]
        (message,) = (reply.message for reply in first if reply.message.tool_calls)
        call = message.tool_calls[0].function
        results = [{"role": "tool", "tool_name": call.name, "content": FORECAST}]
        second = self.client.chat(**self.fields([*messages, message, *results]), tools=tools)
        return ToolLoop(call.name, call.arguments, self.answer(*first), self.answer(second))


SDKS = [ChatCompletions, Responses, Anthropic, Ollama]
