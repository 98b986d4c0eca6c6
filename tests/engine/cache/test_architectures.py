"""Memory that llama.cpp cannot cut into blocks, and graphs that it gets wrong."""

import random

import pytest

from bench import architecture_models
from engine.cache.stores.ram import RamStore
from engine.cache.tiers import entries
from engine.protocol.errors import StartupError
from engine.protocol.tokens import as_tokens
from tests.support.rig import MIB, TURN_END
from tests.support.traffic import TOLERANCE, play

ROOMY = {"cache_ram": 256 * MIB, "cache_disk": 256 * MIB}
# An indexer behind a recurrent state, and compressed cells that each sequence has to itself.
with_snapshots = pytest.mark.parametrize("name", ["qwen4exp", "deepseek4"])


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder, names = tmp_path_factory.mktemp("generated"), "qwen4exp|deepseek4|plamo2|cogvlm|dream"
    paths = architecture_models.write(folder, f"^({names})$")
    return {path.stem.split("-")[0]: path for path in paths}


def letters(chance, count):
    return [chance.randrange(6, 100) for _ in range(count)]


def is_exact(rig, *requests):
    return max(map(rig.worst_error, requests)) < TOLERANCE


@pytest.mark.parametrize("name", ["qwen4exp", "plamo2", "cogvlm"])
def test_crowded_traffic_matches_cold_runs(start, name):
    rig, requests = play(start, name, ROOMY, seed=1, requests=30, letters=letters)

    assert [request.error for request in requests if request.error] == []
    assert is_exact(rig, *requests)
    assert {tier for one in requests for tier in +one.usage.reused} == {"pool", "ram", "disk"}


@with_snapshots
@pytest.mark.parametrize("slots", [1, 3])
def test_a_slot_goes_back_to_where_its_reply_began(start, name, slots):
    chance, rig = random.Random(1), start(name, slots=slots, **ROOMY)
    prompt = letters(chance, 131)
    rig.run(prompt, n_predict=10)
    again = [rig.submit([*prompt, *letters(chance, 5)], n_probs=5) for _ in range(2)]
    rig.drain()

    assert [+request.usage.reused for request in again] == [{"pool": 130}] * 2
    assert is_exact(rig, *again)
    rewound = len(rig.core.context.export_sequence(again[1].usage.slot))
    fresh = rig.run(again[1].job.prompt.tolist(), "another scope")
    assert rewound == len(rig.core.context.export_sequence(fresh.usage.slot))  # no stale cells


@with_snapshots
def test_a_warmed_prompt_is_copied_whole_and_stays_in_its_slot(start, name):
    chance, rig = random.Random(1), start(name)
    prompt = letters(chance, 70)
    warmed = rig.run(prompt, n_predict=0, pins_slot=True)
    forks = [rig.submit([*prompt, *letters(chance, 9)], n_probs=5) for _ in range(2)]
    rig.drain()

    assert all(one.usage.cached == 70 and one.usage.slot != warmed.usage.slot for one in forks)
    assert is_exact(rig, *forks)


@with_snapshots
def test_deterministic_replies_are_identical_cold_and_after_a_restart(start, name):
    body = {"prompt": letters(random.Random(1), 140), "deterministic": True, "n_probs": 5}
    replies = []
    for _ in range(2):
        rig = start(name, **ROOMY)
        replies.append(rig.run_in_loop(body | {"seed": 1, "n_predict": 4}))
        rig.close()
    cold, warm = replies

    assert (cold.usage.cached, warm.usage.cached) == (0, 128)
    assert len(cold.pieces) == 4 and cold.pieces == warm.pieces


def test_snapshots_keep_scopes_apart_and_tell_the_index(start):
    rig, prompt = start("qwen4exp", **ROOMY), letters(random.Random(1), 130)
    first = rig.run(prompt, "red")
    rig.evict_all()
    added = {block for event in rig.events if event.place == "ram" for block in event.blocks}

    assert {block.key for block in entries(first.job.root, as_tokens(prompt))[:2]} <= added
    assert rig.run(prompt, "blue").usage.cached == 0
    assert rig.run(prompt, "red").usage.reused["ram"] == 129


