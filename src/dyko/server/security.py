"""Access control: every request needs a loopback Host, a matching Origin, and the token or its cookie."""

import hashlib
import re
import secrets

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# Any port is accepted, since an SSH tunnel may forward another one. DNS rebinding needs another name.
LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")
RESPONSE_HEADERS = {
    # Annotorious compiles its WebGL shaders' bindings with `Function`, and both viewers insert styles.
    "Content-Security-Policy": (
        "default-src 'self'; script-src 'self' 'unsafe-eval'; style-src 'self' 'unsafe-inline'; "
        "img-src 'self' data: blob:; worker-src blob:; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",  # keeps patients' slides out of the browser's disk cache
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class AccessControl:
    """ASGI middleware that admits only the holder of `token`."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token
        # Cookies are shared between ports, so each server needs a name of its own.
        self._cookie_name = f"dyko-{hashlib.sha256(token.encode()).hexdigest()[:8]}"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection = HTTPConnection(scope)
        host = connection.headers.get("host", "")
        has_query_token = self._matches_token(connection.query_params.get("token", ""))
        app, headers = self._app, RESPONSE_HEADERS
        if not LOOPBACK_HOST.fullmatch(host):
            app = PlainTextResponse("The Host header must be localhost or 127.0.0.1.", 403)
        elif connection.headers.get("origin") not in (None, f"http://{host}"):
            app = PlainTextResponse("Requests from another origin are refused.", 403)
        elif has_query_token:
            cookie = f"{self._cookie_name}={self._token}; Path=/; HttpOnly; SameSite=Strict"
            headers = headers | {"Set-Cookie": cookie}
        elif not self._matches_token(connection.cookies.get(self._cookie_name, "")):
            app = PlainTextResponse("Open the URL that dyko review printed, including its token.", 401)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(headers)
            await send(message)

        await app(scope, receive, send_with_headers)

    def _matches_token(self, value: str) -> bool:
        return secrets.compare_digest(value.encode(errors="replace"), self._token.encode())
