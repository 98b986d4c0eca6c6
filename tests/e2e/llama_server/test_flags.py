"""Each flag against llama-server with the same flag."""

import random
import re
import shlex
import subprocess

import pytest

from engine.protocol.errors import StartupError
from gateway.config.presets import read_preset
from gateway.config.settings import Settings
from gateway.config.spellings import Name, look_up
from tests.support import tiny_models, tiny_variants
from tests.support.flags import parsed, worker_settings
from tests.support.rig import MIB, Rig, letters
from tests.support.servers import chat, eventually, gateway, http, post, user
from tests.support.tiny_models import TOKENS

matching = pytest.mark.parametrize("build", ["matching"])

PROMPT = letters(random.Random(1), 128)  # short enough for one batch, however slow the machine
TOLERANCE = 0.005
FLAG_LINE = re.compile(r"((?:-[-\w.]+,\s+)*-[-\w.]+)( \S+)?")


def listed_options(program):
    """The spellings of each, whether it takes a value, and its variable."""
    text = subprocess.run([program, "--help"], capture_output=True, text=True, check=True).stdout
    for entry in re.split(r"\n(?=--?\w)", text)[1:]:
        flags, value = FLAG_LINE.match(entry).groups()
        # A description may follow a long list of flags after one space.
        takes_value = bool(value and not re.fullmatch(r" [a-z]+", value))
        variable = re.search(r"\(env: (\w+)\)", entry)
        yield re.split(r",\s+", flags), takes_value, variable and variable[1]


def fate(flag):
    name = look_up(Settings, flag)
    return name.setting if isinstance(name, Name) else name.way_round


def test_every_flag_of_llama_servers_is_taken_ignored_or_refused_by_name(program):
    options = [option for option in listed_options(program) if "--help" not in option[0]]
    assert len(options) > 200
    for flags, takes_value, _ in options:
        for flag in {*flags} - {"--version", "--slots", "--draft"}:  # which are ours too
            name = look_up(Settings, flag)
            assert name, flag
            spelt = name.flag if isinstance(name, Name) else name.name
            assert spelt.lstrip("-") == flag.lstrip("-")
            assert name.is_switch != takes_value, flag
            if not isinstance(name, Name) and name.way_round:
                with pytest.raises(StartupError, match=f"llama-server's flag {flag}. "):
                    parsed(f"{flag} {'1' * takes_value}")
            elif not isinstance(name, Name):
                assert parsed(f"{flag} {'1' * takes_value}").notice.endswith(f": {spelt}")
        if takes_value and "--draft" not in flags:
            assert len({*map(fate, flags)}) == 1, flags


@matching
def test_a_preset_reads_each_variable_as_its_flag(program, tmp_path):
    def outcome(key):
        (file := tmp_path / "models.ini").write_text(f"[a/b]\n{key} = 1")
        try:
            return read_preset(file).sections
        except StartupError as error:
            return re.sub(r"flag \S+", "", str(error).partition(": ")[2])

    for flags, _, variable in listed_options(program):
        if variable:
            assert outcome(variable) == outcome(
                flags[-1 if "--draft" in flags else 0].lstrip("-")
            ), variable
            assert "unknown setting" not in outcome(variable)


@pytest.fixture(scope="module")
def engine(models, tmp_path_factory):
    """Starts an engine with a command line. They all share one disk tier."""
    folder = tmp_path_factory.mktemp("flags")
    experts = tiny_variants.write_experts(folder / "experts.gguf")
    files = models | {"experts": tiny_variants.write_q4_0(experts, folder / "experts-q4.gguf")}

    def run(kind, line, prompt=PROMPT, **fields):
        rig = Rig(files[kind], folder, draft=False, cache_disk=64 * MIB, **worker_settings(line))
        request = rig.run(prompt, **rig.loaded.settings.completed(fields))
        rig.close()
        return request

    run.files = files
    return run


def ours(request):
    return dict(request.pieces[0].logprobs.alternatives)


def theirs(server):
    body = {"prompt": PROMPT, "n_predict": 1, "n_probs": 20, "temperature": 0}
    [first] = post(server, "/completion", body).json()["completion_probabilities"]
    return {choice["id"]: choice["logprob"] for choice in first["top_logprobs"]}


