"""The two ways to say no: to one request, and to starting at all."""

from typing import Any

from pydantic import ValidationError

Json = dict[str, Any]

ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    501: "not_supported_error",
    503: "unavailable_error",
}


class StartupError(Exception):
    """A problem that the operator must fix. Its message is one line."""


class RequestError(Exception):
    """A request that cannot be served, worded for the client that sent it."""

    def __init__(
        self,
        message: str,
        *,
        param: str | None = None,
        status: int = 400,
        code: str | None = None,
        retry_after: int | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.status = status
        self.code = code
        self.retry_after = retry_after

    @classmethod
    def invalid(cls, error: ValidationError) -> "RequestError":
        """Name the field behind a failed validation, without quoting its value."""
        problems = error.errors(include_input=False)
        # A union reports one problem for each of its members. The deepest came closest to fitting.
        problem = max(
            (p for p in problems if p["loc"][:1] == problems[0]["loc"][:1]),
            key=lambda p: len(p["loc"]),
        )
        path = [str(part) for part in problem["loc"] if _is_field(part)]
        param = ".".join(path) or None
        reason = problem["msg"].removeprefix("Value error, ")
        return cls(f"{param}: {reason}" if param else reason, param=param)

    def body(self) -> Json:
        """The error in OpenAI's shape."""
        fallback = "invalid_request_error" if self.status < 500 else "server_error"
        kind = ERROR_TYPES.get(self.status, fallback)
        return {
            "error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        }


class ContextOverflowError(RequestError):
    """Too long a prompt. Agents recognise the code and the wording, and compact their history."""

    def __init__(self, prompt_tokens: int, limit: int, param: str = "messages") -> None:
        super().__init__(
            f"This model's maximum context length is {limit} tokens. However, the prompt has "
            f"{prompt_tokens} tokens and leaves no room for a reply. Shorten it, or send "
            'truncation: "auto".',
            param=param,
            code="context_length_exceeded",
        )
        self.prompt_tokens = prompt_tokens
        self.limit = limit

    def body(self) -> Json:
        sizes = {"n_prompt_tokens": self.prompt_tokens, "n_ctx": self.limit}
        return {"error": super().body()["error"] | sizes}


def _is_field(part: str | int) -> bool:
    """Pydantic puts the names of a union's members among the fields of an error's location."""
    if isinstance(part, int):
        return True
    member = part in {"str", "int", "float", "bool", "none"} or part.startswith("constrained-")
    return not (member or "[" in part or part[:1].isupper())


def invalid(param: str, reason: str) -> RequestError:
    return RequestError(f"{param}: {reason}", param=param)
