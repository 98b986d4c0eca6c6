"""From what `--model` says to a GGUF file on disk: find it, download it or convert it.

The gateway imports `names`, so this file imports nothing.
"""