def gap(every, top):
    return max(abs(every[token] - logprob) for token, logprob in top.items() if token in every)


YARN = "--rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 1024"
# Each line, and one that differs from it in a single flag.
KV_FLAGS = [
    ("full", "-ctk q8_0", ""),
    ("full", "-ctv q8_0", ""),
    ("window", "-fa on -ctk q4_0 -ctv q5_1", "-fa on -ctk q4_0 -ctv q4_1"),
    ("hybrid", "-ctk bf16 -ctv iq4_nl", "-ctk f32 -ctv iq4_nl"),
    ("full", "-ctv bf16 -fa off", "-ctv bf16 -fa on"),
    ("full", "--rope-freq-base 500000", ""),
    ("full", "--rope-freq-scale 0.5", "--rope-scale 4"),
    ("full", YARN, YARN.replace("yarn ", "linear ")),
    ("full", YARN.replace("1024", "2048"), YARN),
    ("full", f"{YARN} --yarn-ext-factor 0.5", YARN),
    ("full", f"{YARN} --yarn-beta-fast 4", YARN),
    ("full", f"{YARN} --yarn-beta-slow 8", YARN),
    ("full", "--yarn-attn-factor 1.5", ""),
    ("experts", "--no-repack", ""),
]


@matching
@pytest.mark.parametrize(("kind", "line", "other"), KV_FLAGS)
def test_a_flag_that_changes_kv_gives_llama_servers_logprobs_and_a_cache_of_its_own(
    start, engine, kind, line, other
):
    with start(engine.files[kind], "-c", 2048, "-np", 1, *line.split()) as server:
        expected = theirs(server)
    scope = {"scope": line, "n_predict": 1, "n_probs": 256}

    under_other, first, again = (engine(kind, flags, **scope) for flags in (other, line, line))

    assert first.usage.cached == 0 and again.usage.cached >= 64
    assert gap(ours(first), expected) < min(TOLERANCE, gap(ours(under_other), expected) / 10)


@matching
def test_the_flags_that_place_and_read_weights_change_no_result(start, engine):
    line = "-ngl 999 -cmoe -ncmoe 2 -ot attn=CPU -sm none -ts 3,1 -dev none -nkvo -b 256 -ub 128"
    with start(engine.files["experts"], "-c", 2048, *line.split(), "-lm", "mlock") as server:
        expected = theirs(server)
    request = engine("experts", f"{line} --no-mmap --mlock -tb 2", n_probs=256)
    assert gap(ours(request), expected) < TOLERANCE


def test_turning_off_the_rotation_of_quantized_kv_is_a_miss(engine, monkeypatch):
    def cached():
        return engine("full", "-ctk q8_0", scope="rotation").usage.cached

    assert cached() == 0 < cached()
    monkeypatch.setenv("LLAMA_ATTN_ROT_DISABLE", "1")
    assert cached() == 0


def test_the_flags_that_leave_kv_alone_keep_the_cache(engine):
    line = "--temp 1 -ub 64 -np 100 --no-mmap -fa auto -ctk f16 --rope-freq-base 0 -rea off -ngl 99"
    assert engine("full", "", scope="kept").usage.cached == 0
    assert engine("full", line, scope="kept").usage.cached >= 64


# Leaving out any one flag of a line changes the reply.
SAMPLING_FLAGS = [
    "--seed 7, --temp 0.6, --top-k 12, --top-p 0.8, -n 150",
    "--seed 8, --min-p 0.4, --repeat-penalty 1.3, --repeat-last-n 8, --presence-penalty 0.3, "
    f"--frequency-penalty -0.2, -l {TOKENS.index('e')}+2, -l {TOKENS.index('Q')}-inf",
    "-s 9, --typical 0.8, --top-nsigma 1.5, --xtc-probability 0.5, --xtc-threshold 0.05, "
    "--samplers 'temperature;top_n_sigma;typ_p;xtc'",
    "-s 12, --temp 1, --dynatemp-range 0.9, --dynatemp-exp 20",
    "--temp 0, --dry-multiplier 0.2, --dry-base 3, --dry-allowed-length 1, --dry-penalty-last-n 30",
    "--temp 0, --dry-multiplier 1, --dry-sequence-breaker N",
    "-s 10, --mirostat 2, --mirostat-lr 0.5, --mirostat-ent 4",
    "-s 11, --sampler-seq ka, --adaptive-target 0.03, --adaptive-decay 0.3, -r Q",
]


