"""What a model's chat template accepts, as trial renderings show it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from engine.protocol.errors import Json, RequestError

LATE_SYSTEM_CHAT = [
    {"role": role, "content": f"probe{number}"}
    for number, role in enumerate(("system", "user", "assistant", "user", "system"))
]


@dataclass(frozen=True)
class TemplateRules:
    takes_late_system: bool = True
    """Templates refuse such a message, drop it, or move it to the top."""


async def try_template(post: Callable[[str, Json], Awaitable[Any]]) -> TemplateRules:
    try:
        prompt = (await post("/apply-template", {"messages": LATE_SYSTEM_CHAT}))["prompt"]
    except RequestError:
        return TemplateRules(takes_late_system=False)
    return TemplateRules(prompt.find("probe4") > prompt.find("probe3"))
