"""A survey says what a worker would need, and fails where a worker would."""

import re
import subprocess
import sys
from unittest import mock

import gguf
import pytest

from engine.llama import memory
from engine.llama.model import Model
from engine.protocol.errors import StartupError
from engine.protocol.settings import WorkerSettings
from engine.protocol.survey import Survey
from engine.worker.loading import load
from engine.worker.surveying import estimate, survey
from tests.support import tiny_bert, tiny_models, tiny_variants

MIB = 2**20


def worker(model, **settings):
    budgets = {"spare_memory": 4096 * MIB, "cache_ram": 0, "cache_disk": 0}
    return WorkerSettings(model=model, name="m", cache_dir="/nowhere", **budgets | settings)


@pytest.mark.parametrize("cache_type", ["f16", "q4_0"])
def test_the_estimate_is_what_a_worker_measures(start, models, kind, cache_type):
    types = {"cache_type_k": cache_type, "cache_type_v": cache_type}
    measured = start(kind, **types).worker.footprint
    estimated = estimate(load(worker(models[kind], no_alloc=True, **types)))

    assert 0 <= estimated.cell_bytes - measured.cell_bytes <= 16
    assert estimated.state_bytes == pytest.approx(measured.state_bytes, rel=0.05)


def test_the_least_memory_follows_the_context_and_the_cache_type(models):
    weights = models["full"].stat().st_size
    cell = tiny_models.LAYERS * tiny_models.KV_HEADS * tiny_models.HEAD * 2 * 2

    def cache(**settings):
        return survey(worker(models["full"], ctx=30_000, **settings)).least.ram - weights

    assert cache() == pytest.approx(30_000 * cell, rel=0.03)
    assert cache(workers=3) == pytest.approx(3 * cache(), rel=0.01)
    assert cache(cache_type_k="q8_0", cache_type_v="q8_0") == pytest.approx(
        0.53 * cache(), rel=0.03
    )


def test_repacked_weights_are_known_without_loading_them(models, tmp_path):
    model = tiny_variants.write_q4_0(models["full"], tmp_path / "q4.gguf")
    real, dry, unpacked = (
        memory.weights(load(worker(model, **settings)).model)
        for settings in ({"mmap": False}, {"no_alloc": True}, {"repack": False})
    )

    assert dry == real and real.repacked > real.plain > 0 == unpacked.repacked
    assert real.plain + real.repacked == pytest.approx(real.in_file, rel=0.01)


def test_an_embedder_needs_its_weights(tmp_path):
    tiny_bert.write(model := tmp_path / "bert.gguf")
    assert survey(worker(model)).least.ram == pytest.approx(model.stat().st_size, rel=0.2)


@pytest.fixture(scope="module")
def faulty(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("faulty")
    (folder / "cut.gguf").write_bytes(models["full"].read_bytes()[:-1000])
    with mock.patch.multiple(tiny_models, WIDTH=32, HEAD=8):
        tiny_models.write("full", folder / "narrow.gguf")
    tiny_models.write_adapter(folder / "adapter.gguf")
    writer = gguf.GGUFWriter
    with mock.patch.object(gguf, "GGUFWriter", lambda *given: writer(*given, split_max_tensors=30)):
        tiny_models.write("full", folder / "split.gguf")
    (folder / "split-00002-of-00002.gguf").unlink()
    return folder


@pytest.mark.parametrize(
    ("model", "settings", "cause"),
    [
        ("cut", {}, "not within the file bounds"),
        ("split-00001-of-00002", {}, "split-00002-of-00002.gguf"),
        ("full", {"chat_template": "{% if %}"}, "template does not compile"),
        ("full", {"template_text": "{{ x"}, "template does not compile"),
        ("full", {"lora": "missing.gguf"}, "missing.gguf': No such file"),
        ("window", {"lora": "adapter.gguf"}, "cannot load the adapter"),
        ("full", {"ctx": 10**8}, "4.0 GiB is free"),
        ("full", {"spare_memory": MIB}, "too little memory"),
        ("full", {"cache_type_v": "q8_0", "flash_attn": "off"}, "needs flash attention"),
        ("narrow", {"cache_type_k": "q8_0", "flash_attn": "off"}, "this model's heads of 8"),
        ("narrow", {"cache_type_v": "q4_0"}, "--cache-type-v q4_0 keeps blocks of 32"),
        ("full", {"override_tensor": "exps=Abacus"}, "no buffer type Abacus"),
        ("full", {"override_tensor": "(=CPU"}, "cannot load"),
        ("full", {"device": "Abacus0"}, "no Abacus0"),
    ],
)
def test_it_fails_where_a_worker_would(models, faulty, monkeypatch, model, settings, cause):
    monkeypatch.chdir(faulty)
    with pytest.raises(StartupError, match=re.escape(cause)):
        survey(worker(models.get(model, faulty / f"{model}.gguf"), **settings))


def test_a_context_past_a_models_learned_positions_is_refused(models, monkeypatch):
    assert survey(worker(models["full"], ctx=40_000)).plan
    monkeypatch.setattr(Model, "has_tensor", lambda _, name: name == "position_embd.weight")
    with pytest.raises(StartupError, match="only 32768 positions"):
        survey(worker(models["full"], ctx=40_000))


def test_the_command_prints_one_line(models, faulty):
    def ask(settings):
        command = [sys.executable, "-m", "engine.survey"]
        given = settings.model_dump_json()
        done = subprocess.run(command, input=given, capture_output=True, text=True, timeout=100)
        [line] = (done.stdout + done.stderr).splitlines()
        return done.returncode, line

    status, line = ask(worker(models["full"], ctx=4096, lora=faulty / "adapter.gguf"))
    assert status == 0 and "up to 4,096 tokens" in Survey.model_validate_json(line).plan
    status, line = ask(worker(faulty / "cut.gguf"))
    assert status == 1 and line.startswith("cannot load")
