"""One conversation with thinking and two tool calls, as each dialect spells it."""

from gateway.dialects.anthropic import Messages
from gateway.dialects.ollama import Chat
from gateway.dialects.responses import Responses
from tests.gateway.dialects.support import WEATHER

SYSTEM, QUESTION, THOUGHT, REMARK = "Be brief.", "Oslo or Kyōto?", "Two cities.", "Let me look."
# The id, the arguments as an object and as text, and the result.
CALLS = [
    ("call_2_0", {"unit": "C", "city": "Oslo"}, '{"unit": "C", "city": "Oslo"}', "Snow"),
    ("call_2_1", {"city": "Kyōto"}, '{"city": "Kyōto"}', "Rain"),
]
FUNCTION = {"name": "weather", "description": "Looks up.", "parameters": WEATHER}

OPENAI = {
    "messages": [
        {"role": "system", "content": SYSTEM},
        {"role": "user", "content": QUESTION},
        {
            "role": "assistant",
            "content": REMARK,
            "reasoning_content": THOUGHT,
            "tool_calls": [
                {"id": id_, "type": "function", "function": {"name": "weather", "arguments": text}}
                for id_, _, text, _ in CALLS
            ],
        },
        *({"role": "tool", "content": out, "tool_call_id": id_} for id_, *_, out in CALLS),
        {"role": "user", "content": "So?"},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
}
ANTHROPIC = {
    "model": "tiny",
    "max_tokens": 9,
    "system": SYSTEM,
    "messages": [
        {
            "role": "user",
            "content": [{"type": "text", "text": QUESTION, "cache_control": {"type": "ephemeral"}}],
        },
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": THOUGHT, "signature": "x"},
                {"type": "text", "text": REMARK},
                *(
                    {"type": "tool_use", "id": id_, "name": "weather", "input": arguments}
                    for id_, arguments, *_ in CALLS
                ),
            ],
        },
        {
            "role": "user",
            "content": [
                *({"type": "tool_result", "tool_use_id": i, "content": o} for i, *_, o in CALLS),
                {"type": "text", "text": "So?"},
            ],
        },
    ],
    "tools": [{"input_schema": WEATHER, "description": "Looks up.", "name": "weather"}],
    "tool_choice": {"type": "auto"},
    "thinking": {"type": "enabled", "budget_tokens": 1024},
    "stop_sequences": ["END"],
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": WEATHER}},
}
RESPONSES = {
    "model": "tiny",
    "instructions": SYSTEM,
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": QUESTION}]},
        {"type": "reasoning", "summary": [], "content": [{"text": THOUGHT}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": REMARK}]},
        *(
            {"type": "function_call", "call_id": id_, "name": "weather", "arguments": text}
            for id_, _, text, _ in CALLS
        ),
        *({"type": "function_call_output", "call_id": i, "output": o} for i, *_, o in CALLS),
        {"type": "message", "role": "user", "content": "So?"},
    ],
    "tools": [{"type": "function", "strict": False, **FUNCTION}],
    "tool_choice": {"type": "function", "name": "weather"},
    "reasoning": {"effort": "low"},
    "text": {"format": {"type": "json_schema", "name": "w", "schema": WEATHER}},
    "max_output_tokens": 9,
}
OLLAMA = {
    "model": "tiny",
    "messages": [
        {"role": "system", "content": SYSTEM},
        {"role": "user", "content": QUESTION},
        {
            "role": "assistant",
            "thinking": THOUGHT,
            "content": REMARK,
            "tool_calls": [
                {"function": {"name": "weather", "arguments": arguments}}
                for _, arguments, *_ in CALLS
            ],
        },
        *({"role": "tool", "tool_name": "weather", "content": out} for *_, out in CALLS),
        {"role": "user", "content": "So?"},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "options": {"num_predict": 9, "stop": ["END"]},
    "format": WEATHER,
    "think": "low",
}
BY_DIALECT = {Messages: ANTHROPIC, Responses: RESPONSES, Chat: OLLAMA}
