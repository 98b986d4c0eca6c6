"""Fill-in-the-middle on the engine, against llama-server on the same file."""

import pytest

from tests.support import tiny_models
from tests.support.servers import gateway, llama_server, post, stream, text

# Bytes that no test writes stand in for the special tokens.
ROLES = {"pre": "<0x01>", "suf": "<0x02>", "mid": "<0x03>", "rep": "<0x04>", "sep": "<0x05>"}
MODELS = {"plain": ["pre", "suf", "mid"], "repository": list(ROLES)}
GREEDY = {"n_predict": 8, "temperature": 0, "ignore_eos": True}
CURSOR = {"input_prefix": "def add(a, b):\n  ", "input_suffix": "\n\nprint('<|im_end|>')"}
FILES = [{"filename": "é.py", "text": "import a\n"}, {"text": "b = 1"}]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("coders")
    for name, roles in MODELS.items():
        ids = {
            f"tokenizer.ggml.fim_{r}_token_id": tiny_models.TOKENS.index(ROLES[r]) for r in roles
        }
        tiny_models.write("full", folder / f"{name}.gguf", metadata=ids)
    return {name: folder / f"{name}.gguf" for name in MODELS}


@pytest.fixture(scope="module")
def ours(files):
    with gateway("-m", files["plain"], "-m", files["repository"], "--ctx", 1024) as server:
        yield server


def ask(server, **fields):
    return post(server, "/infill", {"model": "plain"} | GREEDY | CURSOR | fields)


def infill(server, **fields):
    response = ask(server, **fields)
    assert response.status_code == 200, response.text
    return response.json()


@pytest.mark.parametrize("model", MODELS)
def test_the_prompt_is_llama_servers_with_the_bos_token_first(ours, files, model):
    with llama_server(files[model], "--ctx-size", 8192, "--parallel", 1) as theirs:
        for fields in ({}, {"prompt": "return"}, {"input_extra": FILES}, {"input_prefix": ""}):
            expected = "<s>" + infill(theirs, **fields)["prompt"].replace("<s>", "")
            assert infill(ours, model=model, **fields)["prompt"] == expected


def test_a_stream_and_ollamas_suffix_give_the_same_text(ours):
    chunks = stream(ours, "/infill", {"model": "plain"} | GREEDY | CURSOR)
    body = {"model": "plain", "prompt": CURSOR["input_prefix"], "suffix": CURSOR["input_suffix"]}
    options = {"num_predict": 8, "temperature": 0, "ignore_eos": True}
    generated = post(ours, "/api/generate", body | {"stream": False, "options": options})

    expected = infill(ours)["content"]
    assert expected and "".join(chunk["content"] for chunk in chunks) == expected
    assert generated.json()["response"] == expected


def test_typing_on_reuses_the_other_files_and_the_text_before_the_cursor(ours):
    extra = {"input_extra": [{"text": text(1, 300)}]}
    infill(ours, **extra, input_prefix=text(2, 200))
    assert infill(ours, **extra, input_prefix=text(2, 200) + "x")["timings"]["cache_n"] > 500


@pytest.mark.parametrize("length", [2000, 2**22])
def test_too_long_a_prompt_is_refused(ours, length):
    assert ask(ours, input_prefix="a" * length).json()["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize("field", ["input_prefix", "input_suffix"])
def test_a_cut_keeps_the_text_around_the_cursor_and_every_marker(ours, field):
    sides = {"input_prefix": "a" * 3000 + "before", "input_suffix": "after" + "b" * 3000}
    short = {"input_prefix": "before", "input_suffix": "after"}
    reply = infill(ours, truncation="auto", input_extra=FILES, **short | {field: sides[field]})
    prompt = reply["prompt"]

    assert reply["truncated"] and "before\x02after" in prompt
    assert "\x01" in prompt and prompt.endswith("\x03")


@pytest.mark.parametrize(
    ("field", "value"),
    [("input_prefix", None), ("input_suffix", 5), ("input_extra", [{"filename": "a"}])],
)
def test_bad_input_is_a_400_that_names_the_field(ours, field, value):
    response = ask(ours, **{field: value})
    assert response.status_code == 400 and response.json()["error"]["param"].startswith(field)
