import pytest

from engine.protocol.errors import RequestError
from engine.protocol.options import SAMPLER_ORDER, SamplingOptions


@pytest.mark.parametrize(
    ("spelled", "meant"),
    [
        ("edskypmxt", SAMPLER_ORDER),
        ("kfai", ("top_k", "adaptive_p", "infill")),
        ("", ()),
        ("dry", ("dry",)),
        ("top_k;temp", ("top_k", "temperature")),
        (["TOP-K", "topp", "Nucleus", "minp"], ("top_k", "top_p", "top_p", "min_p")),
        (["typ", "typ-p", "typp", "typical", "typical-p", "typical_p"], ("typ_p",) * 6),
        (["topnsigma", "adaptive-p", "tfs_z"], ("top_n_sigma", "adaptive_p")),
    ],
)
def test_samplers_take_llama_servers_spellings(spelled, meant):
    assert SamplingOptions.read({"samplers": spelled}).samplers == meant


@pytest.mark.parametrize("spelled", ["kq", ["k"], [5], "top_k;dice", "k" * 33, "dry;" * 33, 5])
def test_other_samplers_are_refused(spelled):
    with pytest.raises(RequestError, match="samplers"):
        SamplingOptions.read({"samplers": spelled})
