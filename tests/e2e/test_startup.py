"""Starting, stopping and installing."""

import signal
import socket
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import psutil
import pytest

from bench import servers
from tests.support.servers import chat, eventually, gateway, post, run, talking, user

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "--model or an --upstream"),
        ("--model /nowhere/model.gguf", "/nowhere/model.gguf"),
        ("-m /nowhere/model.gguf --alias coder", "/nowhere/model.gguf"),
        ("--model {readme}", "not a GGUF"),
        ("--model {broken}", "cannot load"),
        ("--model {full} --port 99999", "port"),
        ("--model {full} --port {taken}", "in use"),
        ("--model {full} --redis redis://:hunter2@127.0.0.1:{closed}", "Redis"),
        ("--model {full} --redis http://127.0.0.1", "Redis URL"),
        ("--model {full} --ctx 4096 --kv-tokens 1024", "does not fit"),
        ("--model {full} --kv-tokens 2000000000", "GiB is free"),
        ("--model {full} --cache-ram lots", "cache_ram"),
        ("--model {full} --wrokers 2", "did you mean --workers"),
        ("--model {full} --chat-template-file /nowhere", "/nowhere"),
        ("--model {full} --host 0.0.0.0", "--allow-anonymous"),
        ("--model {full} --default-model other", "no model 'other'"),
        ("--upstream ftp://127.0.0.1", "http"),
    ],
)
def test_a_wrong_setting_is_one_clear_line(models, tmp_path, flags, cause):
    (broken := tmp_path / "broken.gguf").write_bytes(models["full"].read_bytes()[:20_000])
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ports = {"taken": taken.getsockname()[1], "closed": servers.free_port()}
        flags = flags.format(**models, **ports, broken=broken, readme=ROOT / "README.md")
        result = run("serve", "--port", 0, "--cache-dir", tmp_path, *flags.split())

    assert result.returncode == 1
    assert result.stderr.count("\n") == 1 and cause in result.stderr
    assert "hunter2" not in result.stderr


def test_the_summary_says_what_fits_and_llama_servers_flags_work(models):
    with gateway("-m", models["full"], "-c", "40k", "-np", 3, "-ngl", 0, "-cram", 64) as server:
        eventually(lambda: "Ready at" in server.output)
        for fact in ("40,960 tokens", "Up to 3 run", "trained on 32,768", "64 MiB in RAM"):
            assert fact in server.output


def test_sigterm_lets_a_stream_finish(models):
    with (
        gateway("--model", models["full"]) as server,
        talking(server, max_tokens=1500) as (_, lines),
    ):
        workers = server.children
        server.process.send_signal(signal.SIGTERM)
        assert "data: [DONE]" in list(lines)
        assert server.process.wait(30) == 0
        assert not any(worker.is_running() for worker in workers)


def test_a_stream_that_outlasts_the_drain_ends_in_an_error_event(models):
    flags = ("--model", models["full"], "--drain-seconds", 0)
    with gateway(*flags) as server, talking(server) as (_, lines):
        server.process.send_signal(signal.SIGTERM)
        assert "shutting down" in [line for line in lines if line][-1]


def test_workers_exit_when_their_gateway_is_killed(models):
    with gateway("--model", models["full"], "--workers", 2) as server:
        workers = server.children
        server.kill()

        def is_gone(worker):
            return not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE

        assert len(workers) == 2
        eventually(lambda: all(map(is_gone, workers)))


def test_the_wheel_serves_outside_the_checkout(models, tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    # The dependencies are borrowed as a plain folder, which leaves out the editable install.
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    paths = f"{tmp_path / 'site'}\n{sysconfig.get_path('purelib')}\n"
    (next((tmp_path / "env").glob("lib/*/site-packages")) / "wheel.pth").write_text(paths)
    port = servers.free_port()
    flags = ["--model", models["full"], "--cache-dir", tmp_path, "--port", port]
    command = [tmp_path / "env/bin/python", "-I", "-m", "gateway", "serve", *flags]

    with servers.Server(command, port, servers.is_healthy) as server:
        assert len(chat(server, [user("Hi")]).text) == 8
        assert "<title>" in server.get("/dashboard")


def test_each_key_that_llama_servers_flags_list_is_let_in(models, tmp_path):
    (file := tmp_path / "keys").write_text("three\n")
    with gateway("-m", models["full"], "--api-key", "one,two", "--api-key-file", file) as server:
        answers = [post(server, "/tokenize", {}, key) for key in ("one", "two", "three", "four")]
        assert [answer.status_code for answer in answers] == [200, 200, 200, 401]
