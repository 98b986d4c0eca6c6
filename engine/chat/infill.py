"""Fill-in-the-middle prompts, laid out the way code models were trained on them."""

import numpy as np
from pydantic import BaseModel

from engine.llama.vocabulary import Vocabulary
from engine.protocol.errors import RequestError
from engine.protocol.options import Fields
from engine.protocol.tokens import NO_TOKENS, Tokens, as_tokens, fit_prompt


class ExtraFile(BaseModel):
    text: str
    filename: str = "tmp"


class InfillRequest(Fields):
    input_prefix: str
    input_suffix: str
    input_extra: list[ExtraFile] = []
    prompt: str = ""

    @property
    def texts(self) -> list[str]:
        files = (text for file in self.input_extra for text in (file.filename, file.text))
        return [*files, self.input_prefix, self.prompt, self.input_suffix]


def infill_prompt(vocabulary: Vocabulary, request: InfillRequest, room: int | None) -> Tokens:
    """Other files, then the text around the cursor. To fit `room`, the nearest text is kept."""
    roles = {role: vocabulary.infill_token(role) for role in ("pre", "suf", "mid", "rep", "sep")}
    if None in (roles["pre"], roles["suf"], roles["mid"]):
        raise RequestError("This model has no fill-in-the-middle tokens.", status=501)

    parts: list[int | str | None] = []
    if roles["rep"] is not None:
        parts += [roles["rep"], "myproject\n"]
    for file in request.input_extra:
        heading = "\n\n--- snippet ---\n\n" if roles["sep"] is None else f"{file.filename}\n"
        parts += [roles["sep"], heading, file.text]
    if roles["sep"] is not None:
        parts += [roles["sep"], "filename\n"]
    files = _joined(vocabulary, *parts)
    before = _joined(vocabulary, request.input_prefix, request.prompt)
    after = _joined(vocabulary, request.input_suffix)
    if room is not None:
        after = after[: room // 4]
        before = fit_prompt(before, room - len(after), keep=0)
        if len(files) + len(before) + len(after) > room:
            files = NO_TOKENS
    bos = vocabulary.bos if vocabulary.adds_bos else None
    return _joined(vocabulary, bos, files, roles["pre"], before, roles["suf"], after, roles["mid"])


def _joined(vocabulary: Vocabulary, *parts: Tokens | int | str | None) -> Tokens:
    def tokens_of(part: Tokens | int | str) -> Tokens:
        if isinstance(part, str):
            return vocabulary.tokenize(part, parse_special=False)
        return as_tokens([part]) if isinstance(part, int) else part

    return np.concatenate([NO_TOKENS, *(tokens_of(part) for part in parts if part is not None)])
