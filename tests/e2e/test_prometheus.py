"""A real Prometheus, with the shipped configuration, scrapes a gateway during a replay."""

import asyncio
import json
import math
import re
import subprocess
from contextlib import ExitStack
from pathlib import Path

import aiohttp
import pytest
import yaml

from bench import replay, tools
from bench.servers import Server, free_port
from tests.support import servers
from tests.support.servers import chat, eventually, http, system, text, user

ROOT = Path(__file__).parents[2]
SHIPPED = ROOT / "deploy" / "prometheus"
DASHBOARD = json.loads((ROOT / "grafana" / "dashboards" / "warmslot.json").read_text())
PANELS = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
GRAFANA_VARIABLES = {"$model": ".*", "$__rate_interval": "5m", "$__range": "1h"}
KEY = "the-admins-key"


@pytest.fixture(scope="module")
def gateway(models):
    with ExitStack() as stack:
        redis = stack.enter_context(servers.redis())
        flags = ["--model", models["full"], "--redis", redis.url, "--api-key", KEY]
        yield stack.enter_context(servers.gateway(*flags, "--ctx", 4096))


@pytest.fixture(scope="module")
def prometheus(gateway, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    (folder / "key").write_text(KEY)
    config = yaml.safe_load((SHIPPED / "prometheus.yml").read_text())
    config["global"] |= {"scrape_interval": "1s"}
    config["rule_files"] = [str(SHIPPED / name) for name in config["rule_files"]]
    (job,) = config["scrape_configs"]
    job["authorization"]["credentials_file"] = "key"
    job["static_configs"] = [{"targets": [f"127.0.0.1:{gateway.port}"]}]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    port = free_port()
    command = [
        tools.debian_program("prometheus", "prometheus"),
        f"--config.file={folder}/prometheus.yml",
        f"--storage.tsdb.path={folder}/data",
        f"--web.listen-address=127.0.0.1:{port}",
    ]
    with Server(command, port, lambda server: bool(server.get("/-/ready"))) as server:
        yield server


def api(prometheus, path, **query):
    response = http.get(f"{prometheus.url}/api/v1/{path}", params=query)
    assert response.status_code == 200, response.text
    return response.json()["data"]


def values(prometheus, expression):
    for name, value in GRAFANA_VARIABLES.items():
        expression = expression.replace(name, value)
    return [float(one["value"][1]) for one in api(prometheus, "query", query=expression)["result"]]


async def replay_team(gateway, seed):
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {KEY}"}) as session:
        traffic = replay.Traffic(session, [gateway.url], seed, scale=0.05)
        await replay.converse(traffic, [system_prompt(seed) for _ in range(3)], 3, 100, at_once=2)
    return [(one.cached_tokens, one.prompt_tokens) for one in traffic.exchanges]


def system_prompt(seed, minute=0):
    return [system(f"It is 10:{minute:02}. {text(seed, 400)}")]


@pytest.fixture(scope="module")
def told(gateway, prometheus):
    """The cached and prompt tokens of each reply. A rate needs a scrape before some of them."""
    replies = []

    def are_all_scraped():
        return values(prometheus, "sum(warmslot_requests_total)") == [len(replies)]

    for seed in (1, 2):
        replies += asyncio.run(replay_team(gateway, seed))
        diverged = chat(gateway, [*system_prompt(seed, minute=1), user("Hello")], KEY)
        replies.append((diverged.cached, diverged.prompt))
        eventually(are_all_scraped)
    return replies


def test_promtool_accepts_the_metrics(gateway, told):
    command = [tools.debian_program("promtool", "prometheus"), "check", "metrics"]
    subprocess.run(command, input=gateway.get("/metrics", KEY), text=True, check=True)


def test_the_leading_panel_is_the_hit_rate_that_clients_were_told(prometheus, told):
    cached, prompt = map(sum, zip(*told, strict=True))
    leading = min(PANELS, key=lambda panel: (panel["gridPos"]["y"], panel["gridPos"]["x"]))
    assert 0 < cached < prompt
    assert values(prometheus, leading["targets"][0]["expr"]) == [cached / prompt]


@pytest.mark.parametrize("panel", PANELS, ids=lambda panel: panel["title"])
def test_every_query_of_the_grafana_dashboard_returns_data(prometheus, told, panel):
    for target in panel["targets"]:
        found = values(prometheus, target["expr"])
        assert found and all(map(math.isfinite, found)), target["expr"]


def test_the_model_menu_lists_the_model(prometheus, told):
    (menu,) = (one for one in DASHBOARD["templating"]["list"] if one["name"] == "model")
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", menu["query"]).groups()
    assert api(prometheus, f"label/{label}/values", **{"match[]": metric}) == ["full"]


def test_every_metric_and_label_that_the_rules_name_exists(prometheus, told):
    rules = [rule for group in api(prometheus, "rules")["groups"] for rule in group["rules"]]
    assert rules
    for rule in rules:
        metrics = re.findall(r"warmslot_\w+", rule["query"]) or ['up{job="warmslot"}']
        labels = re.findall(r"\$labels\.(\w+)", rule["annotations"]["summary"])
        for metric in metrics:
            existing = api(prometheus, "labels", **{"match[]": metric})
            assert {"__name__", *labels} <= set(existing), (rule["name"], metric)
