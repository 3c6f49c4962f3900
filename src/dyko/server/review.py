"""`dyko review`: open a project, and serve the app on loopback."""

import logging
import secrets
import socket
import webbrowser
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile
from threading import Event, Thread
from typing import Any

import uvicorn

from dyko.cohort.labels import LabelSource
from dyko.core.errors import InputError
from dyko.core.files import StrPath
from dyko.core.process import raise_on_termination
from dyko.core.progress import logger, suppress_logs
from dyko.embedding.config import EmbedOptions
from dyko.server.app import STATIC_DIRECTORY, create_app
from dyko.server.opening import open_session

HOST = "127.0.0.1"
SHUTDOWN_TIMEOUT_SECONDS = 3


@dataclass(frozen=True)
class ReviewServer:
    """A running review app. It is a context manager, which calls `close` on exit.

    Attributes:
        url: The address of the app, with its access token.
    """

    url: str
    _resources: ExitStack

    def close(self) -> None:
        """Stop the server and any embedding, and release the project."""
        self._resources.close()

    def __enter__(self) -> ReviewServer:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def review(
    source: StrPath,
    output: StrPath,
    *,
    labels: LabelSource | None = None,
    patients: LabelSource | None = None,
    model: StrPath | None = None,
    slides: StrPath | None = None,
    concepts: StrPath | None = None,
    port: int = 0,
    browser: bool = True,
    block: bool = True,
    **options: Any,
) -> ReviewServer:
    """Serve the app for labeling, marking, inspecting and retraining, and print its URL.

    Args:
        source: A directory of slides or of feature files. Slides are embedded in the background.
        output: The project directory. An existing project is continued.
        labels: A label table to import. It fills in slides that the project has never labeled.
        patients: A table of slides and patients, if `labels` lists patients or lacks some slides.
        model: A model file to show until the user switches to a model of the project's labels.
        slides: The slides of the feature files in `source`, whose pixels the viewer shows.
        concepts: A concept bank for the project's models. The project keeps a copy.
        port: The TCP port on 127.0.0.1. With 0, a free one is chosen.
        browser: Whether to open the app in the default browser.
        block: Whether to serve until interrupted. If False, the caller closes the returned server.
        **options: The fields of `EmbedOptions`, such as `encoder`, `mpp` and `device`.

    Returns:
        The server, which is closed already if `block` is True.
    """
    embed_options = EmbedOptions.parse(options, "dyko review")
    if not (STATIC_DIRECTORY / "index.html").exists():
        raise InputError("This installation lacks the app's front end. Install dyko again with pip.")
    with ExitStack() as resources:
        listener = resources.enter_context(_create_listener(port))
        session = resources.enter_context(
            open_session(source, output, labels, patients, model, slides, concepts, embed_options)
        )
        token = secrets.token_urlsafe(32)
        url = f"http://{HOST}:{listener.getsockname()[1]}/?token={token}"
        config = uvicorn.Config(
            create_app(session, token),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,  # URLs contain the token and slide ids
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
        )
        resources.enter_context(_run_server(uvicorn.Server(config), listener))
        resources.callback(setattr, session, "is_closing", True)  # ends the event streams
        print(f"The review app is at {url}", flush=True)
        if browser:
            resources.enter_context(_open_browser(url, session.project.directory))
        server = ReviewServer(url, resources.pop_all())
    if block:
        logger.info("Every change is saved at once. Press Ctrl+C to stop.")
        with suppress(KeyboardInterrupt), raise_on_termination(), ExitStack() as stack:
            stack.enter_context(server)
            if not logger.isEnabledFor(logging.DEBUG):  # each refit would repeat its messages
                stack.enter_context(suppress_logs())
            while not Event().wait(1):  # a wait without a timeout ignores Ctrl+C on Windows
                pass
    return server


def _create_listener(port: int) -> socket.socket:
    try:
        listener = socket.create_server((HOST, port))
    except (OSError, OverflowError) as error:
        raise InputError(f"Port {port} cannot be used ({error}). Set `port` to another, or to 0.") from error
    # Connections inherit it. Without it, each small response waits 40 ms for a delayed acknowledgment.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


@contextmanager
def _run_server(server: uvicorn.Server, listener: socket.socket) -> Iterator[None]:
    """Serve on a thread, so that a notebook's event loop and the signal handlers are left alone."""
    thread = Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()


@contextmanager
def _open_browser(url: str, directory: Path) -> Iterator[None]:
    """Open `url` through a private file: other users of the machine can read a browser's arguments."""
    with NamedTemporaryFile(
        "w", dir=directory, prefix="open-", suffix=".html", delete_on_close=False
    ) as file:
        file.write(f'<!doctype html><meta http-equiv="refresh" content="0;url={url}">')
        file.close()
        Thread(target=webbrowser.open, args=(Path(file.name).as_uri(),), daemon=True).start()
        yield
