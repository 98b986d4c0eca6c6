from contextlib import closing

import llama_cpp
import numpy as np
import pytest
from tokenizers import Tokenizer

from engine.llama.model import Model
from engine.models.resolve import resolve
from engine.protocol.errors import StartupError
from engine.protocol.settings import ModelSettings
from tests.engine.models import reference_llama
from tests.engine.models.tiny_repo import SPECIAL, TinyRepo, byte_level, sentencepiece

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
LLAMA3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PREPEND_BOS = {
    "type": "TemplateProcessing",
    "single": [
        {"SpecialToken": {"id": "<s>", "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    ],
    "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 1}}],
    "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
}
NORM = "model.norm.weight"


@pytest.fixture
def convert(hub, cache):
    def convert(repo):
        hub.repos["acme/tiny"] = repo.files()
        return resolve("acme/tiny", cache)

    return convert


@pytest.fixture
def load(convert):
    return lambda repo: closing(Model(convert(repo), ModelSettings()))


@pytest.mark.parametrize(
    "variant",
    [
        pytest.param({}, id="bf16"),
        pytest.param({"dtype": np.float16}, id="f16"),
        pytest.param({"dtype": np.float32, "sharded": True}, id="f32 shards"),
        pytest.param({"config": {"tie_word_embeddings": True}}, id="tied"),
        pytest.param({"config": {"head_dim": 32}}, id="wide heads"),
        pytest.param({"config": {"intermediate_size": 100}}, id="rows of partial blocks"),
        pytest.param({"config": {"vocab_size": 2100}}, id="tensors read in pieces"),
        pytest.param({"config": {"rope_scaling": LLAMA3_ROPE}}, id="llama3 rope"),
        pytest.param({"config": {"rope_scaling": {"type": "linear", "factor": 4}}}, id="linear"),
        pytest.param({"config": {"rope_parameters": {"rope_theta": 9e4}}}, id="new rope key"),
    ],
)
def test_a_converted_model_computes_the_logits_of_the_original(convert, variant):
    repo = TinyRepo(**variant)
    tokens = np.random.default_rng(1).integers(0, 256, 48).tolist()
    expected = reference_llama.logits(repo.config, repo.tensors, tokens)

    options = {"n_ctx": 64, "n_threads": 1, "n_threads_batch": 1, "logits_all": True}
    with closing(llama_cpp.Llama(str(convert(repo)), verbose=False, **options)) as model:
        model.eval(tokens)
        error = model.scores[: len(tokens)] - expected

    # Rounding to 8 bits costs about 2%. Any of these features done wrong costs over 20%.
    assert np.linalg.norm(error) / np.linalg.norm(expected) < 0.05


@pytest.mark.parametrize(
    "tokenizer",
    [
        pytest.param(byte_level(), id="gpt-2"),
        pytest.param(byte_level(LLAMA3_SPLIT), id="llama 3"),
        pytest.param(byte_level(LLAMA3_SPLIT.replace("{1,3}", "")), id="single digits"),
        pytest.param(sentencepiece(space_prefix=True), id="sentencepiece"),
        pytest.param(sentencepiece(space_prefix=False), id="sentencepiece without a prefix"),
    ],
)
def test_a_converted_model_tokenizes_new_text_like_the_original(load, tokenizer):
    repo = TinyRepo(tokenizer=tokenizer)
    text = "then the 1444444 f(s):\n\n   naïve<done>ten  44"
    reference = Tokenizer.from_str(repo.files()["tokenizer.json"].decode()).compile()
    with load(repo) as model:
        tokens = model.vocabulary.tokenize(text, parse_special=True)
    assert tokens.tolist() == list(reference.encode(text).ids)


def test_every_end_token_of_the_generation_config_ends_a_reply(load):
    repo = TinyRepo(extra_files={"generation_config.json": {"eos_token_id": [3, 2, 1]}})
    with load(repo) as model:
        assert model.vocabulary.eos == SPECIAL.index("<stop>")
        assert model.vocabulary.end_tokens == {1, 2, 3}


@pytest.mark.parametrize(
    ("variant", "start"),
    [
        ({}, []),
        ({"tokenizer": sentencepiece(space_prefix=True)}, []),
        ({"tokenizer": byte_level(post_processor=PREPEND_BOS)}, [0]),
        (
            {
                "config": {"eos_token_id": 1},
                "extra_files": {
                    "tokenizer_config.json": {
                        "add_bos_token": True,
                        "bos_token": {"content": "<s>"},
                    }
                },
            },
            [0],
        ),
    ],
)
def test_a_prompt_starts_with_bos_only_where_the_original_does(load, variant, start):
    with load(TinyRepo(**variant)) as model:
        assert model.vocabulary.tokenize("", add_special=True, parse_special=True).tolist() == start


@pytest.mark.parametrize(
    ("in_config", "files", "default", "tool_use"),
    [
        (None, {}, None, None),
        ("old", {}, "old", None),
        ("old", {"chat_template.jinja": "né".encode()}, "né", None),
        ([{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}], {}, *"ab"),
        (
            None,
            {"chat_template.jinja": b"a", "additional_chat_templates/tool_use.jinja": b"b"},
            *"ab",
        ),
    ],
)
def test_chat_templates_are_carried_over(load, in_config, files, default, tool_use):
    settings = {"tokenizer_config.json": {"eos_token": "<stop>", "chat_template": in_config}}
    with load(TinyRepo(extra_files=settings | files)) as model:
        assert model.metadata("tokenizer.chat_template") == default
        assert model.metadata("tokenizer.chat_template.tool_use") == tool_use


@pytest.mark.parametrize(
    ("reason", "variant"),
    [
        ("model_type = 'qwen2'", {"config": {"model_type": "qwen2"}}),
        ("Classification", {"config": {"architectures": ["LlamaForSequenceClassification"]}}),
        ("quantization_config", {"config": {"quantization_config": {"quant_method": "awq"}}}),
        ("attention_bias", {"config": {"attention_bias": True}}),
        ("gelu", {"config": {"hidden_act": "gelu"}}),
        ("yarn", {"config": {"rope_scaling": {"rope_type": "yarn", "factor": 4}}}),
        ("dynamic", {"config": {"rope_scaling": {"type": "dynamic", "factor": 4}}}),
        ("heads", {"config": {"num_key_value_heads": 3}}),
        ("more tokens", {"config": {"vocab_size": 256}}),
        ("q_proj.bias", {"tensors": {"model.layers.0.self_attn.q_proj.bias": np.ones(64, "f")}}),
        ("lacks the tensor lm_head", {"tensors": {"lm_head.weight": None}}),
        ("is I8", {"tensors": {NORM: np.ones(64, np.int8)}}),
        ("shape", {"tensors": {NORM: np.ones(65, np.float32)}}),
        ("split text differently", {"tokenizer": byte_level(normalizer={"type": "Lowercase"})}),
        ("Unigram", {"tokenizer": {"model": {"type": "Unigram"}}}),
        ("no tokenizer.json", {"extra_files": {"tokenizer.json": None}}),
        ("0 end-of-text", {"extra_files": {"tokenizer_config.json": None}}),
        ("config.json is not valid", {"extra_files": {"config.json": b"{"}}),
        ("no safetensors", {"extra_files": {"model.safetensors": None}}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unfaithful_conversion_is_refused_before_weights_are_downloaded(
    convert, hub, cache, reason, variant
):
    with pytest.raises(StartupError, match=f"{reason}.*Use a GGUF repo"):
        convert(TinyRepo(**variant))
    assert "model.safetensors" not in hub.downloads
    assert not [file for file in cache.rglob("*") if file.suffix in {".gguf", ".partial"}]


def test_a_conversion_that_fails_midway_leaves_no_model_behind(convert, cache):
    truncated = TinyRepo().files()["model.safetensors"][:-100]
    with pytest.raises(StartupError, match="damaged"):
        convert(TinyRepo(extra_files={"model.safetensors": truncated}))
    assert not [file for file in cache.rglob("*") if file.suffix in {".gguf", ".partial"}]


def test_only_q8_0_can_be_asked_of_a_safetensors_repo(convert, cache):
    converted = convert(TinyRepo())
    assert resolve("acme/tiny:q8_0", cache) == converted
    with pytest.raises(StartupError, match="only Q8_0, not Q4_K_M"):
        resolve("acme/tiny:Q4_K_M", cache)
