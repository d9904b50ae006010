"""The server's own error replies, in a form that both providers' SDKs read."""

from starlette.responses import JSONResponse

from guardrail.errors import GuardrailError
from guardrail.trajectory.wire import Json

_TYPES = {401: "authentication_error", 403: "permission_error", 413: "request_too_large"}


class Refused(GuardrailError):
    """The server answers with the HTTP `status` and the `cause`, in place of a provider."""

    def __init__(self, status: int, cause: str):
        super().__init__(cause)
        self.status = status

    @property
    def body(self) -> Json:
        kind = _TYPES.get(self.status, "api_error" if self.status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": f"guardrail: {self}"}}

    @property
    def response(self) -> JSONResponse:
        challenge = {"www-authenticate": 'Basic realm="guardrail"'} if self.status == 401 else None
        return JSONResponse(self.body, self.status, challenge)