@matching
@pytest.mark.parametrize("listing", SAMPLING_FLAGS)
def test_sampling_flags_give_llama_servers_reply(start, models, tmp_path, listing):
    flags = listing.split(", ")
    # With KV in floats, rounding cannot tip a draw.
    common = f"-ctk f32 -ctv f32 -fa off -n 100 --ignore-eos {' '.join(flags)}"
    with start(models["full"], "-c", 2048, *shlex.split(common)) as server:
        expected = post(server, "/completion", {"prompt": PROMPT}).json()["content"]
    rig = Rig(models["full"], tmp_path, draft=False, **worker_settings(common))

    def reply(line):
        [model] = parsed(f"-m any/repo {line}").local_models()
        unset = {"n_predict": None, "temperature": None}
        request = rig.run(PROMPT, **model.completed(unset))
        return "".join(piece.text for piece in request.pieces) + request.finished.text

    assert reply(common) == expected
    assert [flag for flag in flags if reply(common.replace(flag, "")) == expected] == []
    rig.close()


TEMPLATE = """\
{{ style }} {{ mood }} {{ reasoning_effort }} {{ 'kept' if preserve_thinking else 'dropped' }}
{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}\
{{ m.content }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
<think>{% if not enable_thinking %}</think>{% endif %}{% endif %}"""
TEMPLATE_FLAGS = (
    "--chat-template", TEMPLATE, "--chat-template-kwargs", '{"style": "terse", "mood": "calm"}',
    "--reasoning", "off", "--reasoning-effort", "low", "--no-reasoning-preserve",
    "--reasoning-format", "none", "--reasoning-budget", 3, "--temp", 0.25, "-n", 24, "-a", "mine",
    "--reasoning-budget-message", " So",
)  # fmt: skip


@matching
def test_template_flags_give_llama_servers_prompts_on_every_route(start, tmp_path):
    tiny_models.write("full", model := tmp_path / "model.gguf", markers=("<think>", "</think>"))
    thinking = {"chat_template_kwargs": {"enable_thinking": True, "mood": "wild"}}
    history = [user("Hello " * 30)]
    with (
        start(model, "-c", 2048, *TEMPLATE_FLAGS) as direct,
        gateway("-m", model, "--jinja", *TEMPLATE_FLAGS) as server,
    ):
        for fields in ({}, {"reasoning_effort": "high"}, thinking):
            body = {"messages": history, "temperature": 0, "reasoning_format": "auto"} | fields
            prompts = [post(one, "/apply-template", body).json() for one in (server, direct)]
            assert prompts[0]["prompt"] == prompts[1]["prompt"]
            answer, expected = (
                post(one, "/v1/chat/completions", body).json() for one in (server, direct)
            )
            assert answer["model"] == expected["model"] == "mine"
            assert answer["usage"]["total_tokens"] == expected["usage"]["total_tokens"]
            said, reference = (one["choices"][0]["message"] for one in (answer, expected))
            assert said["content"] == reference["content"]
            assert said.get("reasoning_content") == reference.get("reasoning_content")
        assert prompts[0]["prompt"].startswith("terse wild low dropped")
        assert said["reasoning_content"][3:] == " So"
        assert "</think>" in chat(server, history, **thinking).text

        counted = post(server, "/v1/messages/count_tokens", {"model": "mine", "messages": history})
        assert counted.json()["input_tokens"] == chat(server, history).prompt
        props = http.get(f"{server.url}/props").json()["default_generation_settings"]["params"]
        assert (props["temperature"], props["n_predict"]) == (0.25, 24)

        # The template drops the empty thought from the history, so the reply is computed ahead.
        opening = [user("Another")]
        following = [*opening, chat(server, opening, max_tokens=300).message, user("More")]
        eventually(lambda: server.metric("warmslot_precomputed_tokens_total") >= 300)
        assert chat(server, following).computed < 100
