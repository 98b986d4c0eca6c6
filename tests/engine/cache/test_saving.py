"""Saves go on under load, a little in each step, and nothing waits for another process."""

import dataclasses
import random
import shutil
import sqlite3
from contextlib import closing
from unittest import mock

import psutil
import pytest

from engine.cache import saving
from engine.cache.stores import disk
from engine.cache.stores.catalog import Catalog, Claim
from engine.cache.tiers import entries
from engine.llama.context import Context, LlamaError
from engine.protocol.blocks import BLOCK_TOKENS, root_hash
from engine.protocol.settings import DISK_FOLDER
from engine.protocol.tokens import as_tokens
from tests.support import tiny_models
from tests.support.rig import MIB, TURN_END, Rig, letters
from tests.support.traffic import TOLERANCE, play

BOTH = {"cache_ram": 64 * MIB, "cache_disk": 64 * MIB}
PROMPT = letters(random.Random(0), 500)


@pytest.fixture
def exported(monkeypatch):
    """The number of tokens in each block that leaves llama.cpp."""
    sizes, export_block = [], Context.export_block

    def record(context, slot, start, end):
        sizes.append(end - start)
        return export_block(context, slot, start, end)

    monkeypatch.setattr(Context, "export_block", record)
    return sizes


def stream(rig):
    request = rig.submit([5, 6, 7], n_predict=1000, stream=True)
    while not request.pieces:
        rig.core.step()
    return request


def step_until_finished(rig, request):
    while not request.finished:
        rig.core.step()
    return request


def test_what_finished_under_unbroken_load_survives_a_kill(
    start, models, kind, tmp_path, monkeypatch
):
    rig, chance = start(kind, draft=False, **BOTH), random.Random(1)
    monkeypatch.setattr(saving, "WRITE_BEHIND_SECONDS", 3600)
    talker = stream(rig)
    chats = [step_until_finished(rig, rig.submit(letters(chance, 600))).tokens for _ in range(4)]
    going_on = rig.submit([*chats[0], TURN_END], n_predict=1000)
    monkeypatch.setattr(saving, "WRITE_BEHIND_SECONDS", 0)
    for _ in range(25):
        rig.core.step()
    while rig.stores["disk"].catch_up(0.002):
        pass
    assert not (talker.finished or going_on.finished or rig.core.scheduler.cache.evictions)
    shutil.copytree(tmp_path / DISK_FOLDER, tmp_path / "killed" / DISK_FOLDER)

    with closing(Rig(models[kind], tmp_path / "killed", **BOTH)) as restarted:
        for chat in chats:
            request = restarted.run([*chat, 9], n_probs=5)
            assert request.usage.reused["disk"] == len(chat) - 1
        assert restarted.worst_error(request) < TOLERANCE


@pytest.mark.parametrize("short_of", [{"kv_tokens": 2048}, {"slots": 2}], ids=["cells", "slots"])
def test_a_stream_goes_on_while_a_long_chat_is_evicted(start, kind, exported, short_of):
    rig, chance = start(kind, draft=False, **BOTH | short_of), random.Random(1)
    evicted = rig.run(letters(chance, 1700)).tokens
    talker, newcomer = stream(rig), rig.submit(letters(chance, 1700))
    between_tokens = []
    while not newcomer.finished:
        said, exported[:] = len(talker.pieces), []
        while len(talker.pieces) == said:
            rig.core.step()
        between_tokens.append(sum(exported))
    rig.cancel(talker)

    # A prefill chunk may have 512 tokens, and a step that computes one may save as many more.
    assert max(between_tokens) <= 2 * saving.STEP_BLOCKS * BLOCK_TOKENS + 512
    assert sum(between_tokens) > 1300
    assert rig.run([*evicted, 9]).usage.cached == len(evicted) - 1


def test_a_chat_that_left_the_pool_bit_by_bit_loses_its_tail_first(start):
    rig, chance = start(kv_tokens=2048, cache_ram=256 * MIB), random.Random(1)
    chat = rig.run(letters(chance, 1900)).tokens
    rig.run(letters(chance, 2040))
    rig.stores["ram"].lend(255 * MIB)

    assert rig.run(chat[:900]).usage.cached == 899


def test_a_deterministic_request_saves_each_block_in_its_own_step(start, exported):
    rig = start(**BOTH)
    (task,) = rig.submitter.for_completion({"prompt": PROMPT, "deterministic": True}, "").tasks
    core = rig.worker._open_deterministic(task.job)
    core.add(task)
    exported.clear()
    for steps in range(8):
        core.step()
        assert exported == [BLOCK_TOKENS] * steps
    core.context.close()


