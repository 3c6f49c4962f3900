"""The child process that embeds a project's slides. Its arguments are one line of JSON on stdin."""

import json
import logging
import os
import sys
from threading import Thread

from dyko.core.errors import InputError
from dyko.core.progress import logger
from dyko.workflows.embed import embed


def main() -> None:
    """Embed the slides. Write progress to stdout, and end with the error if there is one."""
    arguments = json.loads(sys.stdin.readline())
    Thread(target=_exit_with_parent, daemon=True).start()
    logger.addHandler(logging.StreamHandler(sys.stdout))
    logger.setLevel(logging.INFO)
    try:
        embed(**arguments)
    except (InputError, OSError) as error:
        print(" ".join(str(error).split()))
        sys.exit(2)


def _exit_with_parent() -> None:
    """Exit when stdin closes, which also happens if the server is killed. Feature files are atomic."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    main()
