"""llama-server's `--models-preset` files and `--models-dir` folders."""

import re

import pytest

from engine.protocol.errors import StartupError
from tests.support.flags import parsed

PRESET = """\
version = 1

; For every model.
[*]
c = 8192
n-gpu-layers = 8
no-mmap = true
jinja = true

[org/Chat-GGUF:UD-q4_k_xl]
ngl = 123 ; all of them
LLAMA_ARG_CTX_SIZE = 4096
LLAMA_ARG_UBATCH = 256
LLAMA_ARG_CACHE_RAM = 0
slots = 1
load-on-startup = on
chat-template-kwargs = {"style": "a=b"}

[local coder]
model = coder.gguf
alias = fast, small
mmap = true
fa = on
lora-scaled = style.gguf:0.5
context-shift = false
sleep-idle-seconds = 60
"""


@pytest.fixture
def load(tmp_path):
    (tmp_path / "coder.gguf").write_bytes(b"GGUF")

    def load(text, flags=""):
        (file := tmp_path / "models.ini").write_bytes(text.encode())
        return parsed(f"--models-preset {file} {flags}")

    return load


def test_a_preset_is_read_as_llama_server_reads_it(load, tmp_path):
    settings = load(PRESET)

    chat, coder = settings.local_models()
    assert chat.source == chat.served_name == "org/Chat-GGUF:UD-q4_k_xl"
    assert chat.alias == ["org/Chat-GGUF:Q4_K_XL"]
    assert (chat.ctx, chat.gpu_layers, chat.ubatch_size, chat.slots) == (4096, 123, 256, None)
    assert chat.chat_template_kwargs == {"style": "a=b"} and chat.load_on_startup and not chat.mmap
    assert (coder.served_name, coder.alias) == ("local coder", ["fast", "small"])
    assert (coder.ctx, coder.gpu_layers, coder.flash_attn, coder.idle_unload) == (8192, 8, "on", 60)
    assert coder.source == str(tmp_path / "coder.gguf") and coder.mmap and not coder.load_on_startup
    assert [(one.path, one.scale) for one in coder.lora] == [(tmp_path / "style.gguf", 0.5)]
    assert settings.notice.endswith("--jinja, --cache-ram in a preset, --slots, --no-context-shift")


def test_flags_win_over_a_preset_which_wins_over_variables(load, monkeypatch):
    monkeypatch.setenv("WARMSLOT_GPU_LAYERS", "1")
    monkeypatch.setenv("WARMSLOT_TOP_K", "2")
    models = load(PRESET, "--ctx-size 512").local_models()
    assert [(m.ctx, m.gpu_layers, m.top_k) for m in models] == [(512, 123, 2), (512, 8, 2)]


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ("\n", "\r\n"),
        ("version", "\ufeffversion"),
        (" = ", "="),
        ("\n", " \t\n  "),
        ("[local coder]", "[ local coder ] # ours"),
        ("coder.gguf", '"coder.gguf"'),
        ("n-gpu-layers", "N_GPU_LAYERS"),
        ("true", "True"),
        ("model =", "m ="),
    ],
)
def test_a_typed_form_means_what_the_clean_one_does(load, clean, typed):
    assert load(PRESET.replace(clean, typed)) == load(PRESET)


def test_sections_apply_to_the_models_of_a_folder(load, tmp_path):
    (tmp_path / "split").mkdir()
    for name in ("split/m-00001-of-00002", "split/m-00002-of-00002", "mmproj-coder"):
        (tmp_path / f"{name}.gguf").write_bytes(b"GGUF")
    settings = load("[*]\nc = 512\n[split]\nc = 1024", f"--models-dir {tmp_path} -m org/own")

    found = [(model.served_name, model.ctx) for model in settings.local_models()]
    assert found == [("org/own", None), ("coder", 512), ("split", 1024)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[*]\nctk = q9", "models.ini [*] ctk: Input should be 'f32'"),
        ("[a/b]\nc = 512\nngl = many", "models.ini [a/b] ngl: Input should be a valid integer"),
        ("[a/b]\ntmep = 1", "models.ini [a/b] tmep: unknown setting 'tmep'; did you mean 'temp'?"),
        ("[a/b]\nmmproj = p", "models.ini [a/b] mmproj: Warmslot does not have llama-server's"),
        ("[a/b]\njinja = false", "llama-server's flag --no-jinja"),
        ("[a/b]\nmlock = maybe", "models.ini [a/b] mlock: 'maybe' is neither on nor off"),
        ("[a/b]\ncommand = ls", "models.ini [a/b] command: belongs in a [[model]] table"),
        ("[a/b]\n--mlock", "models.ini line 2 is neither"),
        ("c = 512", "models.ini line 1: put 'c' under [*]"),
        ("[mine]\nc = 512", "models.ini [mine]: give it a 'model'"),
        ("[a/b]\n[a/b]", "models.ini line 2: each [section] needs a name of its own"),
        ("[a/b]\nalias = x\n[c/d]\na = x", "the same name or alias, 'x'"),
    ],
)
def test_a_mistake_is_named_with_its_place(load, text, cause):
    with pytest.raises(StartupError, match=re.escape(cause)):
        load(text)
