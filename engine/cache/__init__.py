"""The prefix cache: slots in llama.cpp's KV pool, over hash-named blocks in RAM and on disk."""
