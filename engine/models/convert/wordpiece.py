"""BERT's kind of tokenizer, as GGUF metadata."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import gguf
from pydantic import BaseModel

from engine.models.convert import splitting, vocabulary
from engine.models.convert.bert import BertConfig
from engine.models.convert.refusal import UnconvertibleError, read_json
from engine.models.hub import Repo

WORD_START = "▁"  # llama.cpp marks the first piece of a word, where BERT marks the others
# Whatever the model, llama.cpp normalizes Korean, Devanagari and a dotted I in its own way.
UNPROBED = re.compile("[\uac00-\ud7a3\u0900-\u097f\u0130]")


class WordPiece(BaseModel):
    type: Literal["WordPiece"] = "WordPiece"
    unk_token: str
    continuing_subword_prefix: str = "##"


class Normalizer(BaseModel):
    type: Literal["BertNormalizer"]
    lowercase: bool = True
    strip_accents: bool | None = None


class TokenizerFile(BaseModel):
    model: WordPiece
    normalizer: Normalizer
    added_tokens: list[vocabulary.AddedToken] = []


class SentenceConfig(BaseModel):
    do_lower_case: bool = False


@dataclass(frozen=True)
class Vocabulary:
    tokens: list[str]
    types: list[gguf.TokenType]
    normalizer: Normalizer
    opening: int
    separator: int
    unknown: int

    def write(self, out: gguf.GGUFWriter) -> None:
        out.add_tokenizer_model("bert")
        out.add_token_list(self.tokens)
        out.add_token_types(self.types)
        out.add_bool("tokenizer.ggml.normalizer.lowercase", self.normalizer.lowercase)
        if (strips_accents := self.normalizer.strip_accents) is not None:
            out.add_bool("tokenizer.ggml.normalizer.strip_accents", strips_accents)
        out.add_unk_token_id(self.unknown)
        out.add_bos_token_id(self.opening)
        out.add_eos_token_id(self.separator)
        out.add_sep_token_id(self.separator)
        # A pair is then [CLS] query [SEP] document [SEP].
        out.add_add_bos_token(True)
        out.add_add_eos_token(True)
        out.add_add_sep_token(False)


def read(repo: Repo, config: BertConfig, scratch: Path) -> Vocabulary:
    """Checked against the repo's own tokenizer. Overwrites `scratch`."""
    file = read_json(repo, "tokenizer.json", TokenizerFile)
    sentences = read_json(repo, "sentence_bert_config.json", SentenceConfig, required=False)
    if sentences.do_lower_case and not file.normalizer.lowercase:
        raise UnconvertibleError("its sentence_bert_config.json and its tokenizer differ on case")
    reference = vocabulary.reference_tokenizer(repo, config.vocab_size)
    frame = reference.encode("", add_special_tokens=True, padding=None, truncation=None).ids
    unknown = reference.token_to_id(file.model.unk_token)
    if len(frame) != 2 or unknown is None:
        raise UnconvertibleError("its tokenizer lacks one of BERT's special tokens")

    prefix = file.model.continuing_subword_prefix
    texts, types = vocabulary.rows(
        reference, config.vocab_size, vocabulary.added_kinds(file.added_tokens)
    )

    def spelled(text: str) -> str:
        is_inner = text.startswith(prefix) and text != prefix
        return text.removeprefix(prefix) if is_inner else WORD_START + text

    normal = gguf.TokenType.NORMAL
    tokens = [spelled(t) if kind == normal else t for t, kind in zip(texts, types, strict=True)]
    vocab = Vocabulary(tokens, types, file.normalizer, frame[0], frame[1], unknown)

    def write(out: gguf.GGUFWriter) -> None:
        config.write(out)
        vocab.write(out)

    probes = [UNPROBED.sub("", probe) for probe in splitting.PROBES]
    if not splitting.agrees(reference, probes, "bert", write, scratch):
        raise UnconvertibleError(splitting.DISAGREEMENT)
    return vocab
