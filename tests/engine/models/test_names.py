import subprocess
import sys

import pytest

from engine.models.names import HubName, display_name, hub_name, local_path, shards
from engine.protocol.errors import StartupError


def write(path, content=b"GGUF"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


@pytest.fixture
def split(tmp_path):
    return [write(tmp_path / "split" / f"big-v1.5-0000{n}-of-00003.gguf") for n in (1, 2, 3)]


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("acme/Chat-1.5B", HubName("acme/Chat-1.5B")),
        (" acme/chat:q4_k_m\n", HubName("acme/chat", "Q4_K_M")),
        ("acme/chat:latest", HubName("acme/chat")),
        ("hf.co/acme/chat:UD-Q4_K_XL", HubName("acme/chat", "UD-Q4_K_XL")),
        ("hf.co/acme/chat.gguf", HubName("acme/chat.gguf")),
        ("https://huggingface.co/acme/chat/", HubName("acme/chat")),
        ("https://huggingface.co/acme/chat/tree/main", HubName("acme/chat")),
        ("https://huggingface.co/acme/chat?library=x", HubName("acme/chat")),
        ("huggingface.co/acme/chat/resolve/v2/a.gguf?x=1", HubName("acme/chat", "A.GGUF", "v2")),
        ("models/chat.gguf", None),
        ("./acme/chat", None),
        ("~/chat", None),
        ("/acme/chat", None),
        ("https://example.com/acme/chat", None),
    ],
)
def test_hub_names_are_understood_as_people_paste_them(spec, expected):
    assert hub_name(spec) == expected


def test_a_file_that_exists_wins_over_a_repo_of_the_same_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert local_path("acme/chat") is None
    file = write(tmp_path / "acme" / "chat")
    assert local_path("acme/chat") == file


def test_a_path_may_have_a_tilde_and_spaces(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    file = write(tmp_path / "my models" / "a b.gguf")
    assert local_path("~/my models/a b.gguf") == file


def test_any_shard_stands_for_the_whole_model(split):
    assert local_path(str(split[2])) == split[0]
    assert shards(split[0]) == split


def test_a_folder_stands_for_its_only_model(split):
    for other in ["mmproj-f16.gguf", "README.md", "._big.gguf"]:
        write(split[0].with_name(other))
    assert local_path(str(split[0].parent)) == split[0]


def test_the_folders_above_a_model_do_not_make_it_a_companion(tmp_path):
    (folder := tmp_path / "drafts").mkdir()
    model = write(folder / "chat.gguf")
    assert local_path(str(folder)) == model


def test_a_link_keeps_its_own_name(tmp_path):
    link = tmp_path / "chat.gguf"
    link.symlink_to(write(tmp_path / "blob"))
    assert local_path(str(link)) == link


def test_a_missing_shard_is_named(split):
    split[1].unlink()
    with pytest.raises(StartupError, match=f"missing: {split[1]}"):
        local_path(str(split[0]))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("", "not found"),
        ("models/absent.gguf", "not found"),
        ("two/page.gguf", "not a GGUF file"),
        ("two", "several models.*a.gguf, page.gguf"),
        ("none", "no GGUF model"),
        ("x" * 300, "Cannot read"),
    ],
)
def test_a_wrong_path_says_what_is_wrong(tmp_path, monkeypatch, spec, message):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "two" / "a.gguf")
    write(tmp_path / "two" / "page.gguf", b"<html>")
    write(tmp_path / "none" / "model.safetensors")
    with pytest.raises(StartupError, match=message):
        local_path(spec)


def test_a_model_is_shown_by_its_hub_name_or_its_file_name(split):
    assert display_name("acme/chat:q8_0") == "acme/chat:q8_0"
    assert display_name(str(split[1])) == "big-v1.5"
    assert display_name(str(split[1].parent)) == "big-v1.5"


def test_resolving_loads_no_heavy_library_until_it_must_fetch():
    code = "import sys, engine.models.resolve; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"llama_cpp", "huggingface_hub.hf_api", "httpx2", "numpy"} & set(loaded)
