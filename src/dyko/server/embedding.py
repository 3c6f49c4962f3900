"""Embedding in the background. A child process keeps it off the server's GIL, and can be stopped at once."""

import json
import subprocess
import sys
from pathlib import Path
from threading import Thread

from dyko.embedding.config import EmbedOptions


class EmbeddingProcess:
    """Runs `dyko.embed` on `slides`, into `feature_directory`.

    Attributes:
        message: The last line that the process wrote.
    """

    def __init__(self, slides: Path, feature_directory: Path, options: EmbedOptions) -> None:
        self.message = "Loading the encoder."
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-X", "utf8", "-m", "dyko.server.embedding_process"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            bufsize=1,
            start_new_session=True,  # Ctrl+C reaches only the server, which then calls `close`
        )
        arguments = {"slides": str(slides), "output": str(feature_directory)}
        arguments |= options.model_dump(mode="json", include=set(EmbedOptions.model_fields))
        print(json.dumps(arguments), file=self._process.stdin)
        self._reader = Thread(target=self._read_messages, daemon=True)
        self._reader.start()

    @property
    def is_running(self) -> bool:
        return self._reader.is_alive()

    @property
    def error(self) -> str:
        """Why the process ended early, or "" if it did not."""
        exit_code = None if self.is_running else self._process.returncode
        if not exit_code:
            return ""
        return self.message if exit_code == 2 else f"Embedding ended with exit status {exit_code}."

    def close(self) -> None:
        """Stop the process. The slides that it has finished are kept."""
        self._process.kill()
        self._reader.join()

    def _read_messages(self) -> None:
        with self._process:
            for line in self._process.stdout or ():
                self.message = line.strip()
