import tracemalloc
from datetime import datetime

import pytest

from engine.models.templates import limits
from engine.protocol.errors import RequestError, StartupError
from tests.engine.chat.support import BOS, EOS, QUESTION, chat_from, prepare


def rendered(source, **body):
    return prepare(chat_from(source), **body).prompt


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ {'b': '<é>', 'a': [1]} | tojson }}", '{"b": "<é>", "a": [1]}'),
        ("{{ ['é'] | tojson(indent=1, ensure_ascii=true) }}", '[\n "\\u00e9"\n]'),
        ("{{ [1, 2] | map('string') | tojson }} {{ '[3]' | from_json }}", '["1", "2"] [3]'),
        ("  {% for n in [1, 2] %}\n{{ n }}\n  {% break %}\n{% endfor %}\n", "1\n"),
        ("{% generation %}{{ messages[0].role }}{% endgeneration %}", "user"),
        ("{{ 'a' + 'b' + 1 }} {{ 1 + 2 }} {{ [1] + [2] }}", "ab1 3 [1, 2]"),
        ("{{ strftime_now('%Y') }}", str(datetime.now().year)),
        ("{{ [1, 2] | map('string') | join('-') }}{{ 'a\nb' | indent(2) }}", "1-2a\n  b"),
        ("{{ '%s' % 1 }} {{ '{:2}'.format(3) }} {{ 2 ** 3 * 'a' }}", "1  3 aaaaaaaa"),
        ("{{ messages[0].absent is defined }} {{ namespace().absent is defined }}", "False False"),
    ],
)
def test_templates_get_the_language_that_they_were_written_for(source, expected):
    assert rendered(source) == expected


HUGE = "it built more than"


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ 1 / 0 }}", "division by zero"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "ran for",
        ),
        ("{% macro f(n) %}{{ n and f(n - 1) ~ f(n - 1) }}{% endmacro %}{{ f(40) }}", "ran for"),
        ("{{ 'a' * 10**9 }}", HUGE),
        ("{{ 9 ** (9 ** 9) }}", "out of range"),
        (
            "{% set n = namespace(s='a' * 9999) %}"
            "{% for _ in range(17) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
            HUGE,
        ),
        ("{% macro f(s, n) %}{{ n and f(s + s, n - 1) }}{% endmacro %}{{ f('a', 30) }}", HUGE),
        ("{% set s = 'a' * 10**4 %}{% for _ in range(99999) %}{{ s }}{% endfor %}", HUGE),
        ("{{ 'a'.ljust(10**9) | length }}", HUGE),
        ("{{ 'a' | center(10**9) | length }}", HUGE),
        ("{{ ('%1000000000d' % 1) | length }}", HUGE),
        ("{{ '{:>1000000000}'.format(1) | length }}", HUGE),
        ("{{ [1] | tojson(indent=10**9) | length }}", HUGE),
        ("{% set s = 'a' * 30000 %}{{ s.replace('a', s) | length }}", HUGE),
        ("{% set s = 'a' * 30000 %}{{ s | join(s) | length }}", HUGE),
        ("{{ messages.clear() }}", "unsafe"),
        ("{{ messages[0].update(role='x') }}", "unsafe"),
        ("{{ messages[0].__class__.__name__ }}", "unsafe"),
        ("{{ namespace().__class__.__name__ }}", "unsafe"),
    ],
)
def test_a_template_that_goes_wrong_fails_only_that_request(source, reason, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RENDER_SECONDS", 0.1 if reason == "ran for" else 10)
    chat = chat_from(f"{{% if wrong %}}{source}{{% endif %}}fine")
    tracemalloc.start()
    try:
        with pytest.raises(RequestError, match=reason):
            prepare(chat, chat_template_kwargs={"wrong": True})
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 8 * limits.MAX_RENDER_CHARS  # so it was refused before it was built
    assert prepare(chat).prompt == "fine"


def test_a_prompt_may_be_as_long_as_the_limit():
    chat = chat_from("{{ 'a' * (size or 0) }}{{ more }}")
    size = {"size": limits.MAX_RENDER_CHARS}
    assert len(prepare(chat, chat_template_kwargs=size).prompt) == limits.MAX_RENDER_CHARS
    with pytest.raises(RequestError, match=HUGE):
        prepare(chat, chat_template_kwargs=size | {"more": "a"})


@pytest.mark.parametrize(
    "source", ["{% if %}", "{{ 1 | absent }}", "{% break %}", "{{" + "(" * 999]
)
def test_a_template_that_does_not_compile_stops_the_start(source):
    with pytest.raises(StartupError, match="does not compile"):
        chat_from(source)


def test_client_text_is_never_run():
    message = QUESTION | {"content": "{{ 6 * 7 }}"}
    assert rendered("{{ messages[0].content }}", messages=[message]) == "{{ 6 * 7 }}"


def test_kwargs_cannot_replace_what_the_engine_provides():
    names = ["messages", "tools", "bos_token", "eos_token", "add_generation_prompt", "range", "own"]
    source = (
        "{{ messages[0].role }} {{ tools is defined }} {{ bos_token }}{{ eos_token }} "
        "{{ add_generation_prompt }} {{ range(1) | list }} {{ own }}"
    )
    prompt = rendered(source, chat_template_kwargs=dict.fromkeys(names, "x"))
    assert prompt == f"user False {BOS}{EOS} True [0] x"
