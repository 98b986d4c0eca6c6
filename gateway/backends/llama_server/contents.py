"""What a slot or a slot file holds."""

from engine.protocol.blocks import Chain, unpack
from gateway.backends.llama_server.proofs import Proof
from gateway.backends.llama_server.records import Record

WORTH_SAVING_TOKENS = 32


class Contents(Record):
    process: str
    tenant: str
    blocks: str = ""
    """As the index knows it."""
    tokens: int = 0
    is_counted: bool = True
    """False if `tokens` is an estimate, as after a reply that was cut off."""
    unsaved_tokens: int = 0
    proof: Proof | None = None
    has_adapters: bool = False
    has_media: bool = False
    is_doubtful: bool = False
    """The slot may have been used since without our knowing, so the guard counts its tokens."""
    noted_at: float = 0.0

    @property
    def is_worth_saving(self) -> bool:
        """llama-server takes a restored file for one without a `lora` field, so only those go."""
        is_new = bool(self.blocks and self.unsaved_tokens) and self.tokens >= WORTH_SAVING_TOKENS
        return is_new and not self.has_adapters

    @property
    def chain(self) -> Chain:
        return unpack(self.blocks)
