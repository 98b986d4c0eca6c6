"""A repo's tokens, special tokens and chat template, as GGUF metadata."""

from dataclasses import dataclass
from typing import Literal

import gguf
from pydantic import BaseModel
from tokenizers import CompiledTokenizer, Tokenizer

from engine.models.convert.architecture import LlamaConfig
from engine.models.convert.refusal import UnconvertibleError, read_json
from engine.models.convert.special import Special, read_special
from engine.models.hub import Repo

BYTE_TOKENS = frozenset(f"<0x{byte:02X}>" for byte in range(256))


class Bpe(BaseModel):
    type: Literal["BPE"] = "BPE"
    merges: list[tuple[str, str] | str]
    byte_fallback: bool = False
    ignore_merges: bool = False


class AddedToken(BaseModel):
    content: str
    special: bool = False


class TokenizerFile(BaseModel):
    model: Bpe
    added_tokens: list[AddedToken] = []


@dataclass(frozen=True)
class Splitting:
    """How llama.cpp prepares text before it merges: the part that GGUF stores only by name."""

    pre_tokenizer: str
    space_prefix: bool = False


@dataclass(frozen=True)
class Vocabulary:
    reference: CompiledTokenizer
    tokens: list[str]
    types: list[gguf.TokenType]
    merges: list[str]
    """Each is two tokens with a space between them."""
    sentencepiece: bool
    whole_words_first: bool
    special: Special

    def write(self, out: gguf.GGUFWriter, splitting: Splitting) -> None:
        out.add_tokenizer_model("llama" if self.sentencepiece else "gpt2")
        out.add_tokenizer_pre(splitting.pre_tokenizer)
        out.add_add_space_prefix(splitting.space_prefix)
        # Some pre-tokenizers would otherwise drop the space before punctuation when decoding.
        out.add_bool("tokenizer.ggml.clean_spaces", False)
        out.add_token_list(self.tokens)
        out.add_token_types(self.types)
        if self.sentencepiece:
            out.add_token_scores(self._scores())
        else:
            out.add_token_merges(self.merges)
        self.special.write(out)

    def _scores(self) -> list[float]:
        """SentencePiece makes the best-scoring token first, so an earlier merge scores higher."""
        ranks: dict[str, int] = {}
        for rank, merge in enumerate(self.merges):
            ranks.setdefault(merge.replace(" ", ""), rank)
        return [-float(ranks.get(token, len(self.merges))) for token in self.tokens]


def read(repo: Repo, config: LlamaConfig) -> Vocabulary:
    file = read_json(repo, "tokenizer.json", TokenizerFile)
    reference = reference_tokenizer(repo, config.vocab_size)
    kinds = added_kinds(file.added_tokens)
    if file.model.byte_fallback:
        if not reference.get_vocab().keys() >= BYTE_TOKENS:
            raise UnconvertibleError("its tokenizer cannot spell every byte")
        kinds |= dict.fromkeys(BYTE_TOKENS, gguf.TokenType.BYTE)
    tokens, types = rows(reference, config.vocab_size, kinds)
    return Vocabulary(
        reference=reference,
        tokens=tokens,
        types=types,
        merges=[m if isinstance(m, str) else " ".join(m) for m in file.model.merges],
        sentencepiece=file.model.byte_fallback,
        whole_words_first=file.model.ignore_merges,
        special=read_special(repo, config, reference),
    )


def reference_tokenizer(repo: Repo, size: int) -> CompiledTokenizer:
    try:
        reference = Tokenizer.from_file(str(repo.download("tokenizer.json"))).compile()
    except ValueError as error:
        raise UnconvertibleError(f"its tokenizer.json is not valid ({error})") from error
    if max(reference.get_vocab().values(), default=0) >= size:
        raise UnconvertibleError("its tokenizer has more tokens than the model has embeddings")
    return reference


def added_kinds(added: list[AddedToken]) -> dict[str, gguf.TokenType]:
    return {
        token.content: gguf.TokenType.CONTROL if token.special else gguf.TokenType.USER_DEFINED
        for token in added
    }


def rows(
    reference: CompiledTokenizer, size: int, unusual: dict[str, gguf.TokenType]
) -> tuple[list[str], list[gguf.TokenType]]:
    """A token and its type for each row of the embeddings, which may be padded."""
    ids = reference.get_vocab()
    kinds = dict.fromkeys(ids, gguf.TokenType.NORMAL) | unusual
    texts = {token_id: text for text, token_id in ids.items()}
    tokens = [texts.get(row, f"[unused row {row}]") for row in range(size)]
    return tokens, [kinds.get(token, gguf.TokenType.UNUSED) for token in tokens]
