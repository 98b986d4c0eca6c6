"""Records what a release stores, for `test_upgrade.py`: `python -m tests.released.record COMMIT`.

The archive has tiny models, a config with keys from `keys add`, the disk cache after a chat with
each model, and the answers to the next turn.
"""

import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

from bench import servers
from tests.support import tiny_models
from tests.support.servers import LOGPROBS, chat, run, system, text, user

# KV from another processor is a miss on purpose, so every machine must pass for the same one.
ANY_PROCESSOR = """
import llama_cpp
llama_cpp.llama_print_system_info = llama_cpp.llama_version = lambda: b"any"
"""
CONFIG = """version = 1
model = ["full.gguf", "window.gguf", "hybrid.gguf"]
cache_dir = "cache"
ctx = "2k"
kv-tokens = 4096
threads = 1
gpu_layers = "all"
cache_ram = "64MiB"
cache_disk = "1g"

[aliases]
gpt-4o = "full"
"""
KEYS = {"member": ["--team", "red"], "loner": ["--weight", "2"], "operator": ["--admin"]}
WAYS = [{}, {"deterministic": True, "seed": 1}]


def record(folder):
    with mock.patch.multiple(tiny_models, WIDTH=32, FEED_FORWARD=32, HEAD=8):
        for kind in tiny_models.ARCHITECTURES:
            tiny_models.write(kind, folder / f"{kind}.gguf")
    (config := folder / "warmslot.toml").write_text(CONFIG)
    keys = {
        name: run("keys", "add", name, "--config", config, *flags).stdout.strip()
        for name, flags in KEYS.items()
    }
    turns = []
    with servers.warmslot("--config", config) as server:
        for model, way in itertools.product(["gpt-4o", "window", "hybrid"], WAYS):
            history, fields = [system(text(0, 150)), user("Hello")], {"model": model} | way
            history += [chat(server, history, keys["member"], **fields).message, user("More")]
            turns.append({"messages": history, "fields": fields | LOGPROBS})
        server.stop()
        stored = shutil.copytree(folder / "cache", folder.with_name("stored"))
        server.start()
        for turn in turns:
            reply = chat(server, turn["messages"], keys["member"], **turn["fields"])
            turn |= {"cached": reply.cached, "logprobs": reply.top_logprobs}
    shutil.rmtree(folder / "cache")
    stored.rename(folder / "cache")
    (folder / "recorded.json").write_text(json.dumps({"keys": keys, "turns": turns}))


def main(commit):
    archive = Path(__file__).with_name(commit).resolve()
    with tempfile.TemporaryDirectory() as scratch:
        source, folder = Path(scratch, "source"), Path(scratch, "deployment")
        folder.mkdir()
        subprocess.run(["git", "clone", "--quiet", ".", source], check=True)
        os.chdir(source)
        subprocess.run(["git", "checkout", "--quiet", commit], check=True)
        with mock.patch.dict(os.environ, PYTHONPATH=str(source)), servers.patched(ANY_PROCESSOR):
            record(folder)
        shutil.make_archive(archive, "xztar", folder)


if __name__ == "__main__":
    main(sys.argv[1])
