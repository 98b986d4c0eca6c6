"""What the driver keeps in the ledger, for other replicas and for after a restart."""

from contextlib import suppress
from typing import Self

from pydantic import BaseModel, ValidationError


class Record(BaseModel):
    @classmethod
    def parse(cls, text: str) -> Self | None:
        """None if there is no record, or one of another shape."""
        with suppress(ValidationError):
            return cls.model_validate_json(text)
        return None
