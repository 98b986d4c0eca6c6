"""How a chat template has its model write thinking and tool calls, and how to read and enforce it.

Nothing here needs a model or llama.cpp, so the gateway uses it too.
"""