def test_a_deterministic_context_is_charged_before_it_is_allocated(start):
    rig, chance = start(spare_memory=6 * MIB, cache_ram=3 * MIB // 2), random.Random(1)
    rig.run(letters(chance, 1400))
    rig.evict_all()
    ram, pool_bytes = rig.stores["ram"], rig.worker.describe()["kv_bytes"]

    def open_for(tokens):
        body = {"prompt": [5], "n_predict": tokens, "deterministic": True}
        return rig.worker._open_deterministic(rig.submitter.for_completion(body, "").tasks[0].job)

    with closing(open_for(1000).context):
        assert MIB / 2 < ram.used_bytes <= 6 * MIB - pool_bytes - 1000 * 1024
    with pytest.raises(LlamaError, match="max_tokens"):
        open_for(2000)
    rig.run(letters(chance, 1400))
    rig.evict_all()
    assert ram.used_bytes > 1.3 * MIB


def test_a_chat_of_forty_turns_writes_little_more_than_it_keeps(start, tmp_path):
    with mock.patch.multiple(tiny_models, LAYERS=16, KV_HEADS=4):  # a third of SmolLM2-135M's KV
        tiny_models.write("full", model := tmp_path / "deep.gguf")
    rig, chance, history = start(model, **BOTH), random.Random(1), []
    before = psutil.Process().io_counters().write_chars
    for _ in range(40):
        history = rig.run([*history, TURN_END, *letters(chance, 25)], n_predict=1).tokens
        rig.rest()
    rig.close()
    written = psutil.Process().io_counters().write_chars - before

    assert written <= 1.5 * sum(file.stat().st_size for file in (tmp_path / DISK_FOLDER).iterdir())


def test_a_block_that_grew_in_pieces_restores_exactly(start, kind, exported):
    rig, chance, history = start(kind, cache_disk=64 * MIB), random.Random(1), []
    exported.clear()
    for _ in range(9):
        history = rig.run([*history, *letters(chance, 9)]).tokens
        rig.rest()
    rig.close()
    assert sum(exported) == len(history) - 1
    rig = start(kind, cache_disk=64 * MIB)
    branch, whole = (rig.run([*history[:end], 9], n_probs=5) for end in (47, len(history)))

    assert (branch.usage.cached, whole.usage.cached) == (47, len(history) - 1)
    assert max(map(rig.worst_error, (branch, whole))) < TOLERANCE


def test_crowded_traffic_that_is_written_behind_matches_cold_runs(start, kind, monkeypatch):
    monkeypatch.setattr(saving, "WRITE_BEHIND_SECONDS", 0)
    monkeypatch.setattr(saving, "STEP_BLOCKS", 1)
    rig, requests = play(start, kind, {"cache_ram": MIB, "cache_disk": 4 * MIB}, 3, requests=30)

    assert not any(request.error for request in requests)
    assert max(map(rig.worst_error, requests)) < TOLERANCE


@pytest.mark.parametrize("lock", ["BEGIN", "BEGIN IMMEDIATE", "BEGIN EXCLUSIVE"])
def test_a_paused_neighbour_holds_up_no_request_and_loses_no_block(start, tmp_path, lock):
    rig, chance = start(ctx=600, kv_tokens=600, cache_disk=64 * MIB), random.Random(1)
    rig.run(PROMPT)
    rig.rest()
    prompts = [letters(chance, 500) for _ in range(3)]
    with closing(sqlite3.connect(tmp_path / DISK_FOLDER / "catalog.sqlite")) as neighbour:
        neighbour.execute(lock).execute("SELECT * FROM totals").fetchall()
        cached = [rig.run(prompt).usage.cached for prompt in [*prompts, PROMPT, *prompts]]
        assert cached[3:] == [499] * 4
    rig.close()

    assert start(cache_disk=64 * MIB).run(prompts[0]).usage.cached == 499


def test_a_neighbour_that_stays_paused_costs_bounded_memory_and_no_shutdown(
    start, tmp_path, monkeypatch
):
    monkeypatch.setattr(disk, "BACKLOG_BYTES", MIB)
    monkeypatch.setattr(disk, "STUCK_SECONDS", 0.05)
    rig, chance = start(ctx=600, kv_tokens=600, cache_disk=64 * MIB), random.Random(1)
    with closing(sqlite3.connect(tmp_path / DISK_FOLDER / "catalog.sqlite")) as neighbour:
        neighbour.execute("BEGIN EXCLUSIVE")
        for _ in range(6):
            step_until_finished(rig, rig.submit(letters(chance, 500)))
        assert MIB < rig.stores["disk"]._backlog.used_bytes < 2.2 * MIB
        rig.close()


@pytest.mark.parametrize("method", ["closest", "admit"])
def test_an_exception_in_a_callback_leaves_the_shared_cache_alone(start, monkeypatch, method):
    def fail(catalog, *arguments):
        if catalog is not rig.stores["disk"]._backlog._catalog:
            raise ValueError("a bug of ours")
        return original(catalog, *arguments)

    rig, original = start(cache_disk=64 * MIB), getattr(Catalog, method)
    rig.run(PROMPT)
    rig.rest()
    with monkeypatch.context() as patch:
        patch.setattr(Catalog, method, fail)
        rig.run(letters(random.Random(1), 100))
        rig.close()

    assert start(cache_disk=64 * MIB).run(PROMPT).usage.cached == 499


@pytest.mark.parametrize("name", ["ram", "disk"])
@pytest.mark.parametrize("other", [{"root": root_hash("", "blue")}, {"content": b"else"}])
def test_a_key_that_collides_reads_nothing(start, name, other):
    store = start(**BOTH).stores[name]
    entry = entries(root_hash("", "red"), as_tokens(PROMPT))[0]
    store.write(entry, b"KV", Claim(0))
    while store.catch_up(0.002):
        pass
    forged = dataclasses.replace(entry, **other)
    vars(forged)["key"] = entry.key

    assert store.read(entry) == b"KV"
    assert store.read(forged) is None


def test_a_prompt_that_is_warmed_anew_unpins_its_old_tokens(start):
    rig, chance = start(), random.Random(1)
    slots = [
        rig.run(letters(chance, 50), scope, pins_slot=name).usage.slot
        for scope, name in [("", "a"), ("", "b"), ("red", "a"), ("", "a")]
    ]
    assert [slot.id for slot in rig.pool.slots if slot.is_pinned] == slots[1:]
