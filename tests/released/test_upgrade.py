"""What each release stored still opens, and still hits. No change may record these again."""

import json
import tarfile
from pathlib import Path

import pytest

from bench import servers
from tests.released.record import ANY_PROCESSOR
from tests.support.servers import chat, post

RELEASES = ["ab923f9"]


@pytest.mark.parametrize("release", RELEASES)
def test_a_releases_config_keys_and_disk_cache_still_work_and_still_hit(release, tmp_path):
    with tarfile.open(Path(__file__).with_name(f"{release}.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    recorded = json.loads((tmp_path / "recorded.json").read_text())
    keys = recorded["keys"]
    with (
        servers.patched(ANY_PROCESSOR),
        servers.warmslot("--config", tmp_path / "warmslot.toml") as server,
    ):
        for turn in recorded["turns"]:
            reply = chat(server, turn["messages"], keys["member"], **turn["fields"])
            assert reply.cached == turn["cached"] >= 128
            assert reply.body["timings"]["warmslot"]["reused"] == {"disk": reply.cached}
            assert reply.top_logprobs == pytest.approx(turn["logprobs"], abs=0.005)
            assert chat(server, turn["messages"], keys["loner"], **turn["fields"]).cached == 0

        assert server.metric("warmslot_cached_tokens_total", keys["operator"], key="member") > 0
        assert post(server, "/tokenize", {}, "another key").status_code == 401
