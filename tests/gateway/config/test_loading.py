"""Settings as people type them."""

import os
import re

import pytest

from engine.models.names import hub_name
from engine.protocol.errors import StartupError
from gateway.config import loading

FILE_URL = "https://huggingface.co/c/d/blob/main/d.gguf"
CLEAN = """\
ctx = 32768
cache_ram = "4GiB"
upstream = ["http://gpu:8080"]

[[keys]]
name = "Zoë"
key = "secret"
"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("WARMSLOT_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path / "my home"))
    return tmp_path / "my home"


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8", **flags):
        (file := tmp_path / "warmslot.toml").write_bytes(text.encode(encoding))
        return loading.load(file, flags)

    return load


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ("\n", "\r\n"),
        ("ctx", "\ufeffctx"),
        ("ctx", "version = 1\nctx"),
        ("cache_ram", "Cache-RAM"),
        ("name", "NAME"),
        *(("32768", size) for size in ('"32k"', '"32 K"', '"32768"', "32_768")),
        *(('"4GiB"', size) for size in ('"4g"', '"4 GiB"', '" 4gb "', '"4.0G"', '"4096M"', "4096")),
        *(
            ("http://gpu:8080", url)
            for url in ("gpu:8080", "gpu:8080/", "gpu:8080/v1", " HTTP://GPU:8080/v1/ ")
        ),
        ('["http://gpu:8080"]', '"http://gpu:8080"'),
        ('upstream = ["http://gpu:8080"]', '[[upstream]]\nurl = "gpu:8080"'),
        ('"secret"', '" secret "'),
        *(("ctx", key) for key in ("c", "ctx_size", "CTX-SIZE")),
        ("ctx", "np = -1\nt = -1\nno_mmap = false\nfa = 'Auto'\nngl = 'auto'\nctx"),
        ("ctx", 'overflow = "Error"\ngpu_layers = "ALL"\nctx'),
    ],
)
def test_a_typed_form_means_what_the_clean_one_does(load, clean, typed):
    expected = load(CLEAN)
    assert (expected.ctx, expected.cache_ram, expected.keys[0].name) == (32768, 4 * 2**30, "Zoë")
    assert load(CLEAN.replace(clean, typed)) == expected


def test_an_upstream_keeps_its_scheme_and_its_folder(load):
    (upstream,) = load('upstream = "https://[::1]:8443/llama/v1"').upstream
    assert upstream.url == "https://[::1]:8443/llama"


def test_a_tilde_is_the_home_folder(load, home):
    settings = load('cache_dir = "~/warm cache"', chat_template_file="~/a b.jinja")
    assert settings.cache_dir == home / "warm cache"
    assert settings.chat_template_file == home / "a b.jinja"


def test_paths_start_from_the_files_folder_and_repos_are_left_alone(load, tmp_path):
    (tmp_path / "my model.gguf").touch()
    settings = load(
        'model = ["my model.gguf", "owner/repo:Q4_K_M"]\nwarm = " agent.txt"\n'
        '[[upstream]]\nurl = "https://gpu"\nca-file = "ca.pem"'
    )

    sources = [model.source for model in settings.model]
    assert sources == [str(tmp_path / "my model.gguf"), "owner/repo:Q4_K_M"]
    assert settings.warm == [tmp_path / "agent.txt"]
    assert settings.upstream[0].ca_file == tmp_path / "ca.pem"


def test_a_models_table_wins_over_the_top_level_in_any_spelling(load, tmp_path, monkeypatch):
    monkeypatch.setenv("WARMSLOT_TEMP", "0.5")
    monkeypatch.setenv("WARMSLOT_ROPE_SCALE", "4")
    monkeypatch.setenv("WARMSLOT_ALIASES", '{"gpt-4o": "a/b"}')
    monkeypatch.setenv("WARMSLOT_TOOLS", "a variable of somebody else's")
    settings = load(
        """
        no_mmap = true
        chat_template_file = "all.jinja"
        lora = ["all.gguf"]
        [[model]]
        source = "a/b"
        [[model]]
        hf = "c/d:Q8_0"
        hf_file = "d.gguf"
        mmap = true
        n_gpu_layers = 3
        temperature = 0
        jinja = true
        chat_template = "chatml"
        lora = {path = "~/a,b.gguf", scale = 2}
        lora_scaled = "half.gguf:0.5"
        chat_template_kwargs = {Style = "x"}
        """,
        ngl="7",
    )

    first, second = settings.local_models()
    assert (first.mmap, first.gpu_layers, first.temperature) == (False, 7, 0.5)
    assert (second.mmap, second.gpu_layers, second.temperature) == (True, 3, 0)
    assert first.rope_freq_scale == second.rope_freq_scale == 0.25
    assert first.chat_template_file == tmp_path / "all.jinja" and not first.template_text
    assert second.chat_template_file is None and "<|im_start|>" in second.template_text
    assert [(one.path, one.scale) for one in first.lora + second.lora] == [
        (tmp_path / "all.gguf", 1),
        (tmp_path / "my home/a,b.gguf", 2),
        (tmp_path / "half.gguf", 0.5),
    ]
    assert second.chat_template_kwargs == {"Style": "x"}
    assert (second.served_name, hub_name(second.source)) == ("c/d:Q8_0", hub_name(FILE_URL))
    assert settings.aliases == {"gpt-4o": "a/b"} and settings.notice.endswith(": --jinja")


def test_flags_win_over_variables_and_variables_over_the_file(load, monkeypatch):
    for name, value in {"PORT": "2", "WORKERS": "2", "CTX": "", "UPSTREAM": "a:1, b:2"}.items():
        monkeypatch.setenv(f"WARMSLOT_{name}", value)
    settings = load("port = 1\nworkers = 1\nctx = 512", port="3")

    assert (settings.port, settings.workers, settings.ctx) == (3, 2, 512)
    assert [upstream.url for upstream in settings.upstream] == ["http://a:1", "http://b:2"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("cahce_ram = 1", "unknown setting 'cahce_ram'; did you mean 'cache_ram'?"),
        ("ctx-sise = 512", "did you mean 'ctx_size'?"),
        ("mmproj = 'a'", "llama-server's flag --mmproj. A [[model]] with a `command`"),
        ("[[model]]\nsource = 'a/b'\nctk = 'q9'", "model.0.cache_type_k: Input should be"),
        (
            "[[model]]\nsource = 'a/b'\ntmep = 1",
            "model.0: unknown setting 'tmep'; did you mean 'temp'",
        ),
        ("[[model]]\nname = 'a'\ncommand = 'x'\nc = 512", "'ctx' is the engine's"),
        ("fa = false\n[[model]]\nsource = 'a/b'\nctv = 'q8_0'", "a/b: --cache-type-v q8_0 needs"),
        ("[[model]]\nsource = 'a/b'\n[[model]]\nsource = 'c/d'\nalias = 'a/b'", "alias, 'a/b'"),
        (CLEAN + "taem = 'a'", "keys.0: unknown setting 'taem'; did you mean 'team'?"),
        (CLEAN + "port = 1", "'port' belongs above the file's first [table]"),
        (CLEAN + "[[keys]]\nname = 'Zoë'\nkey = 'b'", "two keys have the same name"),
        ("[[keys]]\nname = 'a'", "either 'key' or 'key_sha256'"),
        ("cache_ram = '1,5g'", "cache_ram: '1,5g' is not a size"),
        ("cache_ram = -2", "cache_ram: -2 is not a size"),
        ("cache_dir = '~models'", "did you mean ~/models?"),
        ("upstream = 'http://me:secret@gpu'", "a key goes in 'key'"),
        ("upstream = 'gpu:port'", "upstream.0.url"),
        ("version = 2", "version"),
        ("\nhost = localhost", "line 2"),
    ],
)
def test_a_mistake_is_named_and_no_secret_is_quoted(load, text, cause):
    with pytest.raises(StartupError, match=re.escape(cause)) as raised:
        load(text)
    assert "secret" not in str(raised.value)


def test_a_file_in_another_encoding_is_refused_with_the_fix(load):
    with pytest.raises(StartupError, match="Save it as UTF-8"):
        load(CLEAN, "utf-16")
