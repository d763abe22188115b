"""An engine's errors. The bodies are vLLM's, and other engines reshape them."""

from typing import Any

ENGINE_DEAD = "The server had an error while processing your request."  # the cause is only in the log
_TYPES = {400: "BadRequestError", 404: "NotFoundError", 500: "InternalServerError"}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, kind: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.param = param
        self.kind = kind or _TYPES[status]

    def body(self) -> dict[str, Any]:
        return {
            "error": {"message": self.message, "type": self.kind, "param": self.param, "code": self.status}
        }


def malformed(message: str, param: str | None = None) -> ApiError:
    """A body that fails the schema. It reaches no handler, so no blocks are released for it."""
    return ApiError(400, f"1 validation error:\n  {message}", param, "Bad Request")
