"""The three shapes of an answer: OpenAI chat, OpenAI text and llama.cpp's native completion."""
