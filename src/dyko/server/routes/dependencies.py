"""The parameters and responses that several routes share.

The aliases are assignments, not `type` statements, because FastAPI reads their metadata at run time.
"""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated
from urllib.parse import quote

from fastapi import Depends, Header, Request, Response

from dyko.server.database import Client
from dyko.server.session import Session


async def get_session(request: Request) -> Session:
    session: Session = request.app.state.session
    return session


async def get_client(
    x_client: Annotated[str, Header(max_length=64)], x_revision: Annotated[int, Header(ge=0, lt=2**62)]
) -> Client:
    return Client(x_client, x_revision)


CurrentSession = Annotated[Session, Depends(get_session)]
CurrentClient = Annotated[Client, Depends(get_client)]


def create_download(write_file: Callable[[Path], Path]) -> Response:
    """Return the file that `write_file` writes into a temporary directory, as an attachment."""
    with TemporaryDirectory() as directory:
        path = write_file(Path(directory))
        headers = {"Content-Disposition": f"attachment; filename*=utf-8''{quote(path.name)}"}
        return Response(path.read_bytes(), headers=headers, media_type="application/octet-stream")
