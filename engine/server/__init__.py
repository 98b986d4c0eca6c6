"""A worker's HTTP side: llama-server's API, and a few additions for the gateway."""
