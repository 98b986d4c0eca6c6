"""Which of a repo's GGUF files a name asks for."""

import re
from pathlib import PurePosixPath

from engine.models.names import HubName, model_stem, models_among, shards
from engine.protocol.errors import StartupError

# The first two are llama-server's defaults. The rest are near them in size and quality.
PREFERRED = ["Q4_K_M", "Q8_0", "Q5_K_M", "Q4_K_S", "Q4_K_XL", "Q6_K", "IQ4_XS", "Q4_0", "MXFP4"]
QUANT = re.compile(r"(?<![A-Z\d])(UD-)?([IT]?Q\d\w*|B?F16|F32|MXFP4\w*)")


def choose(name: HubName, files: list[PurePosixPath]) -> PurePosixPath | None:
    """The first shard of the model to download, or None where the repo has no GGUF model."""
    # Where two files match, the shorter name is the plain variant.
    models = sorted(models_among(files, name.quant or ""), key=lambda model: len(model_stem(model)))
    if not models:
        return None
    for quant in [name.quant] if name.quant else PREFERRED:
        for model in models:
            if _matches(model, quant):
                return model
    if name.quant is None:
        return models[0]
    available = ", ".join(sorted({_label(model) for model in models}))
    raise StartupError(f"{name.repo} has no {name.quant}. It has: {available}")


def _matches(model: PurePosixPath, quant: str) -> bool:
    """Whole words only, so that F16 is not BF16 and Q6_K is not Q6_K_L."""
    if quant.endswith(".GGUF"):
        return any(f"/{shard}".upper().endswith(f"/{quant}") for shard in shards(model))
    return re.search(rf"(?<![A-Z\d]){re.escape(quant)}(?!\w)", _title(model)) is not None


def _label(model: PurePosixPath) -> str:
    quants = [match[0] for match in QUANT.finditer(_title(model))]
    return quants[-1] if quants else model_stem(model)


def _title(model: PurePosixPath) -> str:
    return str(model.with_name(model_stem(model))).upper()
