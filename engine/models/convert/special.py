"""How a model's prompts begin, how its replies end, and how its chats are laid out."""

from dataclasses import dataclass

import gguf
from pydantic import BaseModel
from tokenizers import CompiledTokenizer

from engine.models.convert.architecture import LlamaConfig
from engine.models.convert.refusal import UnconvertibleError, read_json
from engine.models.hub import Repo

MOST_END_TOKENS = 3


class TokenObject(BaseModel):
    content: str


class NamedTemplate(BaseModel):
    name: str
    template: str


class TokenizerConfig(BaseModel):
    bos_token: str | TokenObject | None = None
    eos_token: str | TokenObject | None = None
    unk_token: str | TokenObject | None = None
    pad_token: str | TokenObject | None = None
    add_bos_token: bool | None = None
    chat_template: str | list[NamedTemplate] | None = None


class GenerationConfig(BaseModel):
    eos_token_id: int | list[int] | None = None


@dataclass(frozen=True)
class Special:
    bos: int
    add_bos: bool
    ends: list[int]
    unknown: int | None
    padding: int | None
    templates: dict[str, str]

    def write(self, out: gguf.GGUFWriter) -> None:
        out.add_bos_token_id(self.bos)
        out.add_add_bos_token(self.add_bos)
        # GGUF has no list of end tokens, but llama.cpp stops at any of these three.
        fields = [out.add_eos_token_id, out.add_eot_token_id, out.add_eom_token_id]
        for add, token in zip(fields, self.ends, strict=False):
            add(token)
        if self.unknown is not None:
            out.add_unk_token_id(self.unknown)
        if self.padding is not None:
            out.add_pad_token_id(self.padding)
        out.add_chat_template([{"name": n, "template": t} for n, t in self.templates.items()])


def read_special(repo: Repo, config: LlamaConfig, tokenizer: CompiledTokenizer) -> Special:
    settings = read_json(repo, "tokenizer_config.json", TokenizerConfig, required=False)
    generation = read_json(repo, "generation_config.json", GenerationConfig, required=False)

    def id_of(token: str | TokenObject | None) -> int | None:
        text = token.content if isinstance(token, TokenObject) else token
        return tokenizer.token_to_id(text) if text else None

    def known(*sources: int | list[int] | None) -> list[int]:
        ids = [i for source in sources for i in (source if isinstance(source, list) else [source])]
        return [i for i in dict.fromkeys(ids) if i is not None and 0 <= i < config.vocab_size]

    ends = known(id_of(settings.eos_token), generation.eos_token_id or config.eos_token_id)
    if not 1 <= len(ends) <= MOST_END_TOKENS:
        raise UnconvertibleError(
            f"it names {len(ends)} end-of-text tokens, and GGUF holds 1 to {MOST_END_TOKENS}"
        )
    prefix = _prefix(tokenizer)
    return Special(
        # Left unset, it would be llama.cpp's default, which is an ordinary token.
        bos=known(prefix, id_of(settings.bos_token), config.bos_token_id, ends)[0],
        add_bos=bool(prefix or settings.add_bos_token),
        ends=ends,
        unknown=id_of(settings.unk_token),
        padding=id_of(settings.pad_token),
        templates=_templates(repo, settings),
    )


def _prefix(tokenizer: CompiledTokenizer) -> list[int]:
    """What the tokenizer puts before every text."""
    framed, bare = (
        list(tokenizer.encode("a", add_special_tokens=add, padding=None, truncation=None).ids)
        for add in (True, False)
    )
    prefix = framed[: framed.index(bare[0])] if bare else []
    if len(prefix) > 1:
        raise UnconvertibleError("its tokenizer starts every text with more than one token")
    return prefix


def _templates(repo: Repo, settings: TokenizerConfig) -> dict[str, str]:
    """Templates by name. As in Transformers, files win over `tokenizer_config.json`."""
    files = {f.stem: str(f) for f in repo.files if f.match("additional_chat_templates/*.jinja")}
    if repo.has("chat_template.jinja"):
        files["default"] = "chat_template.jinja"
    if files:
        return {name: repo.download(file).read_text("utf-8") for name, file in files.items()}
    if isinstance(settings.chat_template, str):
        return {"default": settings.chat_template}
    return {entry.name: entry.template for entry in settings.chat_template or []}
