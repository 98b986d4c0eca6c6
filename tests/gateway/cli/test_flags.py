"""Command lines as llama-server's users paste them."""

import re
from pathlib import Path

import pytest

from engine.protocol.errors import StartupError
from tests.support.flags import parsed, worker_settings

PASTED = r"""
    -hf unsloth/Qwen3-Coder-30B-A3B-Instruct-GGUF:UD-Q4_K_XL -a coder,gpt-4o --jinja -ngl 999 -fa
    -c 131072 -ctk q8_0 -ctv q8_0 -b 4096 -ub 2048 -ot '.ffn_(up|down)_exps.=CPU' --no-mmap --mlock
    --threads -1 -np -1 --temp 0.7 --min-p 0.0 --top-p 0.80 --top-k 20 --repeat-penalty 1.05
    --prio 3 --metrics --slots --no-webui --cache-reuse 256 --host 127.0.0.1 --port 8001
"""


@pytest.mark.parametrize("command", ["serve", "worker", "doctor"])
def test_a_pasted_command_line_works_and_one_line_names_what_was_needless(command):
    settings = parsed(PASTED, command)

    [model] = settings.local_models()
    assert (model.served_name, model.alias) == ("coder", ["gpt-4o"])
    assert (model.ctx, model.cache_type_k, model.flash_attn) == (131072, "q8_0", "on")
    assert (model.threads, model.slots, model.top_k, settings.port) == (None, None, 20, 8001)
    assert settings.notice == (
        "Not needed here, and ignored: --jinja, --prio, --metrics, --slots, --no-webui, "
        "--cache-reuse"
    )


def test_without_needless_flags_there_is_no_notice():
    assert parsed("-m a/b -fa on").notice == ""


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        *((fa, {"flash_attn": "on"}) for fa in ("-fa", "-fa 1", "--flash_attn", "-fa=enabled")),
        *((fa, {}) for fa in ("-fa auto", "-fa -1", "-np auto", "-t 0", "-n -1", "-ngl all")),
        ("-fa -c 512", {"flash_attn": "on", "ctx": 512}),
        ("-fa off -fa false", {"flash_attn": "off"}),
        ("--cache-type-v=Q4_0 -c=8k", {"cache_type_v": "q4_0", "ctx": 8192}),
        ("--slots 8", {"slots": 8}),
        ("--slots --draft 16 --fit --spec-type ngram-mod", {}),
        ("--no-draft", {"draft": False}),
        ("-n 64 --seed -1 --keep -1", {"n_predict": 64, "seed": -1, "n_keep": -1}),
        ("--presence-penalty -.5", {"presence_penalty": -0.5}),
        ("--presence-penalty -1e-1", {"presence_penalty": -0.1}),
        ("--rope-scale 4", {"rope_freq_scale": 0.25}),
        ("-ts 3/1 -sm row -mg 1", {"tensor_split": (3, 1), "split_mode": "row", "main_gpu": 1}),
        (
            "-dev CUDA0,CUDA1 -ts 0.6,0.4",
            {"device": ("CUDA0", "CUDA1"), "tensor_split": (0.6, 0.4)},
        ),
        (
            "-ot a=CPU,b=CUDA0 -ot 'c{1,2}=CPU'",
            {"override_tensor": ["a=CPU", "b=CUDA0", "c{1,2}=CPU"]},
        ),
        ("-nkvo -nr -dio", {"kv_offload": False, "repack": False, "load_mode": "dio"}),
        ("--no-mmap --mmap --mlock=false", {}),
        ("--sampler-seq kt", {"samplers": ("top_k", "temperature")}),
        ("-l 7+1.5 -l 8-inf -l 9-0", {"logit_bias": [(7, 1.5), (8, False), (9, 0.0)]}),
        (
            r"--dry-sequence-breaker '\n' -r ' \tA'",
            {"dry_sequence_breakers": ["\n"], "stop": [" \tA"]},
        ),
        ("--dry-sequence-breaker a --dry-sequence-breaker none", {"dry_sequence_breakers": []}),
        ("-rea off --reasoning-effort default", {"reasoning": "off"}),
        ("--no-reasoning-preserve", {"reasoning_preserve": False}),
        (
            """--chat-template-kwargs '{"a": 1, "b": 1}' --chat-template-kwargs '{"b": " 2"}'""",
            {"chat_template_kwargs": {"a": 1, "b": " 2"}},
        ),
        (
            "--embedding --rerank --pooling CLS",
            {"embeddings": True, "reranking": True, "pooling": "cls"},
        ),
    ],
)
def test_a_flag_means_what_it_means_to_llama_server(line, meant):
    assert worker_settings(line) == meant


