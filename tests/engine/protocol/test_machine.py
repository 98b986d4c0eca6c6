import pytest

from engine.protocol.machine import performance_cores

# Each logical CPU's siblings and capacity, and Intel's list of efficiency cores.
SMT = [(f"{cpu % 4},{cpu % 4 + 4}", None) for cpu in range(8)], None
INTEL_HYBRID = [(f"{n // 2 * 2}-{n // 2 * 2 + 1}", None) for n in range(16)] + [
    (str(n), None) for n in range(16, 32)
], "16-30,31"  # fmt: skip
BIG_LITTLE = [(str(cpu), 414 if cpu < 4 else 1024) for cpu in range(8)], None


@pytest.mark.parametrize(
    ("processor", "allowed", "cores"),
    [
        (SMT, range(8), 4),
        (SMT, [0, 4], 1),
        (INTEL_HYBRID, range(32), 8),
        (INTEL_HYBRID, range(20, 24), 4),
        (BIG_LITTLE, range(8), 4),
        (BIG_LITTLE, range(3), 3),
        (([], None), range(6), 6),
    ],
)
def test_only_whole_and_fast_cores_count(tmp_path, processor, allowed, cores):
    cpus, atoms = processor
    files = {"cpu_atom/cpus": atoms}
    for cpu, (siblings, capacity) in enumerate(cpus):
        files[f"system/cpu/cpu{cpu}/topology/thread_siblings_list"] = siblings
        files[f"system/cpu/cpu{cpu}/cpu_capacity"] = capacity
    for name, content in files.items():
        if content:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    assert performance_cores(tmp_path, allowed) == cores
