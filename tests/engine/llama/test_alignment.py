import subprocess
import sys

SCRIPT = """
import llama_cpp
from engine.llama.alignment import align_scratch_buffers
print(align_scratch_buffers(), align_scratch_buffers())
"""


def test_at_most_the_one_import_is_changed_and_only_once():
    output = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, check=True).stdout
    assert output.split() in ([b"1", b"0"], [b"0", b"0"])
