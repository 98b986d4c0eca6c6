"""The ctypes boundary. Nothing outside this package calls llama.cpp."""
