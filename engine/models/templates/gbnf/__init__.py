"""Grammars in llama.cpp's GBNF, for a server that samples by itself. Start at `replies.py`."""
