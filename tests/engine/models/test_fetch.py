import huggingface_hub
import pytest

from engine.models.names import shards
from engine.models.resolve import resolve
from engine.protocol.errors import StartupError
from tests.engine.models.tiny_repo import TinyRepo

SPLIT = ["Q8_0/chat-00001-of-00002.gguf", "Q8_0/chat-00002-of-00002.gguf"]


@pytest.fixture(autouse=True)
def repos(hub):
    files = [*SPLIT, "chat-Q4_K_M.gguf", "mmproj-Q8_0.gguf", "model.safetensors"]
    hub.repos["acme/chat"] = {file: file.encode() for file in files}
    hub.repos["acme/tiny"] = TinyRepo().files()


def test_every_shard_of_the_quant_is_downloaded_and_nothing_else(hub, cache):
    first = resolve("acme/chat:q8_0", cache)
    assert [shard.read_text() for shard in shards(first)] == SPLIT
    assert hub.downloads == SPLIT


@pytest.mark.parametrize("spec", ["acme/chat", "acme/chat:Q8_0", "acme/tiny"])
def test_a_second_start_makes_no_request(hub, cache, spec):
    first = resolve(spec, cache)
    hub.requests = 0
    assert resolve(spec, cache) == first
    assert hub.requests == 0


def test_each_quant_is_remembered_separately(cache):
    resolve("acme/chat:Q8_0", cache)
    assert resolve("acme/chat", cache).name == "chat-Q4_K_M.gguf"


def test_a_deleted_shard_is_fetched_again(cache):
    last = shards(resolve("acme/chat:Q8_0", cache))[-1]
    last.unlink()
    resolve("acme/chat:Q8_0", cache)
    assert last.read_text() == SPLIT[-1]


def test_with_the_hub_down_a_file_downloaded_under_another_name_is_used(hub, cache):
    downloaded = resolve("acme/chat:Q4_K_M", cache)
    hub.server_close()
    assert resolve("acme/chat", cache) == downloaded
    with pytest.raises(StartupError, match="Cannot reach Hugging Face"):
        resolve("acme/chat:Q8_0", cache)


@pytest.mark.parametrize("repo", ["acme/chat", "acme/tiny"])
def test_a_gated_repo_says_how_to_get_access(hub, cache, repo):
    hub.gated.add(repo)
    with pytest.raises(StartupError, match=r"gated.*HF_TOKEN"):
        resolve(repo, cache)


@pytest.mark.parametrize(
    ("spec", "message"),
    [("acme/absent", "Check the spelling"), ("hf.co/acme/chat/tree/v9", "no such branch")],
)
def test_a_name_that_the_hub_lacks_is_explained(cache, spec, message):
    with pytest.raises(StartupError, match=message):
        resolve(spec, cache)


def test_an_unusable_cache_folder_is_named(cache):
    cache.write_text("a file")
    with pytest.raises(StartupError, match=f"Cannot store acme/tiny.*{cache}"):
        resolve("acme/tiny", cache)


def publish(hub, branch, number, *files):
    hub.branches[branch] = f"{number:040}"
    hub.repos["acme/chat"] = dict.fromkeys(files, f"{branch} {number}".encode())


def test_with_the_hub_down_every_commit_that_the_branch_has_had_is_searched(hub, cache):
    for number, quant in enumerate(["Q4_K_M", "Q8_0", "F16"]):
        publish(hub, "main", number, "a-Q4_K_M.gguf", "a-Q8_0.gguf", "a-F16.gguf")
        resolve(f"acme/chat:{quant}", cache)
    huggingface_hub.hf_hub_download("acme/chat", "a-Q8_0.gguf")
    hub.server_close()

    assert resolve("acme/chat", cache).read_text() == "main 0"
    assert resolve("acme/chat:a-Q8_0.gguf", cache).read_text() == "main 2"


@pytest.mark.parametrize("by_us", [True, False])
def test_with_the_hub_down_no_revision_gets_the_weights_of_another(hub, cache, tmp_path, by_us):
    for number, (branch, file) in enumerate([("main", "a-F16.gguf"), ("dev", "a-Q4_K_M.gguf")]):
        publish(hub, branch, number, file)
        if by_us:
            resolve(f"hf.co/acme/chat/tree/{branch}", tmp_path / "another cache")
        else:
            huggingface_hub.hf_hub_download("acme/chat", file, revision=branch)
    hub.server_close()

    assert resolve("acme/chat", cache).read_text() == "main 0"
    assert resolve("hf.co/acme/chat/tree/dev", cache).read_text() == "dev 1"
    assert resolve(f"hf.co/acme/chat/tree/{1:040}", cache).read_text() == "dev 1"
    for spec in ["acme/chat:Q4_K_M", "hf.co/acme/chat:F16/tree/dev", "hf.co/acme/chat/tree/v2"]:
        with pytest.raises(StartupError, match="Cannot reach Hugging Face"):
            resolve(spec, cache)


def test_a_draft_head_that_was_once_taken_for_the_model_is_not_used_again(hub, cache):
    publish(hub, "main", 1, "MTP/a-Q8_0.gguf", "a-Q4_0.gguf")
    model = resolve("acme/chat", cache)
    [note] = cache.rglob("*.path")
    note.write_text(huggingface_hub.hf_hub_download("acme/chat", "MTP/a-Q8_0.gguf"))
    assert resolve("acme/chat", cache) == model


def test_a_partial_file_that_an_older_client_can_resume_is_left_alone(cache):
    blobs = resolve("acme/chat", cache).resolve().parent
    (resumable := blobs / f"{'a' * 64}.incomplete").touch()
    (dead := blobs / f"{'a' * 64}.0123abcd.incomplete").touch()
    resolve("acme/chat", cache)
    assert (resumable.exists(), dead.exists()) == (True, False)
