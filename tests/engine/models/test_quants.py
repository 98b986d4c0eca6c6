from pathlib import PurePosixPath

import pytest

from engine.models.names import hub_name
from engine.models.quants import choose
from engine.protocol.errors import StartupError

FILES = [
    "README.md",
    "mmproj-F16.gguf",
    "imatrix.gguf",
    "chat-BF16.gguf",
    "chat-1B.f16.gguf",
    "chat-IQ4_XS.gguf",
    "chat-Q4_K_M.gguf",
    "chat-Q6_K_L.gguf",
    "chat-UD-Q4_K_XL.gguf",
    "Q8_0/chat-00002-of-00002.gguf",
    "Q8_0/chat-00001-of-00002.gguf",
]


def chosen(suffix, files=FILES):
    model = choose(hub_name(f"hf.co/acme/chat{suffix}"), [PurePosixPath(file) for file in files])
    return model and str(model)


@pytest.mark.parametrize(
    ("suffix", "expected"),
    [
        ("", "chat-Q4_K_M.gguf"),
        (":iq4_xs", "chat-IQ4_XS.gguf"),
        (":F16", "chat-1B.f16.gguf"),
        (":Q4_K_XL", "chat-UD-Q4_K_XL.gguf"),
        (":Q8_0", "Q8_0/chat-00001-of-00002.gguf"),
        (":chat-BF16.gguf", "chat-BF16.gguf"),
        ("/blob/main/Q8_0/chat-00002-of-00002.gguf", "Q8_0/chat-00001-of-00002.gguf"),
    ],
)
def test_a_quant_picks_its_own_file(suffix, expected):
    assert chosen(suffix) == expected


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["a-F16.gguf", "a-Q2_K.gguf", "a-Q8_0.gguf"], "a-Q8_0.gguf"),
        (["a-F16.gguf", "a-Q2_K.gguf", "a-Q4_0.gguf"], "a-Q4_0.gguf"),
        (["mmproj-Q8_0.gguf", "mtp-a-Q8_0.gguf", "model.gguf"], "model.gguf"),
        (["a-imatrix-Q4_K_M.gguf", "a.imatrix.gguf"], "a-imatrix-Q4_K_M.gguf"),
        (["mmproj-F16.gguf", "model.safetensors"], None),
    ],
)
def test_the_default_is_the_most_sensible_model_on_offer(files, expected):
    assert chosen("", files) == expected


def test_an_unknown_quant_lists_the_available_ones():
    available = "BF16, F16, IQ4_XS, Q4_K_M, Q6_K_L, Q8_0, UD-Q4_K_XL"
    with pytest.raises(StartupError, match=f"no Q6_K. It has: {available}$"):
        chosen(":Q6_K")


COMPANIONS = [
    "MTP/a-Q8_0.gguf",
    "MTP/a-Q8_0-MTP.gguf",
    "extra/mtp/Q8_0/a.gguf",
    "mtp_a-Q8_0.gguf",
    "a-mtp-head-Q8_0.gguf",
    "drafts/a-Q8_0.gguf",
    "draft-a-Q8_0.gguf",
    "a-DFlash-Q8_0.gguf",
    "eagle3/a-Q8_0.gguf",
    "mmproj/a-Q8_0.gguf",
    "projector/a-Q8_0.gguf",
    "lora/a-Q8_0.gguf",
    "imatrix-Q8_0.gguf",
    "imatrix/data.gguf",
]


@pytest.mark.parametrize("companion", COMPANIONS)
def test_a_companion_is_never_the_model(companion):
    assert chosen("", [companion]) is None
    assert chosen("", [companion, "a-long-name-Q8_0.gguf"]) == "a-long-name-Q8_0.gguf"
    with pytest.raises(StartupError, match=r"It has: Q2_K$"):
        chosen(":Q8_0", [companion, "a-Q2_K.gguf"])


def test_a_name_with_mtp_inside_is_a_model_only_alone_or_when_asked_for():
    assert chosen("", ["a-MTP-Q8_0.gguf"]) == "a-MTP-Q8_0.gguf"
    assert chosen("", ["a-MTP-Q8_0.gguf", "a-Q2_K.gguf"]) == "a-Q2_K.gguf"
    assert chosen(":MTP-Q8_0", ["a-MTP-Q8_0.gguf", "a-Q8_0.gguf"]) == "a-MTP-Q8_0.gguf"


@pytest.mark.parametrize("model", ["imatrix/a-IQ2_M.gguf", "Draftsman-Q4_0.gguf", "Eagle-7B.gguf"])
def test_a_model_that_only_sounds_like_a_companion_is_one(model):
    assert chosen("", [model]) == model
