import subprocess
import sys

import pytest

from engine.llama import alignment

# Asks the CPU backend to plan small graphs, and prints where their scratch buffers lie.
SCRIPT = """
import sys
from ctypes import Structure, c_bool, c_int64, c_size_t, c_void_p
from llama_cpp._ggml import libggml
from engine.llama import library

class Parameters(Structure):
    _fields_ = [("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool)]

def call(name, *arguments):
    function = libggml[f"ggml_{name}"]
    function.restype = c_void_p
    return c_void_p(function(*arguments))

F32 = 0
if sys.argv[1] == "started":
    assert library.start() is None
backend, context = call("backend_cpu_init"), call("init", Parameters(2**24, None, False))
for rows in range(1, 9):
    tensor = call("new_tensor_1d", context, F32, c_int64(64 * rows))
    graph = call("new_graph", context)
    call("build_forward_expand", graph, call("soft_max", context, tensor))
    plan = call("backend_graph_plan_create", backend, graph)
    _, buffer = (c_size_t * 2).from_address(plan.value)
    print(buffer)
"""


def scratch_addresses(state):
    output = subprocess.check_output([sys.executable, "-c", SCRIPT, state])
    return [*map(int, output.split())]


def test_scratch_buffers_are_aligned_once_the_library_has_started_and_not_before():
    assert any(address % 4096 for address in scratch_addresses("untouched"))
    aligned = scratch_addresses("started")
    assert len(aligned) == 8 and all(address and address % 4096 == 0 for address in aligned)


@pytest.mark.parametrize(
    ("target", "fault", "reason"),
    [
        ("NEW_ARRAY", "no_such_symbol", "no_such_symbol"),
        ("psutil.Process", None, "TypeError"),
        ("NEW_ARRAY", "ggml_init", "another allocator"),
    ],
)
def test_a_fault_is_reported_and_never_raised(monkeypatch, target, fault, reason):
    monkeypatch.setattr(f"{alignment.__name__}.{target}", fault)
    assert reason in alignment.align_scratch_buffers()
