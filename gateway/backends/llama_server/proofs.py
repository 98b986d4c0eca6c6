"""When a slot may be reused on a server that holds several tenants' prompts.

Naming a slot is not enough. Newer builds also search their RAM cache, where everyone's prompts lie,
if the request would keep under half of the slot or is not similar to it. What they find wins only
if more of it would be kept *and* it has more of the request. So nothing can win against a slot that
lies wholly within the request, or against one that holds the whole request.
"""

from typing import Self

from pydantic import BaseModel

from engine.protocol.blocks import BLOCK_TOKENS, chain, link, pack, root_hash, unpack
from engine.protocol.tokens import Tokens
from gateway.backends.llama_server.trials import SIMILAR_ONE_IN, RamSearch
from gateway.state.index import common_blocks

DRAFT_TOKENS = 32  # that a server may have accepted past the end of its reply


class Proof(BaseModel):
    """The very tokens that a slot begins with. The index will not do, since it goes by messages."""

    length: int
    blocks: str
    whole: str

    @classmethod
    def of(cls, tokens: Tokens, tenant: str) -> Self:
        root = root_hash("", tenant)
        whole = link(root, tokens.tobytes()).hex()
        return cls(length=len(tokens), blocks=pack(chain(root, tokens)), whole=whole)

    def shared_with(self, tokens: Tokens, tenant: str) -> int:
        """At least this many are also the first of `tokens`."""
        theirs = self.of(tokens[: self.length], tenant)
        if theirs == self:
            return self.length
        return BLOCK_TOKENS * common_blocks(unpack(self.blocks), unpack(theirs.blocks))


def is_reused_alone(search: RamSearch | None, shared: int, held: int | None, asked: int) -> bool:
    """Whether the RAM cache is sure to stay out of it. `held` is the slot's length, if known."""
    if shared == asked or (held is not None and shared >= held):
        return True
    keeps_half = held is not None and 2 * shared > held + DRAFT_TOKENS
    return search == "if dissimilar" and keeps_half and SIMILAR_ONE_IN * shared >= asked
