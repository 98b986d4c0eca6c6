from pathlib import Path

import pytest

from engine.protocol.errors import StartupError
from gateway.backends.local.command_line import CommandLine
from gateway.config.settings import LocalModel


def read(command):
    return CommandLine.read(LocalModel(name="coder", command=command).command, "coder")


def test_a_command_from_llama_swap_is_taken_as_it_is():
    line = read(
        """
        CUDA_VISIBLE_DEVICES=0,1 LLAMA_CACHE=~/${MODEL_ID}
          /opt/llama-server --port ${PORT} --host=0.0.0.0 \\
          -np 2  # it's the large one
          -m "~/my models/a.gguf" --alias ${MODEL_ID} --slot-save-path /tmp
          --no-slots --api-key secret --api-prefix /x --sleep-idle-seconds 60
          --chat-template-kwargs '{"effort": "$HIGH > low"}' -r '<end>' -r a#b -ot 'exps$|gate=CPU'
        """
    )
    model = f"{Path.home()}/my models/a.gguf"
    assert line.variables == {"CUDA_VISIBLE_DEVICES": "0,1", "LLAMA_CACHE": f"{Path.home()}/coder"}
    assert line.words == [
        *("/opt/llama-server", "-np", "2", "-m", model, "--alias", "coder"),
        *("--chat-template-kwargs", '{"effort": "$HIGH > low"}'),
        *("-r", "<end>", "-r", "a#b", "-ot", "exps$|gate=CPU"),
    ]
    assert line.model_files == [model] and line.sleep_seconds == 60


@pytest.mark.parametrize("word", ["|", "&&", ";", ">log", "2>&1", "$HOME/a", "${models}/a.gguf"])
def test_what_only_a_shell_would_understand_is_named(word):
    with pytest.raises(StartupError, match="no shell") as refusal:
        read(f"llama-server -m a.gguf {word} x")
    assert word in str(refusal.value)


def test_so_is_a_variable_in_a_variable():
    with pytest.raises(StartupError, match="no shell"):
        read("LD_LIBRARY_PATH=/opt/lib:$LD_LIBRARY_PATH llama-server")


@pytest.mark.parametrize(
    ("flags", "is_shared"),
    [("", True), ("-np -1", True), ("-np 2", False), ("--parallel 2 -kvu", True)],
)
def test_slots_share_a_pool_unless_they_are_counted(flags, is_shared):
    assert read(f"llama-server {flags}").has_one_pool is is_shared
