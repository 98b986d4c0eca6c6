"""Writes a tiny random-weight chat model for each architecture that llama.cpp knows.

llama.cpp's own `test-llama-archs` writes the weights. Each model then gets an ASCII tokenizer, a
chat template, a longer context, and norms and scales of one. Its logits then depend on the prompt.
"""

import itertools
import string
import subprocess
import tempfile
from importlib.metadata import version
from pathlib import Path

import gguf
import numpy as np
from filelock import FileLock

from bench import tools

CONTEXT = 4096
SPECIAL = ["<unk>", "<s>", "<|im_end|>", "<|im_start|>"]
CHARACTERS = ["▁", "\n", *string.ascii_letters, *string.digits, *string.punctuation]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write(folder: Path, pattern: str = ".") -> list[Path]:
    """Of the architectures whose names match: `qwen35-dense.gguf`, `llama-moe.gguf` and so on."""
    with tempfile.TemporaryDirectory() as scratch:
        _run([_generator(), "--seed", "1", "--arch", pattern, "--out", scratch])
        raws = sorted(Path(scratch).glob("*.gguf"))
        for raw in raws:
            _make_chat_model(raw, folder / raw.name)
            raw.unlink()
    return [folder / raw.name for raw in raws]


def _generator() -> Path:
    source, libraries = tools.llama_source(), tools.llama_libraries()
    program = tools.TOOLS / f"test-llama-archs-{version('llama-cpp-python')}"
    includes = [f"-I{source / name}" for name in ("include", "common", "ggml/include", "vendor")]
    links = [f"-l{name}" for name in ("llama-common", "llama", "ggml", "ggml-base")]
    compile_ = ["c++", "-std=c++17", "-O0", *includes, source / "tests/test-llama-archs.cpp"]
    with FileLock(f"{program}.lock"):
        if not program.exists():
            unfinished = Path(f"{program}.unfinished")
            _run([*compile_, f"-L{libraries}", *links, f"-Wl,-rpath,{libraries}", "-o", unfinished])
            unfinished.replace(program)
    return program


def _run(command: list[object]) -> None:
    step = subprocess.run([*map(str, command)], capture_output=True, text=True, errors="replace")
    if step.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{step.stderr[-3000:]}")


def _make_chat_model(raw: Path, target: Path) -> None:
    model = gguf.GGUFReader(raw)
    architecture = model.fields["general.architecture"].contents()
    out = gguf.GGUFWriter(target, architecture)
    has_learned_positions = any(t.name.startswith("position_embd") for t in model.tensors)
    for name, field in model.fields.items():
        if name.startswith(("GGUF.", "tokenizer.", "general.architecture")):
            continue
        value = field.contents()
        if name == f"{architecture}.context_length" and not has_learned_positions:
            value = CONTEXT
        if value != []:
            out.add_key_value(name, value, *field.types[:2])
    _add_tokenizer(out, len(model.fields["tokenizer.ggml.tokens"].data))
    for tensor in model.tensors:
        data = np.array(tensor.data)
        if "norm" in tensor.name and tensor.name.endswith(".weight"):
            # Gemma 4 does not scale its attention, so unit queries would make it chaotic.
            data[...] = 0.1 if architecture == "gemma4" and "attn_q_norm" in tensor.name else 1
        elif tensor.name.endswith("scale"):
            data[...] = 1
        out.add_tensor(tensor.name, data, raw_dtype=tensor.tensor_type)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def _add_tokenizer(out: gguf.GGUFWriter, size: int) -> None:
    fillers = ("".join(word) for word in itertools.product("QXZJKVWY", repeat=5))
    tokens = list(itertools.islice(itertools.chain(SPECIAL, CHARACTERS, fillers), size))
    kinds = gguf.TokenType
    out.add_tokenizer_model("llama")
    out.add_token_list(tokens)
    out.add_token_scores([0.0] * size)
    out.add_token_types([kinds.UNKNOWN, *[kinds.CONTROL] * 3, *[kinds.NORMAL] * (size - 4)])
    out.add_bos_token_id(1)
    out.add_eos_token_id(2)
    out.add_add_space_prefix(False)
    out.add_chat_template(TEMPLATE)
