"""Settings as people type them."""

import os
import re

import pytest

from engine.protocol.errors import StartupError
from gateway.config import loading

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
        ("ctx-size = 512", "did you mean 'ctx'?"),
        (CLEAN + "taem = 'a'", "keys.0: unknown setting 'taem'; did you mean 'team'?"),
        (CLEAN + "port = 1", "'port' belongs above the file's first [table]"),
        (CLEAN + "[[keys]]\nname = 'Zoë'\nkey = 'b'", "two keys have the same name"),
        ("[[keys]]\nname = 'a'", "either 'key' or 'key_sha256'"),
        ("cache_ram = '1,5g'", "cache_ram: '1,5g' is not a size"),
        ("cache_ram = -1", "cache_ram: -1 is not a size"),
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
