"""The live page in headless Chromium, in front of the engine and of a real llama-server."""

import json
import signal
import time
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from bench import tools
from engine.protocol.blocks import BLOCK_TOKENS
from gateway.observe.dashboard.history import STEPS_PER_SPAN, Series
from gateway.observe.record import Record
from tests.support import servers
from tests.support.local_models import table
from tests.support.servers import chat, eventually, http, system, text, user

ADMIN_KEY, BOT_KEY = "the-admins-key", "the-bots-key"
KEY_NAME = "<img src=x onerror=alert(1)>support-bot"
MODEL_NAME = "<img src=y onerror=alert(2)><b>tiny"
CONFIG = f"""
keys = [
    {{name = "operations", key = "{ADMIN_KEY}", admin = true}},
    {{name = "{KEY_NAME}", key = "{BOT_KEY}"}},
]
"""
LONG_REPLY = {"max_tokens": 8000, "ignore_eos": True, "stream": True}

expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser():
    program = tools.debian_program("chromium", "chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser):
    """A script's error, or anything that the content policy had to block, fails the test."""
    complaints = []
    with browser.new_page() as page:
        page.on("pageerror", lambda error: complaints.append(error.message))
        page.on("console", lambda message: complaints.append(message.text))
        yield page
    assert [line for line in complaints if not line.startswith("Failed to load resource")] == []


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    file = tmp_path_factory.mktemp("dashboard") / "warmslot.toml"
    file.write_text(CONFIG)
    return file


@pytest.fixture(scope="module")
def gateway(models, config):
    model = config.with_name(f"{MODEL_NAME}.gguf")
    model.hardlink_to(models["full"])
    flags = ["--config", config, "--model", model, "--slots", 4, "--ctx", 16384]
    with servers.gateway(*flags) as server:
        yield server


@pytest.fixture(scope="module")
def answers(gateway):
    """A cold prompt, another question after it, and then the same with a later time in it."""

    def ask(minute, question):
        prompt = f"{text('head', 300)} It is 10:{minute}. {text('tail', 500)}"
        return chat(gateway, [system(prompt), user(question)], BOT_KEY)

    return [ask(15, "Where is it snowing?"), ask(15, "Who is on call?"), ask(16, "Who is on call?")]


def enter_key(page, key):
    page.get_by_label("Admin key").fill(key)
    page.get_by_role("button", name="Open the dashboard").click()


@pytest.fixture
def unlocked(page, gateway, answers):
    page.goto(f"{gateway.url}/dashboard")
    enter_key(page, ADMIN_KEY)
    expect(page.locator("#requests tbody tr")).to_have_count(len(answers))
    return page


def data(gateway, key=ADMIN_KEY, **query):
    return http.get(f"{gateway.url}/dashboard/data", params=query, headers={"x-api-key": key})


@contextmanager
def running_request(gateway):
    body = {"messages": [user(text("long", 200))]} | LONG_REPLY
    with http.stream("POST", f"{gateway.url}/v1/chat/completions", json=body):
        yield


def test_the_data_needs_an_admin_key(gateway):
    statuses = [data(gateway, key).status_code for key in ("", "a-guess", BOT_KEY, ADMIN_KEY)]
    assert statuses == [401, 401, 403, 200]


def test_an_unknown_span_is_refused_with_the_choices(gateway):
    response = data(gateway, span="a week")
    assert response.status_code == 400
    assert "300, 3600, 86400" in response.json()["error"]["message"]


def test_the_data_holds_no_prompt_and_no_key(gateway, answers):
    body = eventually(lambda: (body := data(gateway).json())["recent"] and json.dumps(body))
    assert not any(secret in body for secret in ("on call", text("head", 20), BOT_KEY, ADMIN_KEY))


def test_the_page_asks_for_a_key_and_keeps_it_out_of_urls(page, gateway, answers):
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    page.goto(f"{gateway.url}/dashboard")
    enter_key(page, BOT_KEY)
    expect(page.get_by_role("alert")).to_have_text("This needs an admin key.")
    assert "support-bot" not in page.content()
    enter_key(page, ADMIN_KEY)
    expect(page.get_by_role("status")).to_have_text("Live")
    page.reload()
    expect(page.locator(".headline")).to_be_visible()
    assert all(url.startswith(f"{gateway.url}/dashboard") for url in urls)
    assert not any(key in url for url in urls for key in (ADMIN_KEY, BOT_KEY))


def test_the_hit_rate_is_what_clients_were_told_in_every_span(unlocked, answers):
    cached, prompt = sum(a.cached for a in answers), sum(a.prompt for a in answers)
    for span in ("5 min", "1 h", "24 h"):
        unlocked.get_by_role("button", name=span, exact=True).click()
        expect(unlocked.get_by_role("button", pressed=True)).to_have_text(span)
        expect(unlocked.locator(".headline")).to_have_text(f"{cached / prompt:.1%}")
        expect(unlocked.locator(".chart .step b").first).to_be_visible()


def test_names_that_contain_markup_are_shown_as_text(unlocked):
    expect(unlocked.locator("td.key").first).to_have_text(KEY_NAME)
    expect(unlocked.locator("td.model").first).to_have_text(MODEL_NAME)
    expect(unlocked.locator("#backends")).to_contain_text(MODEL_NAME)
    expect(unlocked.locator("main img")).to_have_count(0)


def test_the_policy_forbids_markup_from_strings_and_inline_scripts(browser, gateway):
    with browser.new_page() as page:
        policy = page.goto(f"{gateway.url}/dashboard").headers["content-security-policy"]
        with pytest.raises(Exception, match="TrustedHTML"):
            page.evaluate("document.body.innerHTML = '<b>markup</b>'")
    assert "default-src 'none'" in policy and "unsafe" not in policy


def test_a_request_is_drawn_as_reused_against_computed_with_its_cause(unlocked, answers):
    latest, row = answers[-1], unlocked.locator("#requests tbody tr").first
    widths = [segment.bounding_box()["width"] for segment in row.locator(".bar i").all()]
    assert widths[0] / sum(widths) == pytest.approx(latest.cached / latest.prompt, abs=0.02)
    expect(row.locator(".bar i").first).to_have_attribute("title", f"Pool: {latest.cached} tokens")
    for words in ("Diverged", "s lost", "messages[0] (system): only digits changed"):
        expect(row).to_contain_text(words)
    expect(unlocked.locator("#causes strong")).to_have_text(["First seen", "Diverged", "New text"])


def test_a_worker_shows_its_slots_and_tiers(unlocked):
    expect(unlocked.locator(".slot")).to_have_count(4)
    expect(unlocked.locator(".slot:has(i)").first).to_be_visible()
    expect(unlocked.locator(".tiers p")).to_contain_text(["Pool", "RAM", "Disk"])


def test_the_page_fits_narrow_screens_and_follows_the_dark_theme(unlocked):
    def background():
        return unlocked.evaluate("getComputedStyle(document.body).backgroundColor")

    light = background()
    unlocked.emulate_media(color_scheme="dark")
    assert background() != light
    for width in (360, 1000):
        unlocked.set_viewport_size({"width": width, "height": 700})
        assert unlocked.evaluate("document.documentElement.scrollWidth") == width


def test_a_keyless_page_follows_an_upstream_from_empty_to_busy_to_gone(page, models):
    with (
        servers.llama_server(models["full"], "--parallel", 2, "--ctx-size", 16384) as upstream,
        servers.gateway("--upstream", upstream.url) as gateway,
    ):
        page.goto(f"{gateway.url}/dashboard")
        expect(page.locator("#chart")).to_contain_text(f"Point a client at {gateway.url}/v1")
        expect(page.locator("#backends")).to_contain_text("0 of 2 busy")
        with running_request(gateway):
            upstream.process.send_signal(signal.SIGSTOP)  # however fast it is, it stays busy
            expect(page.locator(".slot.busy")).to_have_count(1)
        upstream.kill()
        expect(page.locator("#backends")).to_contain_text("Down: ")
        expect(page.locator("#requests")).to_contain_text("Client left")
        gateway.stop()
        expect(page.get_by_role("status")).to_have_text("Reconnecting")


def test_an_upstreams_slots_are_drawn_without_keeping_it_awake(models, config, tmp_path):
    flags = ("-np", 2, "--slot-save-path", tmp_path, "--sleep-idle-seconds", 1)
    with (
        servers.llama_server(models["full"], *flags) as server,
        servers.gateway("--upstream", server.url, "--config", config) as gateway,
    ):
        answer = chat(gateway, [user(text("sleep", 900))], BOT_KEY)

        def is_asleep_after_a_poll():
            (backend,) = data(gateway).json()["backends"]
            assert backend["slots"]
            return json.loads(server.get("/props"))["is_sleeping"]

        eventually(is_asleep_after_a_poll)
        (backend,) = data(gateway).json()["backends"]
        held = sorted(slot["tokens"] for slot in backend["slots"])
        assert held == pytest.approx([0, answer.prompt], abs=BLOCK_TOKENS)


def test_a_series_counts_only_its_span_and_forgets_the_rest():
    series, now = Series(300), time.time()
    for age in reversed(range(0, 3000, 5)):
        series.count(Record("", now - age, "", "", 200, 1, prompt_tokens=10, cause="new_text"))
    series.count(Record("", now, "", "", 503, 1))
    assert series.describe(now)["totals"]["requests"] == STEPS_PER_SPAN
    assert series.describe(now + 150)["totals"]["prompt_tokens"] == 10 * STEPS_PER_SPAN / 2
    assert series.describe(now - 300)["totals"]["requests"] == 0
    assert series.is_empty(now + 300) and not series.is_empty(now + 290)


def test_models_that_are_not_loaded_have_tiles(page, models, tmp_path):
    tables = table("resting", source=models["full"]) + table("<b>typo", source="gone.gguf")
    (file := tmp_path / "models.toml").write_text(tables)
    with servers.gateway("--config", file) as server:
        page.goto(server.url + "/dashboard")
        tiles = page.locator("article.backend")
        expect(tiles).to_contain_text(["restingNot loaded", "<b>typoFailed to load: Model"])
