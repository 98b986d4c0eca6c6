from engine.errors import Json


class ReplyParser:
    called_tools = False

    def feed(self, text: str) -> list[Json]:
        return [{"content": text}] if text else []

    def finish(self) -> list[Json]:
        return []
