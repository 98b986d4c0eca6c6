"""What a model is taken for, from its file and its settings."""

from contextlib import closing

import pytest
from gguf import PoolingType

from engine.llama.model import Model, Pooling
from engine.protocol.errors import StartupError
from engine.protocol.settings import ModelSettings
from tests.support import tiny_bert, tiny_reranker


@pytest.fixture(scope="module")
def files(tmp_path_factory, models):
    folder = tmp_path_factory.mktemp("kinds")
    tiny_bert.write(folder / "cls.gguf", PoolingType.CLS)
    tiny_bert.write(folder / "keyless.gguf", None)
    tiny_bert.write(folder / "headed.gguf", None, has_head=True)
    tiny_reranker.write(folder / "split.gguf", tensors_per_file=10)
    named = {name: folder / f"{name}.gguf" for name in ("cls", "keyless", "headed")}
    return named | {"split": min(folder.glob("split-*")), "chat": models["full"]}


@pytest.mark.parametrize(
    ("file", "settings", "pooling"),
    [
        ("chat", {}, None),
        ("chat", {"pooling": "mean"}, None),
        ("chat", {"embeddings": True}, Pooling.LAST),
        ("chat", {"embeddings": True, "pooling": "none"}, Pooling.NONE),
        ("cls", {}, Pooling.CLS),
        ("cls", {"embeddings": True}, Pooling.CLS),
        ("cls", {"pooling": "last"}, Pooling.LAST),
        ("keyless", {}, Pooling.MEAN),
        ("headed", {}, Pooling.RANK),
        ("headed", {"embeddings": True}, Pooling.RANK),
        ("headed", {"reranking": True, "pooling": "cls"}, Pooling.RANK),
        ("headed", {"pooling": "cls"}, Pooling.CLS),
        ("split", {}, Pooling.RANK),
    ],
)
def test_settings_win_over_the_file_and_the_file_over_a_default(files, file, settings, pooling):
    with closing(Model(files[file], ModelSettings(**settings))) as model:
        assert (model.is_embedding, model.pooling) == (pooling is not None, pooling or Pooling.NONE)


@pytest.mark.parametrize(
    ("file", "settings"), [("chat", {"reranking": True}), ("keyless", {"pooling": "rank"})]
)
def test_a_model_without_a_head_will_not_rerank(files, file, settings):
    with pytest.raises(StartupError, match="no classification head"):
        Model(files[file], ModelSettings(**settings))
