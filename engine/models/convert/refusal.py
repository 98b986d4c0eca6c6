"""Saying no to a repo: a model that loads and is quietly wrong is worse than an error."""

from typing import TypeVar

from pydantic import BaseModel, ValidationError

from engine.models.hub import Repo

Document = TypeVar("Document", bound=BaseModel)


class UnconvertibleError(Exception):
    """Why a repo cannot be converted faithfully, as a clause to put in a sentence."""


def read_json(repo: Repo, file: str, shape: type[Document], *, required: bool = True) -> Document:
    """One of the repo's JSON files. A setting that `shape` does not allow refuses the repo."""
    if required and not repo.has(file):
        raise UnconvertibleError(f"it has no {file}")
    try:
        return shape.model_validate_json(
            repo.download(file).read_bytes() if repo.has(file) else "{}"
        )
    except ValidationError as error:
        raise UnconvertibleError(f"its {file} {_complaint(error)}") from error


def _complaint(error: ValidationError) -> str:
    problem = error.errors()[0]
    field = ".".join(map(str, problem["loc"]))
    if not field:
        return f"is not valid ({problem['msg']})"
    if problem["type"] == "missing":
        return f"lacks {field}"
    return f"has {field} = {problem['input']!r:.80}, which is not supported"
