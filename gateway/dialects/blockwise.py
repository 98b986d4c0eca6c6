"""What the Anthropic and Responses APIs share: replies made of blocks, and counting tokens."""

from abc import abstractmethod

from aiohttp import web
from aiohttp.typedefs import Handler

from engine.protocol.errors import Json
from engine.protocol.web import json_response, read_json
from gateway.dialects.base import Dialect, Service
from gateway.dialects.chat_reply import Block, Transcript
from gateway.request.budget import aside


class BlockwiseDialect(Dialect):
    """A dialect whose stream opens a block, adds to it, and closes it before it opens the next."""

    def __init__(self, body: Json) -> None:
        super().__init__(body)
        self.transcript = Transcript()
        self._open: Block | None = None

    @abstractmethod
    def opened(self, block: Block) -> bytes: ...

    @abstractmethod
    def grew(self, block: Block, text: str) -> bytes: ...

    @abstractmethod
    def closed(self, block: Block) -> bytes: ...

    def events(self, chunk: Json) -> bytes:
        written = b""
        for block in self.transcript.add(chunk):
            if len(block.pieces) == 1:
                written += self.close_block() + self.opened(block)
                self._open = block
            if text := block.pieces[-1]:
                written += self.grew(block, text)
        return written

    def close_block(self) -> bytes:
        block, self._open = self._open, None
        return self.closed(block) if block else b""


def token_counter(service: Service, dialect: type[Dialect], head: Json) -> Handler:
    async def count(request: web.Request) -> web.Response:
        call = await aside((await dialect.open(await read_json(request), request)).call)
        return json_response(head | {"input_tokens": await service.count_tokens(request, call)})

    return count
