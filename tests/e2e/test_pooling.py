"""Each pooling type against llama-server's, with the worker's routes in the test's own process."""

from contextlib import contextmanager

import numpy as np
import pytest

from engine.protocol.settings import WorkerSettings
from engine.server.embeddings import Embeddings
from engine.worker.loading import load
from tests.support import tiny_bert
from tests.support.fakes import fake_server
from tests.support.servers import llama_server, post, text

ONE_BATCH = ("-c", 1024, "-np", 1, "-b", 1024, "-ub", 1024)


@pytest.fixture(scope="module")
def files(tmp_path_factory, models):
    tiny_bert.write(bert := tmp_path_factory.mktemp("pooling") / "bert.gguf", pooling=None)
    return models | {"bert": bert}


@contextmanager
def engine(model, **settings):
    sizes = {"ctx": 1024, "threads": 1, "spare_memory": 2**32, "cache_ram": 0, "cache_disk": 0}
    chosen = WorkerSettings(model=model, name="tiny", cache_dir=model.parent, **sizes | settings)
    with fake_server(Embeddings(load(chosen)).routes()) as server:
        yield server


def agree(ours, theirs, texts, **fields):
    mine = post(ours, "/v1/embeddings", {"input": texts, "per_token": True} | fields).json()["data"]
    expected = post(theirs, "/embedding", {"input": texts} | fields).json()
    for row, other in zip(mine, expected, strict=True):
        actual, wanted = np.atleast_2d(row["embedding"]), np.array(other["embedding"])
        assert actual.shape == wanted.shape
        assert np.linalg.norm(actual - wanted) < 0.01 * np.linalg.norm(wanted)


@pytest.mark.parametrize(
    ("model", "pooling"),
    [
        *((model, p) for model in ("bert", "full") for p in ("none", "mean", "cls", "last")),
        ("window", "last"),
        ("hybrid", "none"),
    ],
)
def test_each_pooling_gives_the_vectors_of_llama_server(files, model, pooling):
    # A decoder's long text takes the engine more than one batch.
    texts = ["Hello there", "b", text(1, 200 if model == "bert" else 600), "the end"]
    with (
        engine(files[model], embeddings=True, pooling=pooling) as ours,
        llama_server(files[model], "--embeddings", "--pooling", pooling, *ONE_BATCH) as theirs,
    ):
        agree(ours, theirs, texts)


def test_an_encoder_without_a_pooling_key_takes_the_mean_under_any_norm(files):
    with (
        engine(files["bert"]) as ours,
        llama_server(files["bert"], "--embeddings", "--pooling", "mean") as theirs,
    ):
        for norm in (-1, 0, 1, 2, 3):
            agree(ours, theirs, ["Hello there"], embd_normalize=norm)
