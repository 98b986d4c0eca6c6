"""Find the way of splitting text under which llama.cpp agrees with the repo's own tokenizer.

llama.cpp cannot run a `tokenizer.json`. It has a fixed set of splitting rules, and the wrong one
raises no error: the model just reads tokens that it was not trained on. So each is tried.
"""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

import gguf
from tokenizers import CompiledTokenizer

from engine.llama.model import Model
from engine.models.convert.architecture import LlamaConfig
from engine.models.convert.refusal import UnconvertibleError
from engine.models.convert.vocabulary import Splitting, Vocabulary

# One name for each distinct rule in common use. The first group looks a whole word up before it
# merges, which changes so few words that a probe alone might not tell the groups apart.
WHOLE_WORDS_FIRST = ["llama-bpe", "tekken"]
MERGES_ONLY = ["smollm", "gpt-2", "dbrx", "qwen2", "gpt-4o", "deepseek-llm", "deepseek-coder"]
MERGES_ONLY += ["deepseek-v3", "falcon", "seed-coder", "bloom", "viking"]

DISAGREEMENT = "llama.cpp would split text differently from its tokenizer"
PROBES = [
    "Hello, world! I'm sure they've said it's John's, but WE'LL SEE: don't, O'Neill, DON'T.",
    "1 22 333 4444 55555 1234567890 3.14159 1,000,000 2024-06-30 x86_64 a1b22  7 ½ ² ٣٤٥",
    "one  two   three    four\tfive\t\tsix \n seven\n\neight\n\n\n  nine\r\n\r\nten \t \n   ",
    'def getHTTPResponse(self, n=10):\n    if n <= 0:\n        return {"k": [1, 2]};\n\n}\n// ok\n',
    "https://example.com/a/b?c=d&e=f#g me@example.org $5 +3 ~/.rc a|b `x` <p>hi</p>\n/usr/bin",
    "Wait... what?!?! (really) --- ***bold*** «quoted» “curly” it’s — ======== iPhone McDonald",
    "Größe, déjà vu, mañana, İstanbul, Cửa Việt, Привет, мир! Γειά σου, مرحبا بالعالم, שלום",
    "你好，世界。今天是2024年 こんにちは、カタカナabc 안녕하세요 नमस्ते दुनिया สวัสดีครับ",
    "🙂 🚀🚀 👩‍👩‍👧 🇯🇵 ✅ → ∑ non\u00a0breaking\u3000wide",
]


def find(vocab: Vocabulary, config: LlamaConfig, scratch: Path) -> Splitting:
    """The first rule that gives the repo's own tokens for every probe. Overwrites `scratch`."""
    end = vocab.tokens[vocab.special.ends[0]]
    probes = [*PROBES, f"user\nHi there{end}\n{end}assistant"]

    def write(splitting: Splitting, out: gguf.GGUFWriter) -> None:
        config.write(out)
        vocab.write(out, splitting)

    for splitting in _candidates(vocab):
        if agrees(vocab.reference, probes, "llama", partial(write, splitting), scratch):
            return splitting
    raise UnconvertibleError(DISAGREEMENT)


def agrees(
    reference: CompiledTokenizer,
    probes: list[str],
    architecture: str,
    write: Callable[[gguf.GGUFWriter], None],
    scratch: Path,
) -> bool:
    """Whether llama.cpp, given the metadata from `write`, makes the same tokens as `reference`."""
    with closing(gguf.GGUFWriter(scratch, architecture)) as out:
        write(out)
        out.write_header_to_file()
        out.write_kv_data_to_file()
        out.write_tensors_to_file()
    with closing(Model(scratch, settings=None)) as model:
        tokens = [model.vocabulary.tokenize(p, parse_special=True).tolist() for p in probes]
    return tokens == [
        list(reference.encode(p, add_special_tokens=False, padding=None, truncation=None).ids)
        for p in probes
    ]


def _candidates(vocab: Vocabulary) -> list[Splitting]:
    if vocab.sentencepiece:
        return [Splitting("default", space_prefix) for space_prefix in (True, False)]
    if vocab.whole_words_first:
        return [Splitting(name) for name in WHOLE_WORDS_FIRST + MERGES_ONLY]
    return [Splitting(name) for name in MERGES_ONLY + WHOLE_WORDS_FIRST]
