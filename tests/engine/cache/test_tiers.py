import errno
import random
import shutil
import stat

import pytest

from engine.cache.stores.catalog import Catalog
from engine.cache.stores.disk import DiskStore
from engine.llama import library
from engine.protocol.settings import DISK_FOLDER
from tests.support import tiny_models
from tests.support.rig import MIB, letters

ON_DISK = {"cache_disk": 64 * MIB}
PROMPT = letters(random.Random(0), 500)


@pytest.fixture
def folder(start, tmp_path):
    """A disk tier that holds PROMPT."""
    rig = start(**ON_DISK)
    rig.run(PROMPT)
    rig.close()
    return tmp_path / DISK_FOLDER


def test_a_restore_is_exact_to_the_token_and_a_shared_prefix_is_stored_once(start, folder):
    blocks = len(list(folder.glob("*.kv")))
    rig = start(**ON_DISK)
    assert rig.run([*PROMPT[:470], 5, 6, 7]).usage.reused["disk"] == 470
    rig.close()
    assert len(list(folder.glob("*.kv"))) == blocks + 1


def test_files_are_private(folder):
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert {stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()} == {0o600}


def flip_a_byte(file, chance):
    data = bytearray(file.read_bytes())
    data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
    file.write_bytes(data)


DAMAGE = {
    "flipped": flip_a_byte,
    "cut short": lambda file, _: file.write_bytes(file.read_bytes()[:100]),
    "emptied": lambda file, _: file.write_bytes(b""),
    "deleted": lambda file, _: file.unlink(),
    "overwritten": lambda file, chance: file.write_bytes(chance.randbytes(9000)),
}


@pytest.mark.parametrize("is_running", [False, True])
@pytest.mark.parametrize("pattern", ["*.kv", "catalog.sqlite"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_a_miss_and_then_heals(start, folder, damage, pattern, is_running):
    rig = start(**ON_DISK) if is_running else None
    for file in sorted(folder.glob(pattern)):
        DAMAGE[damage](file, random.Random(1))
    rig = rig or start(**ON_DISK)

    assert rig.worst_error(rig.run(PROMPT, n_probs=5)) < 0.005
    rig.close()
    assert start(**ON_DISK).run(PROMPT).usage.cached == len(PROMPT) - 1


def test_a_fuzzed_catalog_never_gives_a_wrong_answer(start, folder, tmp_path):
    pristine = shutil.copytree(folder, tmp_path / "pristine")
    for seed in range(40):
        shutil.copytree(pristine, folder, dirs_exist_ok=True)
        chance = random.Random(seed)
        for _ in range(chance.choice([5, 50, 400])):
            flip_a_byte(folder / "catalog.sqlite", chance)
        rig = start(**ON_DISK)
        assert rig.worst_error(rig.run(PROMPT, n_probs=5)) < 0.005
        rig.close()


def test_one_blocks_file_cannot_pass_for_anothers(start, folder):
    first, *others = sorted(folder.glob("*.kv"), key=lambda file: -file.stat().st_size)
    for other in others:
        shutil.copy(first, other)
    rig = start(**ON_DISK)
    assert rig.worst_error(rig.run(PROMPT, n_probs=5)) < 0.005


def test_a_full_disk_is_a_miss(start, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(DiskStore, "_write_file", fail)
    rig = start(**ON_DISK)
    rig.run(PROMPT)
    rig.evict_all()
    rig.rest()

    assert rig.run(PROMPT).usage.cached == 0
    rig.close()
    assert list((tmp_path / DISK_FOLDER).glob("*.kv")) == []


def test_another_model_at_the_same_path_is_a_miss(start, tmp_path):
    model = tmp_path / "model.gguf"
    for seed, cached in [(0, 0), (1, 0), (0, len(PROMPT) - 1)]:
        model.unlink(missing_ok=True)
        tiny_models.write("full", model, seed)
        rig = start(model, **ON_DISK)
        assert rig.run(PROMPT).usage.cached == cached
        rig.close()


def test_another_build_is_a_miss(start, folder, monkeypatch):
    monkeypatch.setattr(library, "build", lambda: "a later llama.cpp")
    assert start(**ON_DISK).run(PROMPT).usage.cached == 0


def test_both_tiers_stay_within_budget_under_ten_times_as_much_traffic(start, kind, tmp_path):
    rig = start(kind, ctx=512, kv_tokens=600, cache_ram=MIB, cache_disk=2 * MIB)
    chance, (ram, disk) = random.Random(2), rig.stores.values()
    for _ in range(110):
        rig.run(letters(chance, 400))
        assert sum(map(len, ram._blobs.values())) <= MIB
        assert disk.used_bytes <= 2 * MIB
    rig.close()

    on_disk = sum(file.stat().st_blocks * 512 for file in (tmp_path / DISK_FOLDER).iterdir())
    assert MIB < on_disk <= 2 * MIB
    assert ram.evictions and disk.evictions


def test_a_smaller_budget_takes_tails_before_heads(start, folder):
    assert start(cache_disk=400 * 1024).run(PROMPT).usage.cached == 256


def test_what_is_reused_outlives_what_is_newer(start):
    rig, chance = start(cache_ram=2 * MIB), random.Random(3)
    popular, forgotten = letters(chance, 256), letters(chance, 256)
    for prompt in [popular] * 20 + [forgotten] + [letters(chance, 256) for _ in range(7)]:
        rig.run(prompt)
        rig.evict_all()

    assert rig.run(popular).usage.cached == 255
    assert rig.run(forgotten).usage.cached < 255


def test_events_account_for_every_store_and_eviction(start):
    rig, chance = start(ctx=512, kv_tokens=600, cache_ram=MIB, cache_disk=2 * MIB), random.Random(4)
    for _ in range(12):
        rig.run(letters(chance, 400))
    rig.close()
    places = {"ram": set(), "disk": set()}
    for event in rig.events:
        event.apply(places.setdefault(event.place, set()))

    assert places["ram"] == set(rig.stores["ram"].query(Catalog.all_keys))
    assert {key.hex() for key in places["disk"]} == {
        file.stem for file in rig.stores["disk"].folder.glob("*.kv")
    }
