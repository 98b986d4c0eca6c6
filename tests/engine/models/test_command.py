import signal
import subprocess
import sys
from contextlib import closing, contextmanager

import llama_cpp
import platformdirs
import pytest

from engine.models.resolve import resolve
from tests.engine.models.tiny_repo import TinyRepo, byte_level
from tests.support.servers import eventually

SPLIT = ["chat-00001-of-00002.gguf", "chat-00002-of-00002.gguf"]
COMMAND = [sys.executable, "-P", "-m", "engine.models"]


def run(spec, cache):
    return subprocess.run([*COMMAND, spec, cache], capture_output=True, text=True)


def partial_files(folder):
    return [file for file in folder.rglob("*") if file.suffix in {".incomplete", ".partial"}]


@contextmanager
def stalled(hub, cache, spec, file):
    """The command, halfway through the download of `file`."""
    hub.stalled.add(file)
    with subprocess.Popen([*COMMAND, spec, cache], stdout=subprocess.PIPE) as child:
        try:
            eventually(lambda: file in hub.downloads, 60)
            yield child
        finally:
            child.kill()
    hub.stalled.clear()


def test_the_real_model_converts_and_answers_a_question():
    done = run("HuggingFaceTB/SmolLM2-135M-Instruct", platformdirs.user_cache_path("warmslot"))
    assert done.returncode == 0, done.stderr
    [path] = done.stdout.splitlines()

    question = [{"role": "user", "content": "What is the capital of France?"}]
    with closing(llama_cpp.Llama(path, n_threads=1, n_threads_batch=1, verbose=False)) as model:
        [choice] = model.create_chat_completion(question, temperature=0, max_tokens=8)["choices"]
        assert model.metadata["tokenizer.ggml.pre"] == "smollm"
    assert "Paris" in choice["message"]["content"]


def test_only_the_path_goes_to_stdout_during_a_conversion(hub, cache):
    hub.repos["acme/tiny"] = TinyRepo().files()
    done = run("acme/tiny", cache)
    assert done.returncode == 0
    assert done.stdout == f"{cache}/models/acme--tiny/tiny-Q8_0.gguf\n"
    assert "Converting" in done.stderr


def test_a_refusal_is_one_line_and_a_failed_exit(hub, cache):
    hub.repos["acme/tiny"] = TinyRepo(tokenizer=byte_level(r"\S+|\s")).files()
    done = run("acme/tiny", cache)
    assert (done.returncode, done.stderr) == (1, "")
    [line] = done.stdout.splitlines()
    assert line.startswith("acme/tiny has no GGUF file and cannot be converted")


def test_an_unreachable_hub_is_one_line_and_a_failed_exit(hub, cache):
    hub.server_close()
    done = run("acme/tiny", cache)
    assert (done.returncode, done.stderr) == (1, "")
    [line] = done.stdout.splitlines()
    assert line.startswith("Cannot reach Hugging Face")


def test_a_stopped_download_leaves_only_whole_files_which_the_next_start_uses(hub, cache):
    hub.repos["acme/chat"] = {file: file.encode() * 100 for file in SPLIT}
    with stalled(hub, cache, "acme/chat", SPLIT[1]) as child:
        assert partial_files(cache.parent)
        child.terminate()
        assert (child.wait(30), child.stdout.read()) == (128 + signal.SIGTERM, b"")
    assert not partial_files(cache.parent)

    assert resolve("acme/chat", cache).with_name(SPLIT[1]).read_text() == SPLIT[1] * 100
    assert hub.downloads == [*SPLIT, SPLIT[1]]


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL], ids=lambda stop: stop.name)
def test_a_stopped_conversion_leaves_nothing_past_the_next_start_of_any_model(hub, cache, stop):
    hub.repos |= {"acme/tiny": TinyRepo().files(), "acme/chat": {"chat.gguf": b"GGUF"}}
    other = resolve("acme/chat", cache)
    with stalled(hub, cache, "acme/tiny", "model.safetensors") as child:
        resolve("acme/chat", cache)
        assert len(partial_files(cache.parent)) == 2, "those of a running process must stay"
        child.send_signal(stop)
        child.wait(30)
    assert bool(partial_files(cache.parent)) == (stop == signal.SIGKILL)

    assert resolve("acme/chat", cache) == other
    assert not partial_files(cache.parent)
    assert resolve("acme/tiny", cache).is_file()
