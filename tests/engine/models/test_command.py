import subprocess
import sys
from contextlib import closing

import llama_cpp
import platformdirs

from tests.engine.models.tiny_repo import TinyRepo, byte_level


def run(spec, cache):
    command = [sys.executable, "-P", "-m", "engine.models", spec, cache]
    return subprocess.run(command, capture_output=True, text=True)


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
    assert (done.returncode, done.stdout) == (1, "")
    [line] = done.stderr.splitlines()
    assert line.startswith("acme/tiny has no GGUF file and cannot be converted")


def test_an_unreachable_hub_is_one_line_and_a_failed_exit(hub, cache):
    hub.server_close()
    done = run("acme/tiny", cache)
    assert (done.returncode, done.stdout) == (1, "")
    [line] = done.stderr.splitlines()
    assert line.startswith("Cannot reach Hugging Face")
