"""What a slot's last user leaves for its next, who may be at another replica."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pydantic import BaseModel, ValidationError

from gateway.routing.keepers.pinned import Tenancy
from gateway.routing.keepers.ring import Ring


class Note(BaseModel):
    blocks: str = ""
    tokens: int = 0
    ring: Ring = Ring()


@contextmanager
def note_of(tenancy: Tenancy) -> Iterator[Note]:
    """Changes to the note are passed on."""
    note = Note()
    with suppress(ValidationError):  # empty, or left by a GuardKeeper
        note = Note.model_validate_json(tenancy.note)
    try:
        yield note
    finally:
        tenancy.note = note.model_dump_json()
