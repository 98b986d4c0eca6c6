"""A `command` as people paste it, without what the gateway decides itself."""

import os
import re
from dataclasses import dataclass
from itertools import pairwise

from engine.protocol.errors import StartupError

SLEEP = "--sleep-idle-seconds"
OURS = (
    "--host", "--port", "--api-prefix", "--api-key", "--api-key-file", "--ssl-key-file",
    "--ssl-cert-file", "--slot-save-path", SLEEP,
)  # fmt: skip
MODEL_FILES = ("-m", "--model", "-mm", "--mmproj", "-md", "--model-draft")
OTHER_FILES = ("--lora", "--chat-template-file", "--grammar-file", "--control-vector")
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
NEEDS_A_SHELL = re.compile(r"^([;&|]+|\d?[<>].*)$|^\$[A-Za-z_]\w*(/|$)|\$\{(?!PORT\})[\w.-]+\}")


@dataclass(frozen=True)
class CommandLine:
    variables: dict[str, str]
    words: list[str]
    sleep_seconds: int | None

    @classmethod
    def read(cls, typed: list[str], name: str) -> "CommandLine":
        rest = [word.replace("${MODEL_ID}", name) for word in typed]
        variables, words, dropped = {}, list[str](), {}
        while rest and (assignment := ASSIGNMENT.fullmatch(rest[0])):
            variables[assignment[1]] = ":".join(map(_as_a_shell_would, assignment[2].split(":")))
            del rest[0]
        while rest:
            flag, is_joined, value = (word := rest.pop(0)).partition("=")
            if flag in OURS:
                dropped[flag] = value if is_joined or not rest else rest.pop(0)
            elif word != "--no-slots":
                words.append(_as_a_shell_would(word))
        if not words:
            raise StartupError("Its command names no program.")
        sleep = dropped.get(SLEEP, "")
        return cls(variables, words, int(sleep) if sleep.isdecimal() else None)

    def values(self, *flags: str) -> list[str]:
        return [value for flag, value in pairwise(self.words) if flag in flags]

    @property
    def model_files(self) -> list[str]:
        return self.values(*MODEL_FILES)

    @property
    def files(self) -> list[str]:
        listed = (file for files in self.values(*OTHER_FILES) for file in files.split(","))
        return [*self.model_files, *listed]

    @property
    def has_one_pool(self) -> bool:
        """Whether its slots share their cells, as they do unless their number is given."""
        inherited = (os.environ | self.variables).get("LLAMA_ARG_N_PARALLEL", "-1")
        *_, slots = inherited, *self.values("-np", "--parallel")
        return slots == "-1" or bool({"-kvu", "--kv-unified"} & {*self.words})


def _as_a_shell_would(word: str) -> str:
    # A template or a grammar is full of a shell's signs, and was quoted.
    if NEEDS_A_SHELL.search(word) and not re.search(r"\s|^<.*>$", word):
        raise StartupError(f"Its command has {word}, but no shell runs it. Write it out.")
    return os.path.expanduser(word)  # noqa: PTH111
