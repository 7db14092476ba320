import grpc


class Error(Exception):
    """A call failed. `code` is gRPC's name for how, such as "UNAVAILABLE"."""

    def __init__(
        self,
        code: str,
        message: str,
        retry_after: float | None = None,
        request_id: str | None = None,
    ) -> None:
        super().__init__(code, message, retry_after, request_id)
        self.code = code
        self.message = message
        #: In seconds, if the call passed a limit and waiting would help.
        self.retry_after = retry_after
        #: As in the server's log.
        self.request_id = request_id

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


class InvalidArgumentError(Error, ValueError):
    """The request cannot be right."""


class NotFoundError(Error, LookupError):
    """The server has no such handle or region."""


def make_error(
    code: str, message: str, retry_after: float | None = None, request_id: str | None = None
) -> Error:
    kinds: dict[str, type[Error]] = {
        "INVALID_ARGUMENT": InvalidArgumentError,
        "NOT_FOUND": NotFoundError,
    }
    return kinds.get(code, Error)(code, message, retry_after, request_id)


def from_grpc(error: grpc.RpcError) -> Error:
    trailers = dict(error.trailing_metadata() or ())
    wait = int(trailers.get("grpc-retry-pushback-ms", -1))
    return make_error(
        error.code().name,
        error.details() or "",
        wait / 1000 if wait >= 0 else None,
        trailers.get("x-request-id"),
    )
