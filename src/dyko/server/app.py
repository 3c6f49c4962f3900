"""The ASGI application: the API under `/api`, and the built front end."""

from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import PlainTextResponse
from fastapi.staticfiles import StaticFiles
from starlette.types import ASGIApp

from dyko.core.errors import InputError
from dyko.server.cohort import UnknownSlideError
from dyko.server.database import ConflictError
from dyko.server.routes import changes, cohort, slides
from dyko.server.security import AccessControl
from dyko.server.session import Session
from dyko.server.worker import describe_error

STATIC_DIRECTORY = Path(__file__).with_name("static")
STATUS_CODES = {UnknownSlideError: 404, ConflictError: 409, InputError: 400}


def create_app(session: Session, token: str) -> ASGIApp:
    """Return the application for `session`, which admits only requests with `token`."""
    app = FastAPI(openapi_url=None)
    app.state.session = session
    for module in (changes, cohort, slides):
        app.include_router(module.router, prefix="/api")
    app.mount("/", StaticFiles(directory=STATIC_DIRECTORY, html=True))
    for error_type in (*STATUS_CODES, RequestValidationError, Exception):
        app.add_exception_handler(error_type, _render_error)
    return AccessControl(app, token)


async def _render_error(_: Request, error: Exception) -> Response:
    """Return `error` as plain text, which the page displays as it is."""
    if isinstance(error, RequestValidationError):
        details = (f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}" for detail in error.errors()[:3])
        message, status_code = f"The request is invalid ({'; '.join(details)}).", 422
    else:
        message = describe_error(error)
        status_code = next((code for kind, code in STATUS_CODES.items() if isinstance(error, kind)), 500)
    return PlainTextResponse(message.encode(errors="backslashreplace"), status_code)
