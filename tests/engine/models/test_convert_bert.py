import json
import math
import string
from dataclasses import dataclass, field

import numpy as np
import pytest
import safetensors.numpy
from tokenizers import Tokenizer

from engine.llama.model import Model
from engine.llama.pooling import PoolingContext
from engine.models.resolve import resolve
from engine.protocol.embeddings import RerankRequest
from engine.protocol.errors import StartupError
from engine.protocol.settings import ModelSettings
from engine.server.pairs import Pairs

WIDTH, INNER, HEADS, LAYERS, POSITIONS = 64, 96, 2, 2, 512
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
LETTERS = [*string.ascii_letters, "é"]
TOKENS = [*SPECIAL, *LETTERS, *(f"##{letter}" for letter in LETTERS), "the", "#", ","]
CONFIG = {
    "model_type": "bert",
    "architectures": ["BertModel"],
    "vocab_size": len(TOKENS) + 3,
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
}
RERANKER = {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "LABEL_0"}}


def tokenizer(**normalizer):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    usual = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": i, "content": text, "special": True} | flags for i, text in enumerate(SPECIAL)
        ],
        "normalizer": {"type": "BertNormalizer", "lowercase": True} | usual | normalizer,
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": {text: i for i, text in enumerate(TOKENS)},
        },
    }


def sentence_files(*steps, **pooling):
    modules = [{"type": f"sentence_transformers.models.{s}", "path": s} for s in steps]
    return {"modules.json": modules, "Pooling/config.json": pooling}


@dataclass
class BertRepo:
    config: dict = field(default_factory=dict)
    extra_files: dict = field(default_factory=dict)
    spare_directions: int = 3
    """Those that the embeddings hardly use, as in a trained model."""

    def __post_init__(self):
        random = np.random.default_rng(0)
        used = np.linalg.qr(random.normal(size=(WIDTH, WIDTH)))[0][self.spare_directions :]
        rows = {"word": CONFIG["vocab_size"], "position": POSITIONS, "token_type": 2}
        self.weights = {
            f"embeddings.{name}_embeddings.weight": random.normal(0, 0.05, (n, len(used))) @ used
            for name, n in rows.items()
        }
        square = ["self.query", "self.key", "self.value", "output.dense"]
        layer = {f"attention.{name}": (WIDTH, WIDTH) for name in square}
        layer |= {"intermediate.dense": (INNER, WIDTH), "output.dense": (WIDTH, INNER)}
        layer |= dict.fromkeys(["attention.output.LayerNorm", "output.LayerNorm"], (WIDTH,))
        shapes = {f"encoder.layer.{n}.{k}": s for n in range(LAYERS) for k, s in layer.items()}
        shapes |= {"embeddings.LayerNorm": (WIDTH,), "pooler.dense": (WIDTH, WIDTH)}
        for name, shape in (shapes | {"classifier": (1, WIDTH)}).items():
            mean, spread = (0, shape[1] ** -0.5) if shape[1:] else (1, 0.2)
            self.weights[f"{name}.weight"] = random.normal(mean, spread, shape)
            self.weights[f"{name}.bias"] = random.normal(0, 0.1, shape[0])

    def files(self):
        saved = {name: values.astype(np.float32) for name, values in self.weights.items()}
        head = {name: saved.pop(name) for name in ("classifier.weight", "classifier.bias")}
        if "id2label" in self.config:
            saved = {f"bert.{name}": values for name, values in saved.items()} | head
        files = {"config.json": CONFIG | self.config, "tokenizer.json": tokenizer()}
        texts = {k: json.dumps(v).encode() for k, v in (files | self.extra_files).items()}
        return texts | {"model.safetensors": safetensors.numpy.save(saved)}

    def linear(self, name, x):
        return x @ self.weights[f"{name}.weight"].T + self.weights[f"{name}.bias"]

    def norm(self, name, x):
        unit = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
        return (
            unit * self.weights[f"{name}.LayerNorm.weight"] + self.weights[f"{name}.LayerNorm.bias"]
        )

    def states(self, tokens, types=0):
        """BERT's forward pass."""
        rows = {"word": tokens, "position": np.arange(len(tokens)), "token_type": types}
        x = sum(self.weights[f"embeddings.{k}_embeddings.weight"][at] for k, at in rows.items())
        x = self.norm("embeddings", x)
        for at in (f"encoder.layer.{n}" for n in range(LAYERS)):
            q, k, v = (
                np.stack(np.split(self.linear(f"{at}.attention.self.{name}", x), HEADS, -1))
                for name in ("query", "key", "value")
            )
            shares = np.exp(q @ k.swapaxes(1, 2) / math.sqrt(WIDTH / HEADS))
            read = np.hstack(shares / shares.sum(-1, keepdims=True) @ v)
            x = x + self.linear(f"{at}.attention.output.dense", read)
            x = self.norm(f"{at}.attention.output", x)
            inner = self.linear(f"{at}.intermediate.dense", x)
            inner *= (1 + np.vectorize(math.erf)(inner / math.sqrt(2))) / 2
            x = self.norm(f"{at}.output", x + self.linear(f"{at}.output.dense", inner))
        return x

    def score(self, tokens, types):
        pooled = np.tanh(self.linear("pooler.dense", self.states(tokens, types)[0]))
        return self.linear("classifier", pooled)[0]