def test_a_damaged_snapshot_is_a_miss(start):
    rig, prompt = start("qwen4exp", cache_disk=64 * MIB), letters(random.Random(1), 130)
    rig.run(prompt)
    rig.close()
    largest = max(rig.stores["disk"].folder.glob("*.kv"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:-100])
    rig = start("qwen4exp", cache_disk=64 * MIB)
    request = rig.run(prompt, n_probs=5)

    assert request.usage.cached == 0 and is_exact(rig, request)


def chat_on(rig, chance, history, turns):
    """Each turn leaves the pool. Returns the least share of the history that one reused."""
    shares = []
    for _ in range(turns):
        request = rig.run([*history, TURN_END, *letters(chance, 3)], n_predict=1)
        shares.append(request.usage.cached / len(history))
        history[:] = request.tokens
        rig.evict_all()
    return min(shares[1:])


def test_a_long_chat_writes_snapshots_only_as_it_grows_by_a_share(start, monkeypatch):
    chance, rig = random.Random(1), start("qwen4exp", cache_ram=256 * MIB)
    history, written, write = letters(chance, 500), [], RamStore.write

    def record(store, entry, blob, tokens):
        written.append(len(blob))
        return write(store, entry, blob, tokens)

    monkeypatch.setattr(RamStore, "write", record)

    assert chat_on(rig, chance, history, turns=30) > 0.94
    smallest_snapshot = 500 * rig.worker.footprint.cell_bytes
    assert 4 <= sum(size > smallest_snapshot for size in written) <= 6  # 1.05**6 > 650 / 500


def test_a_chat_s_old_snapshots_leave_before_another_chat_does(start):
    chance, rig = random.Random(1), start("qwen4exp", cache_ram=11 * MIB // 2)
    other = rig.run(letters(chance, 100)).tokens
    rig.evict_all()
    history = letters(chance, 100)
    for _ in range(7):
        history = rig.run([*history, *letters(chance, 30)], n_predict=0).tokens
        rig.evict_all()

    assert rig.stores["ram"].evictions
    assert rig.run(other).usage.cached >= 95


def test_the_snapshots_that_end_long_messages_are_not_given_up_early(start, monkeypatch):
    chance, rig, demoted = random.Random(1), start("qwen4exp", cache_ram=64 * MIB), []
    monkeypatch.setattr(RamStore, "demote", lambda _, snapshot: demoted.append(snapshot.end))
    history = []
    for length in (50, 150, 180, 210, 240, 270):
        history += letters(chance, length - len(history))
        rig.run(history, n_predict=0)

    assert demoted == [179, 209]  # each is taken before its prompt's last token


def test_cells_that_are_not_shared_are_counted_for_every_slot(start):
    fitted = {"ctx": None, "kv_tokens": None, "slots": None, "spare_memory": 4 * MIB}
    worker = start("deepseek4", **fitted).worker
    sizes, footprint = worker.sizes, worker.footprint
    taken = (sizes.slots + 1) * (sizes.cells * footprint.cell_bytes + footprint.state_bytes)

    assert 1 * MIB < taken < 2 * MIB
    assert sizes.pool == sizes.slots * sizes.context


def test_states_that_fit_one_number_of_slots_are_not_offered_to_another(start):
    identities = {
        name: {start(name, slots=slots).worker.identity for slots in (2, 3)}
        for name in ("deepseek4", "qwen4exp")
    }
    assert {name: len(found) for name, found in identities.items()} == {
        "deepseek4": 2,
        "qwen4exp": 1,
    }


def test_a_diffusion_model_is_refused_at_the_start(start):
    with pytest.raises(StartupError, match="cannot chat"):
        start("dream")
