import pytest

from engine.protocol.options import GenerationOptions
from engine.protocol.settings import ModelSettings

DEFAULTS = ModelSettings(
    temperature=0.3,
    n_predict=50,
    reasoning="on",
    reasoning_effort="low",
    reasoning_budget=9,
    chat_template_kwargs={"style": "terse", "enable_thinking": False},
)


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ({}, (0.3, 50, 9)),
        ({"temperature": None, "n_predict": -1, "reasoning_budget_tokens": -1}, (0.3, 50, 9)),
        ({"temperature": 0, "n_predict": 0, "thinking_budget_tokens": 0}, (0, 0, 0)),
        ({"max_tokens": 70, "reasoning_budget_tokens": 20}, (0.3, 70, 20)),
    ],
)
def test_a_requests_own_fields_win_under_any_of_their_names(asked, expected):
    options = GenerationOptions.read(DEFAULTS.completed(asked))
    assert (options.temperature, options.max_tokens, options.thinking_budget_tokens) == expected


def test_template_variables_are_merged_one_by_one():
    def variables(**asked):
        return DEFAULTS.completed(asked)["chat_template_kwargs"]

    usual = {"style": "terse", "enable_thinking": True, "reasoning_effort": "low"}
    assert variables() == usual
    assert variables(chat_template_kwargs={"style": "long"}) == usual | {"style": "long"}
    assert variables(reasoning_effort="none") == {"style": "terse"}
    assert variables(chat_template_kwargs="wrong") == "wrong"  # for the request's reader to refuse


def test_without_defaults_a_request_stays_as_it_is():
    assert ModelSettings().completed({"prompt": "a"}) == {"prompt": "a"}