@pytest.fixture
def load(hub, cache):
    def load(repo, **settings):
        hub.repos["acme/bert"] = repo.files()
        chosen = ModelSettings(**settings)
        model = Model(resolve("acme/bert", cache), chosen)
        return model, PoolingContext(model, chosen, cells=POSITIONS, sequences=1, batch=POSITIONS)

    return load


def errors(actual, expected):
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


@pytest.mark.parametrize(
    ("files", "rows"),
    [
        ({}, slice(None)),
        (sentence_files("Pooling", "Normalize", pooling_mode_mean_tokens=True), slice(None)),
        (sentence_files("Transformer", "Pooling", pooling_mode_cls_token=True), [0]),
        (sentence_files("Pooling", pooling_mode="lasttoken", include_prompt=True), [-1]),
    ],
)
def test_a_converted_embedder_pools_as_the_original_does(load, files, rows):
    model, context = load(repo := BertRepo(extra_files=files))
    tokens = model.vocabulary.tokenize("the quick fox", add_special=True, parse_special=False)
    assert errors(context.embed([tokens])[0], repo.states(tokens)[rows].mean(0)) < 0.03


@pytest.mark.parametrize("epsilon", [1e-12, 1e-7])
def test_a_converted_reranker_gives_the_document_its_own_token_type(load, epsilon):
    repo = BertRepo(RERANKER | {"layer_norm_eps": epsilon})
    (model, scoring), (_, unpooled) = load(repo), load(repo, pooling="none")
    for query, document in [(0, 0), (1, 1), (7, 60), (300, 209), (505, 4)]:
        asked = RerankRequest(query="q " * query, documents=["d " * document])
        [pair] = Pairs(model, POSITIONS).tokenize(asked, "")
        types = [0] * (query + 2) + [1] * (document + 1)
        states = unpooled.embed([pair])[0]

        assert errors(states, repo.states(pair, types)).max() < 0.03
        assert errors(states, repo.states(pair)).max() > 0.3
        assert scoring.embed([pair])[0] == pytest.approx(repo.score(pair, types), abs=0.03)


@pytest.mark.parametrize(
    "normalizer", [{}, {"lowercase": False}, {"strip_accents": False}], ids=str
)
def test_a_converted_bert_tokenizes_new_text_like_the_original(load, normalizer):
    file, text = tokenizer(**normalizer), "The théory, of ## Them 7x [SEP]"
    model, _ = load(BertRepo(extra_files={"tokenizer.json": file}))
    tokens = model.vocabulary.tokenize(text, add_special=True, parse_special=True)
    assert tokens.tolist() == list(Tokenizer.from_str(json.dumps(file)).compile().encode(text).ids)


@pytest.mark.parametrize(
    ("reason", "variant"),
    [
        ("relu", {"config": {"hidden_act": "relu"}}),
        ("relative_key", {"config": {"position_embedding_type": "relative_key"}}),
        ("Token", {"config": {"architectures": ["BertForTokenClassification"]}}),
        ("2 labels", {"config": RERANKER | {"id2label": {"0": "no", "1": "yes"}}}),
        ("Dense", {"extra_files": sentence_files("Dense")}),
        ("max", {"extra_files": sentence_files("Pooling", pooling_mode_max_tokens=True)}),
        ("split text", {"extra_files": {"tokenizer.json": tokenizer(handle_chinese_chars=False)}}),
        ("tell its query", {"config": RERANKER, "spare_directions": 0}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bert_that_would_come_out_wrong_is_refused(load, reason, variant):
    with pytest.raises(StartupError, match=f"{reason}.*Use a GGUF repo"):
        load(BertRepo(**variant))
