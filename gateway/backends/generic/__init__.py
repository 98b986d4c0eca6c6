"""Servers that only speak OpenAI's API, such as Ollama, LM Studio and vLLM."""
