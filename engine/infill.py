"""Fill-in-the-middle prompts, laid out the way code models were trained on them."""

import numpy as np
from pydantic import BaseModel

from engine.errors import RequestError
from engine.llama.vocabulary import Vocabulary
from engine.options import Fields
from engine.tokens import Tokens, as_tokens


class ExtraFile(BaseModel):
    text: str
    filename: str = "tmp"


class InfillRequest(Fields):
    input_prefix: str
    input_suffix: str
    input_extra: list[ExtraFile] = []
    prompt: str = ""


def infill_prompt(vocabulary: Vocabulary, request: InfillRequest) -> Tokens:
    """Other files first, then the text before and after the cursor."""
    roles = {role: vocabulary.infill_token(role) for role in ("pre", "suf", "mid", "rep", "sep")}
    if None in (roles["pre"], roles["suf"], roles["mid"]):
        raise RequestError("This model has no fill-in-the-middle tokens.", status=501)

    parts: list[int | str | None] = [vocabulary.bos if vocabulary.adds_bos else None]
    if roles["rep"] is not None:
        parts += [roles["rep"], "myproject\n"]
    for file in request.input_extra:
        heading = "\n\n--- snippet ---\n\n" if roles["sep"] is None else f"{file.filename}\n"
        parts += [roles["sep"], heading, file.text]
    if roles["sep"] is not None:
        parts += [roles["sep"], "filename\n"]
    parts += [roles["pre"], request.input_prefix, request.prompt]
    parts += [roles["suf"], request.input_suffix, roles["mid"]]
    return np.concatenate(
        [
            vocabulary.tokenize(part, parse_special=False)
            if isinstance(part, str)
            else as_tokens([part])
            for part in parts
            if part is not None
        ]
    )