def test_adapters_keep_their_order_in_every_form():
    line = """--lora '/a,"/b,c"' --lora-scaled /d:0.5,/e:-1 --lora f --lora-scaled /g 2"""
    assert [(str(one.path), one.scale) for one in parsed(line).lora] == [
        ("/a", 1), ("/b,c", 1), ("/d", 0.5), ("/e", -1), (str(Path.cwd() / "f"), 1), ("/g", 2)
    ]  # fmt: skip


def test_a_flag_may_list_keys_but_a_comma_in_a_variable_splits_none(tmp_path, monkeypatch):
    def keys(line):
        return {key.get_secret_value() for key in parsed(line).api_keys()}

    (file := tmp_path / "keys").write_text("# the team's\r\nd\r\n\r\n e \r\n")
    assert keys(f"--api-key a,b --api-key c --api-key-file {file}") == {"a,b", *"abcde"}
    monkeypatch.setenv("WARMSLOT_API_KEY", "x,secret")
    assert keys("") == {"x,secret"}
    file.write_text("# nobody yet\n")
    with pytest.raises(StartupError, match="holds no key"):
        keys(f"--api-key-file {file}")


def test_the_routers_flags_have_their_meanings():
    settings = parsed("--sleep-idle-seconds 300 --models-max 1 -cram -1")
    assert (settings.idle_unload, settings.models_max, settings.cache_ram) == (300, 1, None)
    assert parsed("--sleep-idle-seconds -1").idle_unload is None


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("-ctx8192", "unknown flag -ctx8192"),
        ("--tmep 1", "did you mean --temp?"),
        ("-c", "-c needs a value"),
        ("-m -c 512", "-m needs a value"),
        ("-ctk q8", "cache_type_k: Input should be 'f32'"),
        ("-fa maybe", "not on, off or auto"),
        ("--temp nan", "temperature"),
        ("--top-p 95", "top_p"),
        ("--rope-scale 0", "--rope-scale: must be above 0"),
        ("-ot exps", "such as exps=CPU"),
        ("--lora-scaled a.gguf", "FILE:SCALE"),
        ("--chat-template-kwargs {a:1}", "not valid JSON"),
        ("""--chat-template-kwargs '{"enable_thinking": "false"}'""", "without quotes"),
        ("--chat-template llama3", "only chatml"),
        ("-m a/b -ctv q8_0 -fa off", "needs flash attention"),
        ("-m a/b -m c/d -a e", "--alias is for one model"),
        ("--mmproj p.gguf", "llama-server's flag --mmproj. A [[model]] with a `command`"),
        ("--spec-type draft-mtp", "llama-server's flag --spec-type"),
        ("-C ff", "taskset"),
        ("--hf-token secret", "HF_TOKEN"),
    ],
)
def test_a_mistake_is_named_with_its_cure(line, cause):
    with pytest.raises(StartupError, match=re.escape(cause)) as raised:
        parsed(line)
    assert "secret" not in str(raised.value)


def test_a_worker_says_which_flags_are_the_gateways():
    with pytest.raises(StartupError, match="--upstream is for `warmslot serve`"):
        parsed("--upstream gpu:8080", "worker")
