"""A LoRA adapter's weights. They are freed with their model."""

import ctypes
from pathlib import Path

import llama_cpp as llama

from engine.llama import library
from engine.llama.model import Model
from engine.protocol.errors import StartupError


class LoraAdapter:
    def __init__(self, model: Model, path: Path) -> None:
        """Before any context that will use it, since a context sizes its graphs at the start."""
        library.take_error()  # an older one would pass for the reason
        handle = llama.llama_adapter_lora_init(model.handle, bytes(path))
        if not handle:
            raise StartupError(f"cannot load the adapter {path}: {library.take_error()}")
        if llama.llama_adapter_get_alora_n_invocation_tokens(handle):
            raise StartupError(
                f"{path} is an activated LoRA, which applies only after its invocation tokens. "
                "The engine applies an adapter to every token, so serve it with llama-server."
            )
        self.handle = handle

    def metadata(self, key: str) -> str:
        size = llama.llama_adapter_meta_val_str(self.handle, key.encode(), b"", 0)
        value = ctypes.create_string_buffer(max(0, size) + 1)
        llama.llama_adapter_meta_val_str(self.handle, key.encode(), value, len(value))
        return value.value.decode(errors="replace")
