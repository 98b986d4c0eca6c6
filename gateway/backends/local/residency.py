"""Which models are loaded, which make room, and how much memory each may take."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from engine.protocol.survey import Memory

# A busy model keeps its place this long while another waits, so swaps take little of the time.
SHORTEST_TURN_SECONDS = 3.0
TURN_IN_LOADS = 3


@dataclass(frozen=True)
class Room:
    memory: Memory
    most_models: int

    def holds(self, models: Collection[Memory]) -> bool:
        """A lone model always gets its chance, since the system can page its weights."""
        used = _total(models)
        has_memory = used.ram <= self.memory.ram and used.gpu <= self.memory.gpu
        return len(models) <= 1 or (has_memory and len(models) <= self.most_models)


@dataclass(frozen=True)
class Resident:
    name: str
    memory: Memory
    is_pinned: bool = False
    is_stopping: bool = False
    is_busy: bool = False
    is_draining: bool = False
    last_used: float = 0.0
    ready_at: float | None = 0.0
    """None while it starts."""
    load_seconds: float = 0.0

    def has_had_its_turn(self, wanted_since: float, now: float) -> bool:
        turn = max(SHORTEST_TURN_SECONDS, TURN_IN_LOADS * self.load_seconds)
        return self.ready_at is not None and now >= max(self.ready_at, wanted_since) + turn


@dataclass(frozen=True)
class Applicant:
    name: str
    least: Memory
    since: float


@dataclass(frozen=True)
class Swap:
    load: str | None = None
    unload: list[str] = field(default_factory=list)
    drain: list[str] = field(default_factory=list)
    """These take no new request, so that they become idle."""


def next_swap(
    applicants: Collection[Applicant], residents: Collection[Resident], room: Room, now: float
) -> Swap:
    """The longest wait goes first. Others pass it only while it lets a busy model have its turn."""
    for applicant in sorted(applicants, key=lambda one: one.since):
        leaving = _making_room(applicant.least, residents, room)
        if not leaving:
            return Swap(load=applicant.name)
        busy = [one for one in leaving if one.is_busy and not one.is_stopping]
        if not busy:
            return Swap(unload=[one.name for one in leaving if not one.is_stopping])
        if all(one.has_had_its_turn(applicant.since, now) for one in busy):
            return Swap(drain=[one.name for one in leaving])
    return Swap()


def share_for(
    least: Memory, residents: Collection[Memory], absent: Iterable[Memory], room: Room
) -> tuple[Memory, int]:
    """What a model may take, and among how many the machine is then divided.

    Beyond its least, it gets an equal part with the absent models that would fit beside it.
    """
    company = [*residents, least]
    for other in sorted(absent, key=lambda memory: memory.ram + memory.gpu, reverse=True):
        if room.holds([*company, other]):
            company.append(other)
    used, parts = _total(company), len(company) - len(residents)
    ram = least.ram + max(0, room.memory.ram - used.ram) // parts
    gpu = least.gpu + max(0, room.memory.gpu - used.gpu) // parts if least.gpu else 0
    return Memory(ram=ram, gpu=gpu), len(company)


def _making_room(least: Memory, residents: Collection[Resident], room: Room) -> list[Resident]:
    """The fewest to go: idle before busy, and the least recently used first."""

    def fits_without(leaving: list[Resident]) -> bool:
        return room.holds([least, *(one.memory for one in residents if one not in leaving)])

    leaving = sorted(
        (one for one in residents if not one.is_pinned),
        key=lambda one: (not one.is_stopping, one.is_busy, not one.is_draining, one.last_used),
    )
    for spared in reversed(leaving):
        if fits_without(others := [one for one in leaving if one is not spared]):
            leaving = others
    return leaving


def _total(models: Collection[Memory]) -> Memory:
    return Memory(ram=sum(one.ram for one in models), gpu=sum(one.gpu for one in models))
