"""The server's own error replies, in a form that both providers' SDKs read."""

import asyncio
from contextlib import suppress

from starlette.responses import JSONResponse
from starlette.types import Receive, Send

from guardrail.errors import GuardrailError
from guardrail.trajectory.messages import Json

DRAIN_SECONDS = 30
_TYPES = {401: "authentication_error", 403: "permission_error", 413: "request_too_large"}


class Refused(GuardrailError):
    """The server answers with the HTTP `status` and the `cause`, in place of a provider."""

    def __init__(self, status: int, cause: str):
        super().__init__(cause)
        self.status = status

    @property
    def body(self) -> Json:
        usual = "api_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, usual)
        return {"type": "error", "error": {"type": kind, "message": f"guardrail: {self}"}}

    @property
    def response(self) -> JSONResponse:
        response = JSONResponse(self.body, self.status)
        if self.status == 401:
            response.headers["www-authenticate"] = 'Basic realm="guardrail"'
        return response

    async def send_early(self, receive: Receive, send: Send) -> None:
        """Answer a request whose body may still be coming.

        The rest of it is read and dropped. A client that is cut off while it writes never sees the answer.
        """
        response = self.response
        # If the body has already ended, the wait for more would hold up the connection's next request.
        headers = [*response.raw_headers, (b"connection", b"close")]
        await send({"type": "http.response.start", "status": self.status, "headers": headers})
        await send({"type": "http.response.body", "body": response.body, "more_body": True})
        with suppress(TimeoutError):
            async with asyncio.timeout(DRAIN_SECONDS):
                while (await receive()).get("more_body"):
                    pass
        await send({"type": "http.response.body", "body": b""})
