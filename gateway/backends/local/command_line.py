"""A `command` as people paste it, without what the gateway decides itself."""

import os
import re
from dataclasses import dataclass

from engine.protocol.errors import StartupError

OURS = ("--host", "--port", "--slot-save-path")
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
NEEDS_A_SHELL = re.compile(r"^([;&|]+|\d?[<>].*)$|^\$[A-Za-z_]\w*(/|$)|\$\{(?!PORT\})[\w.-]+\}")


@dataclass(frozen=True)
class CommandLine:
    variables: dict[str, str]
    words: list[str]

    @classmethod
    def read(cls, typed: list[str], name: str) -> "CommandLine":
        rest, variables, words = list(typed), {}, list[str]()
        while rest and (assignment := ASSIGNMENT.fullmatch(rest[0])):
            variables[assignment[1]] = assignment[2]
            del rest[0]
        while rest:
            word = rest.pop(0).replace("${MODEL_ID}", name)
            if word in OURS:
                del rest[:1]
            elif word.partition("=")[0] not in OURS:
                words.append(os.path.expanduser(word))  # noqa: PTH111
        if not words:
            raise StartupError("Its command names no program.")
        for word in words:
            # A template or a grammar is full of such signs, and was quoted.
            if NEEDS_A_SHELL.search(word) and not re.search(r"\s|^<.*>$", word):
                raise StartupError(f"Its command has {word}, but no shell runs it. Write it out.")
        return cls(variables, words)

    def value(self, *flags: str, variable: str = "") -> str | None:
        pairs = zip(self.words, self.words[1:], strict=False)
        given = [value for flag, value in pairs if flag in flags]
        return given[-1] if given else (os.environ | self.variables).get(variable)

    @property
    def model_files(self) -> list[str]:
        flags = (("-m", "--model"), ("-mm", "--mmproj"), ("-md", "--model-draft"))
        return [file for spellings in flags if (file := self.value(*spellings))]

    @property
    def has_one_pool(self) -> bool:
        """Whether its slots share their cells, as they do unless their number is given."""
        slots = self.value("-np", "--parallel", variable="LLAMA_ARG_N_PARALLEL")
        return slots in (None, "-1") or bool({"-kvu", "--kv-unified"} & {*self.words})
