"""The inference worker: llama.cpp behind llama-server's HTTP API, with a prefix cache."""
