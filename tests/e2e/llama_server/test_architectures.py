import subprocess
import sys

import pytest

KINDS_OF_MEMORY = {
    "llama-dense": "plain",
    "gemma3-dense": "with a window",
    "moshi-dense": "nothing but a window",
    "mamba2-dense": "recurrent",
    "qwen35-dense": "hybrid",
    "lfm3-dense": "hybrid with a window",
    "minimax-m3-moe": "block-sparse",
    "deepseek32-moe": "with an indexer",
    "dots3note-moe": "with an indexer and a window",
    "qwen4exp-moe": "hybrid with an indexer",
    "deepseek4-moe": "compressed",
    "cogvlm-dense": "plain, under a graph that gives every token's logits",
}


@pytest.mark.parametrize("build", ["matching"])
def test_each_kind_of_memory_gives_llama_server_s_cold_answer_from_every_tier(program):
    names = "|".join(model.rpartition("-")[0] for model in KINDS_OF_MEMORY)
    command = [sys.executable, "-m", "bench.architectures", f"^({names})$"]
    check = subprocess.run(command, capture_output=True, text=True)

    assert check.returncode == 0, check.stdout + check.stderr
    checked = {row.split()[0] for row in check.stdout.splitlines() if "%" in row}
    assert checked >= KINDS_OF_MEMORY.keys()
