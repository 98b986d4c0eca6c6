"""The deployment files, checked by the tools that read them and against the real settings."""

import json
import os
import re
import shlex
import subprocess
import sys
from configparser import ConfigParser
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from bench import tools
from gateway.backends.local.workers import SAVE_SECONDS
from gateway.cli import serve
from gateway.cli.flags import Parser
from gateway.config.settings import Settings

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
UNIT = DEPLOY / "warmslot.service"
SECRETS = ("ADMIN_KEY", "REDIS_PASSWORD", "GRAFANA_PASSWORD")
OLDEST_KUBERNETES = "1.30"
DRAIN_SECONDS = Settings.model_fields["drain_seconds"].default

KUSTOMIZATION = yaml.safe_load((DEPLOY / "kubernetes" / "kustomization.yaml").read_text())
MANIFESTS = {
    f"{manifest['kind']}/{manifest['metadata']['name']}": manifest
    for name in KUSTOMIZATION["resources"]
    for manifest in yaml.safe_load_all((DEPLOY / "kubernetes" / name).read_text())
}
GATEWAY_POD = MANIFESTS["Deployment/gateway"]["spec"]["template"]["spec"]
WORKER_POD = MANIFESTS["StatefulSet/worker"]["spec"]["template"]["spec"]


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def promtool(*arguments):
    result = run(tools.debian_program("promtool", "prometheus"), *arguments)
    assert result.returncode == 0, result.stdout + result.stderr


def compose_config(*secrets):
    program = tools.conda_program("docker-compose", "docker-compose")
    files = ["--file", DEPLOY / "compose.yaml", "--env-file", os.devnull]
    environment = {name: f"the-{name}" for name in secrets}
    return run(program, *files, "config", "--format", "json", env=environment)


@pytest.fixture(scope="module")
def services():
    result = compose_config(*SECRETS)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]


@pytest.fixture(scope="module")
def unit():
    parser = ConfigParser()
    parser.read(UNIT)
    return parser["Service"]


def test_promtool_accepts_the_configuration_and_the_rules():
    promtool("check", "config", "--syntax-only", DEPLOY / "prometheus" / "prometheus.yml")
    promtool("check", "rules", "--lint-fatal", DEPLOY / "prometheus" / "alerts.yml")


def test_each_alert_fires_when_it_should_and_not_otherwise():
    cases = Path(__file__).with_name("alerts.yml")
    promtool("test", "rules", cases)
    alerts = re.findall(r"alert: (\w+)", (DEPLOY / "prometheus" / "alerts.yml").read_text())
    assert set(alerts) == set(re.findall(r'alertname="(\w+)"', cases.read_text()))


@pytest.mark.parametrize("missing", SECRETS)
def test_compose_has_no_default_for_a_secret(missing):
    result = compose_config(*{*SECRETS} - {missing})
    assert result.returncode != 0 and missing in result.stderr


def test_compose_publishes_only_what_has_a_login_and_only_on_loopback(services):
    published = {
        (name, port["host_ip"]) for name, one in services.items() for port in one.get("ports", [])
    }
    assert published == {("gateway", "127.0.0.1"), ("grafana", "127.0.0.1")}


def test_compose_mounts_files_that_exist_where_grafana_looks_for_them(services):
    volumes = (volume for one in services.values() for volume in one.get("volumes", []))
    mounts = {v["target"]: Path(v["source"]) for v in volumes if v["type"] == "bind"}
    assert all(source.exists() for source in mounts.values())
    provisioning = mounts["/etc/grafana/provisioning/dashboards"] / "warmslot.yml"
    (provider,) = yaml.safe_load(provisioning.read_text())["providers"]
    assert (mounts[provider["options"]["path"]] / "warmslot.json").exists()


@pytest.mark.parametrize("name", MANIFESTS)
def test_a_manifest_fits_the_kubernetes_schema(name):
    kubernetes_validate.validate(MANIFESTS[name], OLDEST_KUBERNETES, strict=True)


def test_systemd_accepts_the_unit_and_rates_it_as_confined(unit, tmp_path):
    analyze = tools.debian_program("systemd-analyze", "systemd")
    installed = tmp_path / UNIT.name  # `verify` wants the program to exist
    installed.write_text(UNIT.read_text().replace(unit["ExecStart"].split()[0], sys.executable))
    verified = run(analyze, "verify", installed)
    assert verified.returncode == 0 and UNIT.name not in verified.stderr, verified.stderr
    rated = run(analyze, "security", "--offline=true", "--threshold=20", installed)
    assert rated.returncode == 0, rated.stdout + rated.stderr


def test_every_command_line_is_one_that_warmslot_takes(unit):
    parser = Parser()
    serve.add_commands(parser.add_subparsers(required=True))
    parser.parse_args(shlex.split(unit["ExecStart"])[1:])
    for pod in (GATEWAY_POD, WORKER_POD):
        parser.parse_args(pod["containers"][0]["args"])


def test_every_variable_and_every_flag_that_an_alert_advises_is_a_real_setting():
    files = [*DEPLOY.rglob("*"), ROOT / "docs" / "deployment.md"]
    everything = "".join(file.read_text() for file in files if file.is_file())
    variables = {name.lower() for name in re.findall(r"WARMSLOT_(\w+)", everything)}
    advised = re.findall(r"--(\w[\w-]+)", (DEPLOY / "prometheus" / "alerts.yml").read_text())
    assert variables and advised
    named = variables | {flag.replace("-", "_") for flag in advised}
    assert named - {"config"} <= Settings.model_fields.keys()


def test_grace_periods_leave_time_to_drain_and_to_save(services, unit):
    def after_pause(pod):
        pause = pod["containers"][0]["lifecycle"]["preStop"]["sleep"]["seconds"]
        return pod["terminationGracePeriodSeconds"] - pause

    minutes, seconds = re.findall(r"\d+", services["gateway"]["stop_grace_period"])
    assert 60 * int(minutes) + int(seconds) > DRAIN_SECONDS + SAVE_SECONDS
    assert int(unit["TimeoutStopSec"]) > DRAIN_SECONDS + SAVE_SECONDS
    assert after_pause(GATEWAY_POD) > DRAIN_SECONDS
    assert after_pause(WORKER_POD) > SAVE_SECONDS


def test_the_two_images_run_the_same_way_and_not_as_root():
    def from_the_last_copy(name):
        return (DEPLOY / name).read_text().rpartition("\nCOPY ")[2]

    assert from_the_last_copy("Dockerfile") == from_the_last_copy("Dockerfile.cuda")
    user_id = GATEWAY_POD["securityContext"]["fsGroup"]
    assert f"\nUSER {user_id}\n" in from_the_last_copy("Dockerfile")
