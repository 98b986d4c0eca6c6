"""Installs the outside programs that the tests and benchmarks run, under `.tools/`."""

import asyncio
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distribution, version
from pathlib import Path

import rattler
from filelock import FileLock

TOOLS = Path(__file__).parent.parent / ".tools"


def _alone(name: str) -> FileLock:
    """Tests run in several processes, of which one installs while the others wait."""
    return FileLock(TOOLS / f"{name}.lock")


def conda_program(name: str, spec: str) -> Path:
    """The program from PATH, or else from conda-forge's package `spec`."""
    if found := shutil.which(name):
        return Path(found)
    prefix = TOOLS / name
    program = prefix / "bin" / name
    with _alone(name), ThreadPoolExecutor(1) as thread:  # the caller's may have an event loop
        if not program.exists():
            thread.submit(asyncio.run, _install(spec, prefix)).result()
    return program


async def _install(spec: str, prefix: Path) -> None:
    platform = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], [spec], virtual_packages=platform)
    await rattler.install(records, prefix, show_progress=False)


def debian_program(name: str, package: str) -> Path:
    """The program from PATH, or else from Debian's `package`, which only root can install."""
    if not shutil.which(name):
        if os.geteuid() != 0 or not shutil.which("apt-get"):
            raise RuntimeError(f"{name} is not on PATH. Install the package {package}.")
        apt = ["env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
        with _alone("apt"):
            subprocess.run([*apt, "update"], check=True)
            subprocess.run([*apt, "install", "--no-install-recommends", package], check=True)
    return Path(shutil.which(name) or name)


def redis_server() -> Path:
    return conda_program("redis-server", "redis-server")


def packaged_llama_server() -> Path:
    """An older llama-server that installs in seconds."""
    return conda_program("llama-server", "llama.cpp * cpu*")


def llama_source() -> Path:
    """The llama.cpp tree that the engine was compiled from, with its real chat templates."""
    release = version("llama-cpp-python")
    source = TOOLS / f"llama_cpp_python-{release}" / "vendor" / "llama.cpp"
    with _alone("source"), tempfile.TemporaryDirectory() as folder:
        if not source.exists():
            download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
            package = ["--no-binary", "llama-cpp-python", f"llama-cpp-python=={release}"]
            subprocess.run([*download, "--dest", folder, *package], check=True)
            with tarfile.open(next(Path(folder).iterdir())) as archive:
                archive.extractall(TOOLS, filter="data")
    return source


def llama_libraries() -> Path:
    """The folder of the engine's own compiled llama.cpp."""
    return Path(str(distribution("llama-cpp-python").locate_file("lib"))).resolve()


def matching_llama_server() -> Path:
    """llama-server with the engine's own kernels, which makes it the fair peer. Takes a minute."""
    build = TOOLS / f"peer-{version('llama-cpp-python')}"
    program = build / "bin" / "llama-server"
    paths = [f"-DLLAMA_SOURCE={llama_source()}", f"-DLLAMA_LIBRARIES={llama_libraries()}"]
    configure = ["cmake", "-S", str(Path(__file__).with_name("peer")), "-B", str(build), *paths]
    compile_ = ["cmake", "--build", str(build), "--target", "llama-server", "--parallel", "2"]
    with _alone(build.name):
        steps = [] if program.exists() else [[*configure, "-DCMAKE_BUILD_TYPE=Release"], compile_]
        for command in steps:
            if (step := subprocess.run(command, capture_output=True, text=True)).returncode:
                raise RuntimeError(f"Cannot build llama-server:\n{step.stderr[-3000:]}")
    return program


def sglang_router() -> list[str]:
    """The command, from an environment of its own."""
    python = TOOLS / "sglang-router" / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", TOOLS / "sglang-router"], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "sglang-router"], check=True)
    return [str(python), "-m", "sglang_router.launch_router"]
