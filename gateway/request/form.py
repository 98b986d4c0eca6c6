"""What can be seen to be wrong with a call before its model is loaded."""

from engine.protocol.embeddings import EmbeddingRequest, RerankRequest
from engine.protocol.errors import invalid
from engine.protocol.options import Fields, GenerationOptions
from gateway.request import calls
from gateway.request.calls import Call
from gateway.request.conversation import check_messages

INPUTS = {calls.TEXT: "prompt", calls.NATIVE: "prompt", calls.EMBEDDINGS: "input"}
ENGINE_FIELDS: dict[str, type[Fields]] = {"embedding": EmbeddingRequest, "rerank": RerankRequest}


class _CommonFields(Fields):
    """Servers differ in the ranges that they allow, but not in these types."""

    stream: bool = False
    max_tokens: float = 0
    temperature: float = 0
    top_p: float = 0
    n: float = 1


def check_form(call: Call, *, is_for_engine: bool) -> None:
    body = call.body
    if call.path == calls.CHAT:
        for number, message in enumerate(check_messages(body)):
            if not isinstance(message.get("role"), str):
                raise invalid(f"messages.{number}.role", "must be a string")
            if not isinstance(message.get("content"), str | list | None):
                raise invalid(f"messages.{number}.content", "must be a string or a list of parts")
    elif (name := INPUTS.get(call.path)) and not isinstance(
        body.get(name, body.get("content")), str | list | dict
    ):
        raise invalid(name, "must be a string or a list")
    if call.generates:
        (GenerationOptions if is_for_engine else _CommonFields).read(body)
    elif is_for_engine and (fields := ENGINE_FIELDS.get(call.task)):
        fields.read(body)
